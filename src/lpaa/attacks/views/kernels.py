"""Quicker forms, for x86 CPUs, of the two operations that views spend most on."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.engine.jit import Index, Pointer, Vector, kernel
from lpaa.engine.paths import is_x86


def _suits(points: Tensor) -> bool:
    return points.is_cpu and points.dtype == torch.float32 and is_x86()


def separable(points: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Multiply along each axis by a constant (side, side) matrix, or by one for each point."""
    if vertical.ndim == 2 and _suits(points):
        return _Separable.apply(points, vertical, horizontal)
    return vertical[..., None, :, :] @ (points.flatten(1, 2) @ horizontal.mT).view_as(points)


class _Separable(torch.autograd.Function):
    """By oneDNN. PyTorch's own products are MKL's, which has half the speed on AMD's CPUs."""

    @staticmethod
    def forward(context: Any, points: Tensor, *matrices: Tensor) -> Tensor:
        context.matrices = matrices
        linear = torch.ops.mkldnn._linear_pointwise
        for matrix in reversed(matrices):  # as the weights, the points' last axis comes out first
            rows = points.contiguous().flatten(0, 2)
            product = linear(matrix.contiguous(), rows, None, "none", [], None)
            points = product.unflatten(1, points.shape[:3])
        return points.permute(2, 3, 0, 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return separable(gradient, *(matrix.T for matrix in context.matrices)), None, None


def bilinear(points: Tensor, grid: Tensor, padding: str = "zeros") -> Tensor:
    """`grid_sample` without aligned corners, with `zeros` or `reflection` for padding."""
    # The loop has one thread, and is three times as quick as one of PyTorch's.
    is_quicker = _suits(points) and torch.get_num_threads() <= 2
    if (
        is_quicker
        and min(points.shape[2:]) > 1
        and len(grid) == len(points)
        and not grid.requires_grad
    ):
        return _Bilinear.apply(points, grid, padding)
    return F.grid_sample(points, grid, padding_mode=padding, align_corners=False)


class _Bilinear(torch.autograd.Function):
    """PyTorch gathers by vectors, which is slow, and also works out the grid's gradient."""

    @staticmethod
    def forward(context: Any, points: Tensor, grid: Tensor, padding: str) -> Tensor:
        x, y = (each.contiguous() for each in grid.unbind(3))
        count, channels, height, width = context.shape = points.shape
        sizes, spare = (count, height, width, *x.shape[1:]), points.new_empty(6, x.shape[2])
        context.rest = y, x, spare, range(channels), padding == "reflection", *sizes
        samples = points.new_empty(count, channels, *x.shape[1:])
        _exchange(_gather, points.contiguous(), samples, *context.rest)
        return samples

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        result = gradient.new_zeros(context.shape)
        _exchange(_scatter, result, gradient.contiguous(), *context.rest)
        return result, None, None


def _neighbours(place: Vector, side: Index, reflects: bool) -> tuple[Vector, Vector, Vector]:
    """The first of two pixels that are both in the image, and how much of each a place reads."""
    size = side.as_float()
    from_edge = (place + 1) * size * 0.5
    if reflects:
        from_edge = abs(from_edge - (from_edge / (2 * size)).rounded() * 2 * size)
    at = _clamped(from_edge - 0.5, size - 1) if reflects else from_edge - 0.5
    first = _clamped((at - 0.5).rounded(), size - 2)
    return first, (1 - abs(at - first)).at_least(0), (1 - abs(at - first - 1)).at_least(0)


def _clamped(x: Vector, most: Vector) -> Vector:
    """Never NaN, since it becomes an address."""
    return x.choose(">", 0, x.choose("<", most, x, most), 0)


Corners = list[tuple[Pointer, Vector]]
"""The four pixels around a place, each with its share."""


def _gather(sample: Pointer, corners: Corners) -> None:
    sample[0] = reduce(operator.add, [pixel[0] * share for pixel, share in corners])


def _scatter(sample: Pointer, corners: Corners) -> None:
    value = sample[0]
    for pixel, share in corners:
        pixel[0] += value * share


@kernel
def _exchange(
    move: Callable[[Pointer, Corners], None], images: Pointer, samples: Pointer, ys: Pointer,
    xs: Pointer, spare: Pointer, channels: range, reflects: bool, count: Index, height: Index,
    width: Index, lines: Index, line: Index,
) -> None:  # fmt: skip
    top, left, *weights = (spare + number * line for number in range(6))
    for point in count:
        for row in lines:
            y, x = (each + (point * lines + row) * line for each in (ys, xs))
            for at in line.lanes():
                top[at], *downs = _neighbours(y[at], height, reflects)
                left[at], *acrosses = _neighbours(x[at], width, reflects)
                for weight, (down, across) in zip(weights, np.ndindex(2, 2), strict=True):
                    weight[at] = downs[down] * acrosses[across]
            for pixel in line:
                corner = top[pixel].as_index() * width + left[pixel].as_index()
                shares = [weight[pixel] for weight in weights]
                for channel in channels:
                    plane = point * len(channels) + channel
                    first = images + plane * height * width + corner
                    around = [first + width * down + across for down, across in np.ndindex(2, 2)]
                    sample = samples + (plane * lines + row) * line + pixel
                    move(sample, list(zip(around, shares, strict=True)))
