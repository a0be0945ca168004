"""Floating-point CPU kernels: weights packed once, with bias, sum and ReLU fused in."""

import torch
from torch import Tensor
from torch.fx import Graph

from lpaa.engine.concatenation import join_in_place
from lpaa.engine.elementwise import fuse_elementwise
from lpaa.engine.graphs import apply_rules
from lpaa.engine.layers import Layer, finish
from lpaa.engine.lower import Kernel, Kernels
from lpaa.engine.pooling import compile_pooling
from lpaa.engine.rowwise import compile_rows

mkldnn = torch.ops.mkldnn


class OneDNN(Kernels):
    def prefers_phases(self, layer: Layer) -> bool:
        return layer.groups == 1

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        layer = layer.to(dtype)
        return (_convolution if layer.is_convolution else _product)(layer, shape)

    def improve(self, graph: Graph) -> None:
        apply_rules(reversed(graph.nodes), join_in_place)
        apply_rules(reversed(graph.nodes), fuse_elementwise, compile_rows, compile_pooling)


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
