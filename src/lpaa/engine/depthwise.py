"""Depthwise convolutions with wide windows, where oneDNN's AVX2 kernel waits on the cache.

A window's pixels lie a whole row of channels apart. Here a vector's worth of channels at a time is
copied side by side first.
"""

import operator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.engine.jit import LANES, Index, Lanes, Pointer, Total, kernel, row_length
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernel
from lpaa.engine.products import row_strides
from lpaa.engine.scratch import scratch

_PIXELS = 3  # at once. Their sums take 12 of the 16 registers.


def is_wide_depthwise(layer: Layer, shape: torch.Size) -> bool:
    """Also, its result has its input's size."""
    if not layer.is_convolution or (layer.stride, layer.dilation) != ((1, 1), (1, 1)):
        return False
    outputs, inputs, *window = layer.weight.shape
    is_centred = window == [2 * each + 1 for each in layer.padding]
    is_depthwise = (outputs, inputs) == (layer.groups, 1) and outputs >= LANES
    return is_depthwise and is_centred and min(window) >= 5 and shape[3] >= _PIXELS


def depthwise(layer: Layer, shape: torch.Size) -> Kernel:
    (images, channels, height, width), (tall, wide) = shape, layer.weight.shape[2:]
    taps = F.pad(layer.weight.float().flatten(1), (0, 0, 0, -channels % LANES))
    taps = taps.unflatten(0, (-1, LANES)).mT.contiguous()
    run = _depthwise.given(layer.relu, images, row_length(channels), height, width, tall, wide)
    bias, strides = layer.bias_or_zeros().float(), row_strides(shape, 1)
    room = height * (width + wide - 1) * LANES

    def convolve(x: Tensor) -> Tensor:
        out = x.new_empty_strided(shape, strides)
        run(x.contiguous(memory_format=torch.channels_last), taps, bias, out, scratch.floats(room))
        return out

    return convolve


@kernel
def _depthwise(
    relu: bool, images: Index, channels: Index, height: Index, width: Index, tall: Index,
    wide: Index, x: Pointer, taps: Pointer, bias: Pointer, out: Pointer, lines: Pointer,
) -> None:  # fmt: skip
    """`lines` has zeros to their left and right. Taps above and below an image are left out."""
    padded, line_length, whole = width + wide - 1, width * channels, Lanes(images.constant(0))

    def sums(weights: Pointer, y: Index, left: Index) -> list[Total]:
        totals = [Total(y.code, operator.add) for _ in range(_PIXELS)]
        top = (y - tall // 2).within(height)
        for line in (y + tall // 2).within(height) + 1 - top:
            pixels = lines + ((top + line) * padded + left) * LANES
            row = weights + (top + line - y + tall // 2) * wide * LANES
            for tap in wide:
                weight = row[Lanes(tap * LANES)]
                for number, total in enumerate(totals):
                    total.take((pixels + number * LANES)[Lanes(tap * LANES)] * weight, whole)
        return totals

    def fetch(y: Index, line: Pointer, at: Lanes) -> None:
        for column in width:
            lines[Lanes((y * padded + column + wide // 2) * LANES)] = (line + column * channels)[at]

    def convolve_line(y: Index, image: Pointer, result: Pointer, at: Lanes) -> None:
        upcoming = image + (y + tall // 2 + 1) * line_length
        for _, _, left in width.tiles(_PIXELS):
            places = [(left + number) * channels for number in range(_PIXELS)]
            for line, place, half in product((upcoming, result), places, (0, LANES // 2)):
                (line + place + at.start + half).prefetch()  # too far apart for a CPU to foresee
            totals = sums(taps + at.start * tall * wide, y, left)
            for place, total in zip(places, totals, strict=True):
                value = total.so_far() + bias[at]
                (result + place)[at] = value.at_least(0) if relu else value

    for at in (height * padded * LANES).lanes():
        lines[at] = images.as_float() * 0
    for number in images:
        image, result = (each + number * height * line_length for each in (x, out))
        for at in channels.lanes():
            for y in height + tall // 2:  # a line is copied just before its first use
                for _ in y.is_within(height):
                    fetch(y, image + y * line_length, at)
                for _ in (done := y - tall // 2).is_within(height):
                    convolve_line(done, image, result + done * line_length, at)
