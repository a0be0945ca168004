"""Integer CPU kernels: 8-bit inputs, scaled as they come, and weights of 7 or 8 bits.

Scales come from the image, pixel or token at hand, so nothing is calibrated and no image's rounding
affects another's.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.depthwise import depthwise, is_wide_depthwise
from lpaa.engine.graphs import apply_rules
from lpaa.engine.groups import fills_vectors
from lpaa.engine.jit import FLOATS
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernel
from lpaa.engine.onednn import OneDNN
from lpaa.engine.products import NarrowProduct, Product, quantised, rotated_weights, row_strides
from lpaa.engine.stages import fuse_rounding, share_rounding, split_by_images, split_by_rows
from lpaa.engine.taps import by_taps
from lpaa.engine.trace import value_of
from lpaa.engine.winograd import tiling_for, winograd

onednn = torch.ops.onednn

MOST_IMAGES = 4
"""In a program. They share the price of each call, and of reading each layer's weights."""

_CACHED_WEIGHTS = 2**23  # A few rows wait for more than these to come from memory.


@dataclass(frozen=True)
class Int8(OneDNN):
    """For a CPU with VNNI."""

    by_images: bool = True
    """Whether a whole image may share a step. If not, windows that need one stay in floats."""
    takes_sums = False  # they join the elementwise pass that follows
    product: ClassVar[type[Product]] = Product
    weight_levels: ClassVar[int] = 126
    """A convolution's, to each side of zero."""

    def prepare(self, node: Node) -> None:
        node.meta["rough"] = True  # formulas need be no finer than bytes
        super().prepare(node)
        if not isinstance(layer := node.target, Layer):
            return
        x = value_of(node.all_input_nodes[0])
        if layer.backward_to is None:
            if _gains(layer, x.shape, x.dtype):
                self._split(node, layer)
        elif not layer.relu and (parts := by_taps(layer)) and _gains(parts[0], x.shape, x.dtype):
            # Near the image a gradient is at its most uneven, so these have a step per pixel.
            split_by_rows(node, *parts, self.product)

    def _split(self, node: Node, layer: Layer) -> None:
        if layer.is_convolution and self.by_images:
            split_by_images(node, layer)
        elif not layer.is_convolution or layer.is_product:
            split_by_rows(node, layer, None, self.product)

    def improve(self, graph: Graph) -> None:
        super().improve(graph)
        apply_rules(graph.nodes, share_rounding)
        apply_rules(graph.nodes, fuse_rounding)

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        if layer.zero_level is not None:
            return _convolution(layer, shape, dtype, layer.zero_level, self.weight_levels)
        if layer.bare_shape:
            return _product(layer, layer.bare_shape, dtype, self.product)
        return super().forward(layer, shape, dtype)


@dataclass(frozen=True)
class NarrowInt8(Int8):
    """For a CPU without VNNI. Products are dearer there, which repays more work around them."""

    product = NarrowProduct
    weight_levels = 63  # pairs of products are added in 16 bits, and 2 × 255 × 64 fits

    def _split(self, node: Node, layer: Layer) -> None:
        if layer.is_product:
            split_by_rows(node, layer, None, self.product)
        elif not tiling_for(layer, value_of(node.all_input_nodes[0]).shape):
            super()._split(node, layer)

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        is_whole = layer.zero_level is None and _gains(layer, shape, dtype)
        if is_whole and (tiling := tiling_for(layer, shape)):
            return winograd(layer, shape, tiling)
        if is_wide_depthwise(layer, shape):
            return depthwise(layer, shape)
        return super().forward(layer, shape, dtype)


def _gains(layer: Layer, shape: torch.Size, dtype: torch.dtype) -> bool:
    """Whether faster products repay the rounding of this layer's input."""
    # Thin layers include the one that reads the image.
    if shape[1] < 32 or len(layer.weight) < 8 or not fills_vectors(layer) or dtype not in FLOATS:
        return False
    if shape.numel() <= MOST_IMAGES * shape[1]:  # a row for each image, as in a model's head
        return shape.numel() > 0 and layer.weight.numel() > _CACHED_WEIGHTS
    # bfloat16 is half way there already.
    return dtype == torch.float32 or layer.weight.numel() // shape[1] >= 64


def _convolution(
    layer: Layer, padded: torch.Size, dtype: torch.dtype, zero: int, weight_levels: int
) -> Kernel:
    integers, scales, response = quantised(layer.weight, weight_levels)
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    weight = onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, padded)
    # oneDNN repacks the weights at every call with a zero point, so the bias takes its share out.
    constants = scales, torch.zeros(len(scales), dtype=torch.long, device="cpu"), -zero * response
    convolve = onednn.qconv_pointwise.default._op
    return lambda levels: convolve(
        levels, 1.0, 0, weight, *constants, *geometry, 1.0, 0, dtype, "none", [], None
    )


def _product(layer: Layer, sums: torch.Size, dtype: torch.dtype, kind: type[Product]) -> Kernel:
    product = kind(rotated_weights(layer.weight.flatten(1)), sums.numel() // len(layer.weight))
    strides = row_strides(sums, 1 if layer.is_convolution else len(sums) - 1)

    def multiply(levels: Tensor) -> Tensor:
        return product(levels, dtype).as_strided(sums, strides)

    return multiply
