"""Floating-point CPU kernels: weights packed once, with bias, sum and ReLU fused in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.batched import place_products
from lpaa.engine.concatenation import join_in_place
from lpaa.engine.copies import compile_copy
from lpaa.engine.fusion import fuse_elementwise
from lpaa.engine.graphs import apply_rules, substitute
from lpaa.engine.group_norm import replace_group_norm
from lpaa.engine.groups import fills_vectors, with_full_groups
from lpaa.engine.layers import Layer, finish
from lpaa.engine.lower import Kernel, Kernels
from lpaa.engine.pooling import compile_pooling, mirror_average
from lpaa.engine.rowwise import as_row_formula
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
        apply_rules(reversed(graph.nodes), join_in_place, mirror_average, replace_group_norm)
        apply_rules(reversed(graph.nodes), as_row_formula)
        if not self.widens:
            apply_rules(reversed(graph.nodes), place_products)
        apply_rules(reversed(graph.nodes), compile_copy, fuse_elementwise, compile_pooling)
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


def _product(layer: Layer, shape: torch.Size) -> Kernel:
    weight = mkldnn._reorder_linear_weight(layer.weight.contiguous(), shape[0])
    bias, relu = layer.bias, layer.relu

    def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = mkldnn._linear_pointwise.default(x, weight, bias, "none", [], None)
        return finish(out, residual, relu)

    return kernel
