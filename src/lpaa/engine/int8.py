"""Integer CPU kernels: 8-bit inputs, scaled as they come, and weights of 7 or 8 bits.

AVX2 adds pairs of products in 16 bits, and 2 × 255 × 64 is the most that fits. Scales come from
the tensor at hand, which is one image's, so nothing is calibrated and no image affects another.
"""

import math
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from lpaa.engine.jit import FLOATS
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernel
from lpaa.engine.onednn import OneDNN
from lpaa.engine.rounding import TINY, restore_rows, rotate_rows, round_image, round_rows

onednn = torch.ops.onednn


@dataclass(frozen=True)
class Int8(OneDNN):
    weight_levels: int = 63
    """To each side of zero. More than 63 needs VNNI."""

    takes_sums = False  # they join the elementwise pass that follows

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        if not _gains(layer, shape, dtype):
            return super().forward(layer, shape, dtype)
        levels = self.weight_levels
        if not layer.is_convolution:
            return _product(layer, shape, levels)
        if layer.weight.shape[2:] != (1, 1) or layer.padding != (0, 0) or layer.stride == (1, 1):
            return _convolution(layer, shape, levels)
        (down, across), (_, channels, height, width) = layer.stride, shape
        read = torch.Size((1, channels, -(-height // down), -(-width // across)))
        kernel = _convolution(replace(layer, stride=(1, 1)), read, levels)
        return lambda x: kernel(x[:, :, ::down, ::across])  # rounds only the pixels it reads


def _gains(layer: Layer, shape: torch.Size, dtype: torch.dtype) -> bool:
    """Whether faster products repay the rounding of this layer's input."""
    # Thin layers include the two that read the image and write the logits.
    if shape[1] < 32 or len(layer.weight) // layer.groups < 8 or shape.numel() == shape[1]:
        return False
    # A model's own tiles or crops would share one scale.
    if (layer.is_convolution and shape[0] > 1) or shape.numel() == 0 or dtype not in FLOATS:
        return False
    # bfloat16 is half way there already.
    return dtype == torch.float32 or layer.weight.numel() // shape[1] >= 64


def quantised(weight: Tensor, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Integer weights, the scale of each output's, and what an input of all ones gives."""
    # Taps come first, so that each step below runs over long rows.
    taps = weight.reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    sums = taps.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    scales = (torch.maximum(sums.amax((0, 2)), -sums.amin((0, 2))) / levels).clamp_(min=TINY)
    # Rounding a kernel's running sum makes its errors cancel on neighbouring, similar pixels.
    sums /= scales[:, None]
    for before, tap in pairwise(sums):
        tap += before
    response = sums.round_()[-1].sum(1) * scales
    for tap, before in pairwise(sums.unbind()[::-1]):
        tap -= before
    return sums.to(torch.int8).permute(1, 2, 0).reshape(weight.shape).contiguous(), scales, response


class _Scratch(threading.local):
    """Memory that a thread's layers take turns with. Allocating would give up Python's lock."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._views: dict[Hashable, tuple[Tensor, ...]] = {}

    def tensors(
        self, shape: Sequence[int], strides: Sequence[int], floats: int
    ) -> tuple[Tensor, ...]:
        """Bytes of this shape, and two rows of floats."""
        if (key := (shape, strides, floats)) not in self._views:
            if len(self._bytes) < math.prod(shape):
                self._bytes, self._views = self._bytes.new_empty(math.prod(shape)), {}
            rows = self._bytes.new_empty(2, floats, dtype=torch.float32)
            self._views[key] = self._bytes.as_strided(shape, strides), *rows
        return self._views[key]


_scratch = _Scratch()


def _bias(layer: Layer) -> Tensor:
    return (
        layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias.contiguous()
    )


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
    zeros, bias, outputs = torch.zeros(len(scales), dtype=torch.long), _bias(layer), len(scales)
    ending = "relu" if layer.relu else "none"
    convolve = onednn.qconv_pointwise.default._op

    def kernel(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        levels, own_scales, own_bias = _scratch.tensors(padded, strides, outputs)
        round_image(x, *placing, levels, scales, own_scales, bias, own_bias, response, outputs)
        return convolve(
            levels, 1.0, 0, weight, own_scales, zeros, own_bias,
            *geometry, 1.0, 0, x.dtype, ending, [], None,
        )  # fmt: skip

    return kernel


def _product(layer: Layer, shape: torch.Size, weight_levels: int) -> Kernel:
    rotated = layer.weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    rotate_rows(*rotated.shape, rotated)
    integers, scales, response = quantised(rotated, weight_levels)
    weight = onednn.qlinear_prepack(integers, shape)
    zeros = torch.zeros(len(scales), dtype=torch.long)
    offset, bias, relu = -128 * response, _bias(layer), layer.relu
    (rows, inputs), outputs = shape, len(scales)

    def kernel(x: Tensor) -> Tensor:
        # A scale per token: their gradients differ by orders of magnitude.
        levels, steps, spare = _scratch.tensors(shape, (inputs, 1), max(shape))
        round_rows(rows, inputs, x.contiguous(), levels, steps, spare)
        out = onednn.qlinear_pointwise.default(
            levels, 1.0, 0, weight, scales, zeros, offset, 1.0, 0, x.dtype, "none", [], ""
        )
        restore_rows(rows, outputs, out, steps, bias)
        return out.relu_() if relu else out

    return kernel
