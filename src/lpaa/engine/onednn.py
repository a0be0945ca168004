"""Floating-point CPU kernels: weights packed once, with bias, sum and ReLU fused in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.batched import mix_planes, place_products
from lpaa.engine.concatenation import join_in_place
from lpaa.engine.copies import compile_copy
from lpaa.engine.fusion import fuse_elementwise
from lpaa.engine.graphs import apply_rules, substitute
from lpaa.engine.group_norm import spell_out_group_norm
from lpaa.engine.groups import fills_vectors, with_full_groups
from lpaa.engine.layers import Layer, finish
from lpaa.engine.lower import Kernel, Kernels
from lpaa.engine.pooling import compile_pooling, mirror_average
from lpaa.engine.rowwise import as_row_formula
from lpaa.engine.sums import compile_sum
from lpaa.engine.taps import by_taps, suits_taps
from lpaa.engine.trace import value_of

mkldnn = torch.ops.mkldnn


@dataclass(frozen=True)
class OneDNN(Kernels):
    widens: bool = False
    """Whether to multiply bfloat16 tensors in float32, for a CPU that could only emulate it."""

    def prepare(self, node: Node) -> None:
        if isinstance(node.target, Layer):
            node.target = with_full_groups(node.target)

    def mirrored(self, layer: Layer) -> Layer | None:
        return None if suits_taps(layer) else super().mirrored(layer)

    def as_forward(self, layer: Layer) -> tuple[Layer, Kernel] | None:
        return by_taps(layer)

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        build = _convolution if layer.is_convolution else _product
        return self._in_floats(lambda typed: build(typed, shape), layer, dtype)

    def transposed(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        # In bfloat16, a depthwise layer's takes 40 to 140 times as long.
        kernels = self if fills_vectors(layer) else replace(self, widens=True)
        return kernels._in_floats(lambda typed: typed, layer, dtype)

    def _in_floats(
        self, build: Callable[[Layer], Kernel], layer: Layer, dtype: torch.dtype
    ) -> Kernel:
        if self.widens and dtype == torch.bfloat16:
            return _widened(build(layer.to(torch.float32)))
        return build(layer.to(dtype))

    def improve(self, graph: Graph) -> None:
        apply_rules(reversed(graph.nodes), join_in_place, mirror_average, spell_out_group_norm)
        apply_rules(reversed(graph.nodes), as_row_formula)
        if not self.widens:
            apply_rules(reversed(graph.nodes), place_products, mix_planes)
        apply_rules(reversed(graph.nodes), compile_copy, fuse_elementwise, compile_pooling)
        apply_rules(graph.nodes, compile_sum)
        if self.widens:
            apply_rules(graph.nodes, _widen_batched_product)


def _widened(kernel: Kernel) -> Kernel:
    return lambda *inputs: kernel(*[each.float() for each in inputs]).bfloat16()


def _widen_batched_product(node: Node) -> None:
    if node.target is torch.ops.aten.bmm.default and value_of(node).dtype == torch.bfloat16:
        substitute(node, _widened(torch.bmm), *node.args)


def _convolution(layer: Layer, shape: torch.Size) -> Kernel:
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    weight = mkldnn._reorder_convolution_weight(layer.weight, *geometry, shape)
    bias, relu = layer.bias, layer.relu

    def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return mkldnn._convolution_pointwise.default(
                x, weight, bias, *geometry, "relu" if relu else "none", [], None
            )
        return mkldnn._convolution_pointwise.binary(
            x, residual, weight, bias, *geometry, "add", None, "relu" if relu else None, [], None
        )

    return kernel


def _product_as_convolution(layer: Layer, shape: torch.Size) -> Kernel:
    rows, inputs = shape
    pointwise = replace(layer, weight=layer.weight[:, :, None, None]).to(layer.weight.dtype)
    convolve = _convolution(pointwise, torch.Size((1, inputs, rows, 1)))

    def kernel(*matrices: Tensor) -> Tensor:
        images = (each.contiguous().view(1, rows, 1, -1).permute(0, 3, 1, 2) for each in matrices)
        return convolve(*images)[0, :, :, 0].T

    return kernel


def _product(layer: Layer, shape: torch.Size) -> Kernel:
    # With AVX2 a convolution is a sixth quicker. On longer rows it can take three times as long.
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    if is_avx2 and layer.weight.dtype == torch.float32 and min(shape) >= 32 and shape[1] <= 2048:
        return _product_as_convolution(layer, shape)
    weight = mkldnn._reorder_linear_weight(layer.weight.contiguous(), shape[0])
    bias, relu = layer.bias, layer.relu

    def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = mkldnn._linear_pointwise.default(x, weight, bias, "none", [], None)
        return finish(out, residual, relu)

    return kernel
