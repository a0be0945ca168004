"""Integer CPU kernels: 8-bit inputs, scaled as they come, and weights of 7 or 8 bits.

Scales come from the image, pixel or token at hand, so nothing is calibrated and no image's rounding
affects another's.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.backward import flipped
from lpaa.engine.elementwise import Elementwise
from lpaa.engine.graphs import apply_rules
from lpaa.engine.jit import FLOATS
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernel
from lpaa.engine.onednn import OneDNN
from lpaa.engine.products import NarrowProduct, Product, quantised, rotated_weights, row_strides
from lpaa.engine.rounding import restore_rows, round_image
from lpaa.engine.row_rounding import RowRounding
from lpaa.engine.scratch import scratch
from lpaa.engine.stages import fuse_rounding, split_product
from lpaa.engine.trace import value_of
from lpaa.engine.winograd import winograd

onednn = torch.ops.onednn

MOST_IMAGES = 2
"""In a program. Twice as many gain 2–7%, for twice the memory."""


@dataclass(frozen=True)
class Int8(OneDNN):
    """For a CPU with VNNI."""

    takes_sums = False  # they join the elementwise pass that follows
    product: ClassVar[type[Product]] = Product
    weight_levels: ClassVar[int] = 126
    """A convolution's, to each side of zero."""

    def prepare(self, node: Node) -> None:
        node.meta["rough"] = True  # formulas need be no finer than bytes
        if not isinstance(node.target, Layer) or node.target.stride != (1, 1):
            return
        layer, x = flipped(node.target) or node.target, value_of(node.all_input_nodes[0])
        if self._is_product(layer) and _gains(layer, x.shape, x.dtype):
            split_product(node, self.product)

    def improve(self, graph: Graph) -> None:
        super().improve(graph)
        apply_rules(graph.nodes, fuse_rounding)

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        if layer.bare_shape:
            return _product(layer, shape, dtype, self.product)
        if not _gains(layer, shape, dtype):
            return super().forward(layer, shape, dtype)
        if not _is_pointwise(layer) or layer.stride == (1, 1):
            return self._integer(layer, shape, dtype)
        (down, across), (*others, height, width) = layer.stride, shape
        read = torch.Size((*others, -(-height // down), -(-width // across)))
        kernel = self._integer(replace(layer, stride=(1, 1)), read, dtype)
        return lambda x: kernel(x[:, :, ::down, ::across])  # rounds only the pixels it reads

    def _integer(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        if self._is_product(layer):
            return _product(layer, shape, dtype, self.product)
        return _convolution(layer, shape, self.weight_levels)

    def _is_product(self, layer: Layer) -> bool:
        return not layer.is_convolution


@dataclass(frozen=True)
class NarrowInt8(Int8):
    """For a CPU without VNNI. Products are dearer there, which repays more work around them."""

    product = NarrowProduct
    weight_levels = 63  # pairs of products are added in 16 bits, and 2 × 255 × 64 fits

    def _integer(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        return winograd(layer, shape) or super()._integer(layer, shape, dtype)

    def _is_product(self, layer: Layer) -> bool:
        is_dense = layer.groups == 1 and layer.backward_to is None
        return not layer.is_convolution or (is_dense and _is_pointwise(layer))


def _is_pointwise(layer: Layer) -> bool:
    return layer.weight.shape[2:] == (1, 1) and layer.padding == (0, 0)


def _gains(layer: Layer, shape: torch.Size, dtype: torch.dtype) -> bool:
    """Whether faster products repay the rounding of this layer's input."""
    # Thin layers include the two that read the image and write the logits.
    if shape[1] < 32 or len(layer.weight) // layer.groups < 8:
        return False
    if shape.numel() <= MOST_IMAGES * shape[1] or dtype not in FLOATS:
        return False
    # A model's own tiles or crops would each take a call.
    if layer.is_convolution and shape[0] > MOST_IMAGES:
        return False
    # bfloat16 is half way there already.
    return dtype == torch.float32 or layer.weight.numel() // shape[1] >= 64


def _convolution(layer: Layer, shape: torch.Size, weight_levels: int) -> Kernel:
    integers, scales, response = quantised(layer.weight, weight_levels)
    _, channels, height, width = shape
    top, left = layer.padding
    # oneDNN repacks the weights at every call with a zero point. So we pad with the zero point
    # ourselves, and take its share out through the bias.
    padded = (1, channels, height + 2 * top, width + 2 * left)
    line = channels * padded[3]
    strides = line * padded[2], 1, line, channels
    placing = (
        height,
        width * channels,
        top * line + left * channels,
        line,
        strides[0] if top or left else 0,
    )
    geometry = layer.stride, (0, 0), layer.dilation, layer.groups
    weight = onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, padded)
    bias, outputs = layer.bias_or_zeros(), len(scales)
    zeros = torch.zeros(outputs, dtype=torch.long)
    ending = "relu" if layer.relu else "none"
    convolve = onednn.qconv_pointwise.default._op

    def kernel(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        levels, own_scales, own_bias = scratch.tensors(padded, strides, outputs)
        round_image(x, *placing, levels, scales, own_scales, bias, own_bias, response, outputs)
        return convolve(
            levels, 1.0, 0, weight, own_scales, zeros, own_bias,
            *geometry, 1.0, 0, x.dtype, ending, [], None,
        )  # fmt: skip

    return kernel if shape[0] == 1 else lambda x: torch.cat(list(map(kernel, x.split(1))))


def _product(layer: Layer, shape: torch.Size, dtype: torch.dtype, kind: type[Product]) -> Kernel:
    """Each token or pixel has a scale: their gradients differ by orders of magnitude."""
    rows, outputs = shape.numel() // shape[1], len(layer.weight)
    product = kind(rotated_weights(layer.weight.flatten(1)), rows)
    sums = layer.bare_shape or (shape[0], outputs, *shape[2:])
    strides = row_strides(sums, 1 if layer.is_convolution else len(sums) - 1)

    def multiply(levels: Tensor) -> Tensor:
        return product(levels, dtype).as_strided(sums, strides)

    if layer.bare_shape:
        return multiply
    rounding = RowRounding(Elementwise(None, shape, dtype), 1, kind, torch.Size([rows]))
    bias, relu = layer.bias_or_zeros(), layer.relu

    def kernel(x: Tensor) -> Tensor:
        levels, steps, _ = rounding(x)
        restore_rows(rows, outputs, out := multiply(levels), steps, bias)
        return out.relu_() if relu else out

    return kernel
