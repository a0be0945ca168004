"""CUDA: fused convolutions and elementwise kernels, and whole programs replayed as CUDA graphs."""

from dataclasses import dataclass, replace
from functools import cache
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import jiterator
from torch.fx import Graph, Node

from lpaa.engine.graphs import apply_rules, sole_source, substitute
from lpaa.engine.layers import Affine, Layer, by_channel
from lpaa.engine.lower import Kernel, Kernels
from lpaa.engine.program import Program
from lpaa.engine.state import without_collections
from lpaa.engine.trace import value_of

aten = torch.ops.aten


@dataclass(frozen=True)
class CuDNN(Kernels):
    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        is_dense = layer.is_convolution and layer.groups == 1
        if is_dense and shape[1] < 4 and min(layer.stride) > 1 and layer.dilation == (1, 1):
            return self._by_blocks(layer, shape, dtype)
        layer = layer.to(dtype)
        if not (is_dense and layer.relu):
            return layer
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups

        def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
            if residual is None:
                return torch.cudnn_convolution_relu(x, layer.weight, layer.bias, *geometry)
            return torch.cudnn_convolution_add_relu(
                x, layer.weight, residual, 1, layer.bias, *geometry
            )

        return kernel

    def _by_blocks(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        """Tensor cores idle on an image's few channels, so each stride's pixels become channels."""
        down, across = layer.stride

        def blocks(x: Tensor, top: int, left: int, rows: int, columns: int) -> Tensor:
            below, right = rows * down - top - x.shape[2], columns * across - left - x.shape[3]
            x = F.pad(x.permute(0, 2, 3, 1), (0, 4 - x.shape[1], left, right, top, below))
            x = x.unflatten(2, (columns, across)).unflatten(1, (rows, down))
            return x.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)

        taps = [-(-layer.reach(axis) // layer.stride[axis]) for axis in (0, 1)]
        size = [
            (shape[2 + axis] + 2 * layer.padding[axis] - layer.reach(axis)) // layer.stride[axis]
            + taps[axis]
            for axis in (0, 1)
        ]
        weight, padding = blocks(layer.weight, 0, 0, *taps), layer.padding
        dense = replace(layer, weight=weight, stride=(1, 1), padding=(0, 0))
        kernel = self.forward(dense, torch.Size((shape[0], weight.shape[1], *size)), dtype)
        return lambda x, *residual: kernel(blocks(x, *padding, *size), *residual)

    def improve(self, graph: Graph) -> None:
        apply_rules(graph.nodes, _fuse_pair)


def _fuse_pair(node: Node) -> None:
    """Elementwise operations wait on memory, so two in one pass take little more than one."""
    if _is_relu_mask(node):
        _fuse_sum_and_mask(node)
    elif node.target is aten.relu.default:
        _fuse_affine_and_relu(node)
    elif node.target is aten.add.Tensor and not node.kwargs:
        _fuse_mask_and_sum(node)


def _is_relu_mask(node: Node) -> bool:
    """Whether this is a ReLU's backward pass: the gradient where the output is positive."""
    return node.target is aten.threshold_backward.default and not node.args[2]


def _fuse_sum_and_mask(mask: Node) -> None:
    layer = sole_source(mask)
    if layer and isinstance(layer.target, Layer) and len(layer.args) == 2 and not layer.target.relu:
        x, residual = layer.args
        substitute(mask, _fused("z > T(0) ? T(x + y) : T(0)"), layer, residual, mask.args[1])
        layer.args = (x,)


def _fuse_affine_and_relu(relu: Node) -> None:
    source = sole_source(relu)
    if source and isinstance(affine := source.target, Affine) and affine.shift is not None:
        dtype, axes = value_of(relu).dtype, len(value_of(relu).shape)
        factors = (by_channel(each.to(dtype), axes) for each in (affine.scale, affine.shift))
        substitute(relu, _fused("x * y + z < T(0) ? T(0) : T(x * y + z)"), *source.args, *factors)


def _fuse_mask_and_sum(total: Node) -> None:
    for at in (0, 1):
        mask, other = sole_source(total, at), total.args[1 - at]
        if mask and _is_relu_mask(mask) and isinstance(other, Node):
            substitute(total, _fused("z > T(0) ? T(x + y) : x"), other, *mask.args[:2])
            return


def _fused(expression: str) -> Kernel:
    return elementwise(f"return {expression};", "xyz")


@cache
def elementwise(body: str, names: str) -> Kernel:
    """A C++ function of one element per tensor, as a kernel that PyTorch compiles at first use."""
    parameters = ", ".join(f"T {name}" for name in names)
    code = f"template <typename T> T lpaa_{crc32(body.encode())}({parameters}) {{ {body} }}"
    return jiterator._create_jit_fn(code)


class Replay:
    """A program captured once, so that a call is one launch instead of hundreds."""

    def __init__(self, program: Program, points: Tensor, labels: Tensor) -> None:
        self._program = program  # owns the weights that the captured kernels read
        self._inputs = points.clone(), labels.clone()
        self._graph = torch.cuda.CUDAGraph()
        # Freeing another graph would spoil the capture.
        with torch.cuda.device(points.device), without_collections():
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                program(*self._inputs)  # libraries choose their kernels on first use
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = program(*self._inputs)
            torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The next call overwrites the results."""
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        with torch.cuda.device(inputs[0].device):
            self._graph.replay()
        return self._outputs
