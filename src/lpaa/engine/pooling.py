"""Pooling's backward passes, which PyTorch is slow at. Max pooling is a compiled loop each way."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import insert_before, is_movable, substitute
from lpaa.engine.jit import FLOATS, Index, Lanes, Pointer, kernel
from lpaa.engine.layers import Pair, pairs
from lpaa.engine.trace import value_of

aten = torch.ops.aten
_LARGEST_WINDOW = 16  # its loop is unrolled


def mirror_average(node: Node) -> bool:
    """A centred average at stride 1 is its own gradient, and five times quicker forwards."""
    if node.target is not aten.avg_pool2d_backward.default:
        return False
    arguments: tuple[Any, ...] = node.args
    gradient, _, window, stride, padding, _, counts_padding, divisor = arguments
    window, stride, padding = pairs(window, stride or window, padding)
    if stride != (1, 1) or window != (2 * padding[0] + 1, 2 * padding[1] + 1) or divisor:
        return False
    if not counts_padding:
        inside = F.avg_pool2d(
            torch.ones(1, *value_of(node).shape[-2:], device="cpu"), window, stride, padding
        )
        factors = (1 / inside).to(value_of(node).dtype)
        gradient = insert_before(node, aten.mul.Tensor, gradient, factors)
    substitute(node, aten.avg_pool2d.default, gradient, window, stride, padding)
    return True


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
    pool = MaxPool(window, stride, padding)
    substitute(forward, pool.forward, x, tuple(value_of(places).shape))
    substitute(node, pool.backward, gradient, places, tuple(source.shape))
    return True


@dataclass(frozen=True)
class MaxPool:
    window: Pair
    stride: Pair
    padding: Pair

    def forward(self, x: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The greatest of each window, and its number there."""
        x = x.contiguous(memory_format=torch.channels_last)
        out, taps = _empty(shape, x.dtype), _empty(shape, torch.bfloat16)
        _forward(self, x, out, taps, *x.shape, *shape[2:])
        return out, taps

    def backward(self, gradient: Tensor, taps: Tensor, shape: Sequence[int]) -> Tensor:
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        out = _empty(shape, gradient.dtype).zero_()
        _backward(self, out, gradient, taps, *shape, *gradient.shape[2:])
        return out

    def windows(self, *sizes: Index) -> Iterator[tuple[Lanes, Index, list[Index]]]:
        """Some channels, their output pixel's offset, and the offsets of its window."""
        images, channels, height, width, rows, columns = sizes
        for image in images:
            for row in rows:
                for column in columns:
                    taps = product(self._taps(0, row, height), self._taps(1, column, width))
                    window = [((image * height + y) * width + x) * channels for y, x in taps]
                    pixel = ((image * rows + row) * columns + column) * channels
                    for at in channels.lanes():
                        yield at, pixel, window

    def _taps(self, axis: int, position: Index, size: Index) -> list[Index]:
        """Past the border they repeat the edge, which changes no maximum."""
        first = position * self.stride[axis] - self.padding[axis]
        return [(first + tap).within(size) for tap in range(self.window[axis])]


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)


@kernel
def _forward(pool: MaxPool, x: Pointer, out: Pointer, taps: Pointer, *sizes: Index) -> None:
    for at, pixel, window in pool.windows(*sizes):
        best, *others = ((x + offset)[at] for offset in window)
        chosen = best.like(0)
        for tap, value in enumerate(others, 1):
            # NaN, which does not equal itself, wins.
            chosen = value.choose("==", value, value.choose(">", best, tap, chosen), tap)
            best = value.choose("==", value, best.at_least(value), value)
        (out + pixel)[at], (taps + pixel)[at] = best, chosen


@kernel
def _backward(pool: MaxPool, out: Pointer, gradient: Pointer, taps: Pointer, *sizes: Index) -> None:
    for at, pixel, window in pool.windows(*sizes):
        arriving, chosen = (gradient + pixel)[at], (taps + pixel)[at]
        for tap, offset in enumerate(window):
            (out + offset)[at] += chosen.choose("==", tap, arriving, 0)
