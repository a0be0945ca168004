"""3 × 3 convolutions with up to a quarter of the products, by Winograd's method.

An image is cut into overlapping tiles, which are polynomials along each axis. So is a kernel, and
convolving is multiplying their values at a few points (Lavin and Gray, 2016). Each point's values
are a row of channels, which is rounded with a step of its own and multiplied by oneDNN.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpaa.engine.blocks import even_size
from lpaa.engine.jit import LANES, Index, Lanes, Pointer, Vector, kernel, row_length
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernel
from lpaa.engine.products import NarrowProduct, rotated_weights, row_strides
from lpaa.engine.rounding import rotated, round_row
from lpaa.engine.scratch import scratch

# With fewer, reading the larger weights takes longer than the products that they save.
_FEWEST_TILES = 9
# A band of tiles goes through all three stages while it is in the cache. It has this many tiles
# even if they overflow it, since each band reads all the weights.
_BAND_BYTES, _BAND_TILES = 3 * 2**20, 160


@dataclass(frozen=True)
class Tiling:
    points: tuple[float, ...]
    """Infinity is one more."""

    @property
    def reads(self) -> int:
        """A tile's side."""
        return len(self.points) + 1

    @property
    def writes(self) -> int:
        return self.reads - 2

    def values(self, terms: int) -> NDArray[np.float64]:
        """From a polynomial's terms to its values at the points."""
        return np.vstack([np.vander(self.points, terms, increasing=True), np.eye(terms)[-1]])

    @cached_property
    def entering(self) -> NDArray[np.floating]:
        return np.linalg.inv(self.values(self.reads)).T.round(12)

    @cached_property
    def leaving(self) -> NDArray[np.float64]:
        return self.values(self.writes).T

    def count(self, height: int, width: int) -> int:
        return -(-height // self.writes) * -(-width // self.writes)


# The usual 0, ±1, ±2 would make rounding errors half as large again.
_TILINGS = Tiling((0, 0.625, -0.625, 1.6, -1.6)), Tiling((0, 1, -1))


def tiling_for(layer: Layer, shape: torch.Size) -> Tiling | None:
    """None for a layer that the method does not suit."""
    outputs, inputs, *window = layer.weight.shape
    if (window, layer.stride, layer.dilation, layer.groups) != ([3, 3], (1, 1), (1, 1), 1):
        return None
    size = _result_size(layer, shape)
    # Large tiles round more coarsely, which few outputs do not repay.
    offered = _TILINGS if outputs >= 64 else _TILINGS[1:]
    suited = [t for t in offered if t.count(*size) >= _FEWEST_TILES and min(size) >= t.writes]
    return None if inputs % LANES or outputs % LANES or not suited else suited[0]


def _result_size(layer: Layer, shape: torch.Size) -> list[int]:
    return [shape[2 + axis] + 2 * layer.padding[axis] - 2 for axis in (0, 1)]


def winograd(layer: Layer, shape: torch.Size, tiling: Tiling) -> Kernel:
    (outputs, inputs), images, size = layer.weight.shape[:2], shape[0], _result_size(layer, shape)
    along = torch.from_numpy(tiling.values(3)).float()
    weight = along.kron(along) @ rotated_weights(layer.weight.permute(2, 3, 0, 1)).view(9, -1)
    points, across = tiling.reads**2, tiling.count(1, size[1])
    most_tiles = max(_BAND_TILES, _BAND_BYTES // (points * (inputs + 4 * outputs)))
    strips, starts = _bands(images * tiling.count(size[0], 1), -(-most_tiles // across))
    tiles = strips * across
    product = NarrowProduct(weight.view(-1, inputs), tiles, points)
    layout = product.layout(tiles, points * inputs)
    # For all the steps, a padded line and one row, or one tile's sums.
    room = max(tiles * points, (size[1] + 3) * inputs, points * outputs)
    source = row_length(inputs), *shape[2:], *layer.padding
    bands = [
        (
            _enter.given(tiling, product.reach, start, strips, *source),
            _leave.given(tiling, layer.relu, start, strips, row_length(outputs), *size),
        )
        for start in starts
    ]
    # One axis is unrolled, with its factors compiled in. The other reads these in a loop.
    entering, leaving = (
        torch.from_numpy(each).float().contiguous() for each in (tiling.entering, tiling.leaving)
    )
    bias, result = layer.bias_or_zeros(), (images, outputs, *size)
    strides = row_strides(result, 1)

    def convolve(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        out = x.new_empty_strided(result, strides)
        levels, steps, spare = scratch.tensors(*layout, room)
        for enter, leave in bands:
            enter(entering, x, levels, steps, spare)
            leave(leaving, product(levels, torch.float32), steps, out, spare, bias)
        return out

    return convolve


def _bands(strips: int, most: int) -> tuple[int, list[int]]:
    """How many strips of tiles a band has, and where each band starts. The last may overlap."""
    each = even_size(strips, most)
    return each, [min(start, strips - each) for start in range(0, strips, each)]


def _strip(tiling: Tiling, number: Index, height: Index) -> tuple[Index, Index]:
    """Its image, and its first line of the result. An image's last strip may overlap."""
    per_image = height.tile_count(tiling.writes)
    image = number // per_image
    return image, height.tile_start(number - image * per_image, tiling.writes)


def _mixture(
    shares: Sequence[Vector | float], rows: Sequence[Pointer]
) -> Callable[[Lanes], Vector]:
    terms = [(share, row) for share, row in zip(shares, rows, strict=True) if share != 0]
    return lambda at: reduce(operator.add, [row[at] * share for share, row in terms])


@kernel
def _enter(
    tiling: Tiling, reach: Index, first_strip: Index, strips: Index, channels: Index,
    height: Index, width: Index, top: Index, left: Index,
    entering: Pointer, x: Pointer, levels: Pointer, steps: Pointer, line: Pointer,
) -> None:  # fmt: skip
    """Down the columns, into one padded line at a time, and then along that line's tiles."""
    side, length, padded = tiling.reads, width * channels, width + 2 * left
    inside, spare = line + left * channels, line + padded * channels
    for at in (padded * channels).lanes():
        line[at] = reach.as_float() * 0
    for strip in strips:
        image, first = _strip(tiling, first_strip + strip, height + 2 * top - 2)
        ys = [first + tap - top for tap in range(side)]
        rows = [x + (image * height + y.within(height)) * length for y in ys]
        present = [y.is_within(height).as_float() for y in ys]
        for point in strips.constant(side):
            shares = [entering[point * side + tap] * each for tap, each in enumerate(present)]
            for at in length.lanes():
                inside[at] = rotated(_mixture(shares, rows)(at), at)
            for across, acrosses, start in (padded - 2).tiles(tiling.writes):
                tile = strip * acrosses + across
                pixels = [line + (start + tap) * channels for tap in range(side)]
                for other, factors in enumerate(tiling.entering.tolist()):
                    row = (tile * side + point) * side + other
                    value, target = _mixture(factors, pixels), levels + row * channels
                    steps[row] = round_row(channels, value, target, spare, reach)


@kernel
def _leave(
    tiling: Tiling, relu: bool, first_strip: Index, strips: Index, channels: Index,
    height: Index, width: Index,
    leaving: Pointer, values: Pointer, steps: Pointer, out: Pointer, spare: Pointer, bias: Pointer,
) -> None:  # fmt: skip
    """Along each of a tile's lines of points, and then down."""
    side, length = tiling.reads, tiling.writes * channels

    def along(first_row: Index, line: Pointer) -> None:
        rows = [first_row + other for other in range(side)]
        for column, factors in enumerate(tiling.leaving.tolist()):
            shares = [f and steps[row] * f for f, row in zip(factors, rows, strict=True)]
            value = _mixture(shares, [values + row * channels for row in rows])
            for at in channels.lanes():
                (line + column * channels)[at] = value(at)

    def down(y: Index, pixels: Pointer) -> None:
        shares = [leaving[y * side + point] for point in range(side)]
        value = _mixture(shares, [spare + point * length for point in range(side)])
        for column in strips.constant(tiling.writes):
            for at in channels.lanes():
                in_line = Lanes(column * channels + at.start)
                total = value(in_line) + bias[at]
                pixels[in_line] = total.at_least(0) if relu else total

    for strip in strips:
        image, top = _strip(tiling, first_strip + strip, height)
        for column, columns, left in width.tiles(tiling.writes):
            tile = strip * columns + column
            for point in strips.constant(side):
                along((tile * side + point) * side, spare + point * length)
            for y in strips.constant(tiling.writes):
                down(y, out + ((image * height + top + y) * width + left) * channels)
