"""Integer CPU kernels: 8-bit inputs, scaled as they come, and 7-bit weights.

AVX2 adds pairs of products in 16 bits, and 2 × 255 × 64 is the most that fits. Scales come from
the tensor at hand, which is one image's, so nothing is calibrated and no image affects another.
"""

import numpy as np
import torch
from torch import Tensor

from lpaa.engine.layers import Layer, finish
from lpaa.engine.lower import Kernel
from lpaa.engine.onednn import OneDNN

onednn = torch.ops.onednn
_WEIGHT_LEVELS = 63
_TINY = 1e-30
# Adding this to a float rounds it, and leaves the integer in its lowest byte. PyTorch's own
# conversion to uint8 is not vectorised, and takes eight times as long.
_ROUNDER = 1.5 * 2**23


class Int8(OneDNN):
    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        if not _gains(layer, shape, dtype):
            return super().forward(layer, shape, dtype)
        return (_convolution if layer.is_convolution else _product)(layer.to(torch.float32), shape)


def _gains(layer: Layer, shape: torch.Size, dtype: torch.dtype) -> bool:
    """Whether faster products repay the rounding of this layer's input."""
    outputs, inputs = layer.weight.shape[:2]
    # Thin layers include the two that read the image and write the logits.
    if inputs < 32 or outputs // layer.groups < 8 or shape.numel() == shape[1]:
        return False
    if dtype == torch.float32:
        return True
    # bfloat16 is half way there already.
    products_per_input = layer.weight.numel() // shape[1]
    is_large = products_per_input * shape.numel() >= 4e7
    return is_large and products_per_input >= 256 and inputs * layer.groups >= 64


def extremes(x: Tensor) -> tuple[float, float]:
    """min(x, 0) and max(x, 0), found among the floats' bits in a third of `aminmax`'s time."""
    size = x.element_size()
    bits = x.view(torch.int16 if size == 2 else torch.int32).numpy()
    # Unsigned, the most negative float is the largest. bfloat16 is the top half of a float32.
    found = [int(bits.view(f"u{size}").max()), max(int(bits.max()), 0)]
    lowest, highest = (np.array(found, np.uint32) << (32 - 8 * size)).view(np.float32).tolist()
    return min(lowest, 0.0), highest


def quantised(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Integer weights, the scale of each output's, and what an input of all ones gives."""
    taps = weight.reshape(*weight.shape[:2], -1)
    scales = (taps.abs().amax((1, 2)) / _WEIGHT_LEVELS).clamp_(min=_TINY)
    # Rounding a kernel's running sum makes its errors cancel on neighbouring, similar pixels.
    sums = (taps / scales[:, None, None]).cumsum_(2).round_()
    integers = sums.diff(prepend=torch.zeros_like(sums[..., :1])).to(torch.int8)
    return integers.reshape(weight.shape).contiguous(), scales, sums[..., -1].sum(1) * scales


def _convolution(layer: Layer, shape: torch.Size) -> Kernel:
    integers, scales, response = quantised(layer.weight)
    count, channels, height, width = shape
    top, left = layer.padding
    # oneDNN repacks the weights at every call with a zero point. So we pad with the zero point
    # ourselves, and take its share out through the bias.
    padded = (count, channels, height + 2 * top, width + 2 * left)
    geometry = layer.stride, (0, 0), layer.dilation, layer.groups
    weight = onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, padded)
    zeros = torch.zeros(len(scales), dtype=torch.long)
    bias = torch.zeros_like(scales) if layer.bias is None else layer.bias
    relu = layer.relu

    def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        low, high = extremes(x)
        step = max((high - low) / 254, _TINY)
        zero = -(low // step)
        levels = torch.empty(padded, dtype=torch.uint8, memory_format=torch.channels_last)
        inside = levels
        if top or left:
            inside = levels.fill_(zero)[:, :, top : top + height, left : left + width]
        wide = x.float()
        scratch = None if wide is x else wide
        inside.copy_(
            torch.add(_ROUNDER + zero, wide, alpha=1 / step, out=scratch).view(torch.int32)
        )
        out = onednn.qconv_pointwise.default(
            levels, step, 0, weight, scales, zeros,
            bias.sub(response, alpha=zero * step) if zero else bias,
            *geometry, 1.0, 0, x.dtype,
            "relu" if relu and residual is None else "none", [], None,
        )  # fmt: skip
        return out if residual is None else finish(out, residual, relu)

    return kernel


def _product(layer: Layer, shape: torch.Size) -> Kernel:
    integers, scales, response = quantised(layer.weight)
    weight = onednn.qlinear_prepack(integers, shape)
    zeros = torch.zeros(len(scales), dtype=torch.long)
    offset, bias, relu = -128 * response, layer.bias, layer.relu

    def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        # A scale per token: their gradients differ by orders of magnitude.
        wide = x.float()
        reach = torch.maximum(wide.amax(1, keepdim=True), wide.amin(1, keepdim=True).neg_())
        steps = reach.div_(126.5).clamp_(min=_TINY).to(x.dtype)  # which may round it down
        scaled = torch.mul(wide, steps.float().reciprocal(), out=None if wide is x else wide)
        levels = scaled.add_(_ROUNDER + 128).view(torch.int32).to(torch.uint8)
        out = onednn.qlinear_pointwise.default(
            levels.contiguous(), 1.0, 0, weight, scales, zeros, offset,
            1.0, 0, x.dtype, "none", [], "",
        ).mul_(steps)  # fmt: skip
        return finish(out if bias is None else out.add_(bias), residual, relu)

    return kernel
