"""Max pooling and its backward pass, in compiled loops over channels-last images."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import is_movable, substitute
from lpaa.engine.jit import FLOATS, Index, Pointer, kernel
from lpaa.engine.layers import Pair, pairs
from lpaa.engine.trace import value_of

aten = torch.ops.aten
_LARGEST_WINDOW = 16  # its loop is unrolled


def compile_pooling(node: Node) -> bool:
    """Replace both passes at once, since they share what they keep of each window."""
    if node.target is not aten.max_pool2d_with_indices_backward.default:
        return False
    arguments: tuple[Any, ...] = node.args
    gradient, _, *settings, _, places = arguments
    if not (isinstance(places, Node) and places.target is operator.getitem):
        return False
    (forward,) = places.all_input_nodes
    (x,) = forward.all_input_nodes
    source = value_of(x)
    window, stride, padding, dilation = pairs(
        settings[0], settings[1] or settings[0], *settings[2:]
    )
    if len(source.shape) != 4 or source.dtype not in FLOATS or dilation != (1, 1):
        return False
    if window[0] * window[1] > _LARGEST_WINDOW or len(places.users) > 1 or not is_movable(forward):
        return False
    pool = MaxPool(window, stride, padding, source.shape, value_of(places).shape)
    substitute(forward, pool.forward, x)
    substitute(node, pool.backward, gradient, places)
    return True


@dataclass(frozen=True)
class MaxPool:
    window: Pair
    stride: Pair
    padding: Pair
    before: torch.Size
    after: torch.Size

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The greatest of each window, and its number there."""
        out, taps = _empty(self.after, x.dtype), _empty(self.after, torch.bfloat16)
        _forward(self, x.contiguous(memory_format=torch.channels_last), out, taps, len(x))
        return out, taps

    def backward(self, gradient: Tensor, taps: Tensor) -> Tensor:
        out = _empty(self.before, gradient.dtype).zero_()
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        _backward(self, out, gradient, taps, len(out))
        return out

    def windows(self, images: Index) -> Iterator[tuple[Index, list[Index]]]:
        """Each output pixel's offset, and its window's. Past the border, those repeat the edge."""
        (_, channels, height, width), (rows, columns) = self.before, self.after[2:]
        for image in images:
            for row in images.like(rows):
                for column in images.like(columns):
                    down, across = (
                        [
                            (at * self.stride[axis] + tap - self.padding[axis]).within(size)
                            for tap in range(self.window[axis])
                        ]
                        for axis, at, size in ((0, row, height), (1, column, width))
                    )
                    pixels = [(image * height + y) * width + x for y, x in product(down, across)]
                    pixel = (image * rows + row) * columns + column
                    yield pixel * channels, [each * channels for each in pixels]


def _empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)


@kernel
def _forward(pool: MaxPool, x: Pointer, out: Pointer, taps: Pointer, images: Index) -> None:
    for pixel, window in pool.windows(images):
        for at in images.like(pool.before[1]).lanes():
            first, *others = ((x + offset)[at] for offset in window)
            best, chosen = first, first.like(0)
            for tap, value in enumerate(others, 1):
                chosen = value.choose("==", value, value.choose(">", best, tap, chosen), tap)
                best = value.choose("==", value, best.at_least(value), value)  # NaN wins
            (out + pixel)[at], (taps + pixel)[at] = best, chosen


@kernel
def _backward(pool: MaxPool, out: Pointer, gradient: Pointer, taps: Pointer, images: Index) -> None:
    for pixel, window in pool.windows(images):
        for at in images.like(pool.before[1]).lanes():
            arriving, chosen = (gradient + pixel)[at], (taps + pixel)[at]
            for tap, offset in enumerate(window):
                (out + offset)[at] += chosen.choose("==", tap, arriving, 0)
