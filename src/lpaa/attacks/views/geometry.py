"""Linear maps of (N, C, H, W) points, with a geometry of its own for each point."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.attacks.step import on_device
from lpaa.attacks.views.kernels import bilinear, separable

Taps = tuple[Tensor, Tensor]
"""Pixels to read, and their weights, on the last axis."""


def pixels(side: int, like: Tensor) -> Tensor:
    return torch.arange(side, dtype=like.dtype, device=like.device)


def pieces_of(ends: Tensor, side: int) -> Tensor:
    """Each pixel's piece, on axes whose pieces stop before these (..., pieces) pixels."""
    pixel = torch.arange(side, device=ends.device).repeat(*ends.shape[:-1], 1)
    return torch.searchsorted(ends, pixel, right=True)


def bilinear_taps(new_pixels: Tensor, old: float | Tensor, new: float | Tensor) -> Taps:
    """The two old pixels that each new pixel reads when a side is resized, without antialiasing."""
    position = ((new_pixels + 0.5) * old / new - 0.5).clamp(max=old - 1).clamp(min=0)
    before = position.floor()
    after = (before + 1).clamp(max=old - 1)
    share = position - before
    return torch.stack([before, after], -1), torch.stack([1 - share, share], -1)


def resample(points: Tensor, vertical: Taps, horizontal: Taps) -> Tensor:
    """Along each axis, each pixel is the weighted sum of its (N or 1, side, ...) taps."""
    if points.device.type != "cpu":  # summing rows is only known to be quicker on a CPU
        return separable(points, _matrices(*vertical), _matrices(*horizontal))
    return _summed_rows(_summed_rows(points.mT, *horizontal).mT, *vertical)


def _summed_rows(points: Tensor, at: Tensor, weights: Tensor) -> Tensor:
    count, channels, height, width = points.shape
    first_rows = torch.arange(0, count * channels * height, height, device=points.device)
    rows = at.long().flatten(2)[:, None] + first_rows.view(count, channels, 1, 1)
    shares = weights.flatten(2)[:, None].expand_as(rows).flatten(0, 2)
    table = points.reshape(-1, width)
    summed = F.embedding_bag(rows.flatten(0, 2), table, mode="sum", per_sample_weights=shares)
    return summed.view(points.shape)


def _matrices(at: Tensor, weights: Tensor) -> Tensor:
    """(N, side, ...) taps as (N, side, side) matrices."""
    result = weights.new_zeros(*at.shape[:2], at.shape[1])
    # One tap at a time: taps can coincide, and a GPU adds coinciding ones in any order.
    taps = zip(at.long().flatten(2).unbind(2), weights.flatten(2).unbind(2), strict=True)
    for pixel, weight in taps:
        result.scatter_add_(2, pixel[..., None], weight[..., None])
    return result


def cosine_basis(pixel: Tensor, length: int | Tensor) -> Tensor:
    """The orthonormal DCT-II, frequency by pixel, for (..., side) positions in their pieces."""
    frequency, length = pixel[..., None], on_device(length, pixel).to(pixel)[..., None]
    scale = ((2 - (frequency == 0).to(pixel)) / length).sqrt()
    return ((pixel[..., None, :] + 0.5) * (frequency * torch.pi / length)).cos_().mul_(scale)


@lru_cache(maxsize=8)
def cosines(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The basis of a whole side. Do not write to it."""
    return cosine_basis(torch.arange(side, dtype=dtype, device=device), side)


def take(points: Tensor, index: Tensor) -> Tensor:
    """Each pixel from the flat position in (N, H, W) `index`."""
    flat = index.flatten(1)[:, None].expand(-1, points.shape[1], -1)
    return points.flatten(2).gather(2, flat).view_as(points)


def sample(points: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Read at pixel positions that broadcast to (N, H, W). Outside is black."""
    count, _, height, width = points.shape
    grid = points.new_empty(2, count, height, width)
    for plane, position, side in zip(grid, (x, y), (width, height), strict=True):
        first = plane.new_full((), 1 / side - 1)
        torch.add(first, position.expand_as(plane), alpha=2 / side, out=plane)
    return bilinear(points, grid.permute(1, 2, 3, 0))


def turned(y: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Where pixels at these offsets from the centre read, in an anticlockwise rotation."""
    return (x * sin).addcmul(y, cos), (x * cos).addcmul(y, sin, value=-1)


def rotate(points: Tensor, degrees: Tensor) -> Tensor:
    """Rotate anticlockwise about the centre, keeping the size and filling with black."""
    return sample(points, *_rotated_places(degrees, points.shape[-2:], points))


def rotate_nearest(points: Tensor, degrees: Tensor) -> Tensor:
    """The same from the nearest pixel, for angles that recur."""
    layout = points.shape[2:], points.dtype, points.device
    index = torch.stack([_nearest_sources(angle, *layout) for angle in degrees.tolist()])
    with_black = F.pad(points.flatten(2), (0, 1))
    return with_black.gather(2, index.long().expand(-1, points.shape[1], -1)).view_as(points)


@lru_cache(maxsize=64)
def _nearest_sources(
    degrees: float, size: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(1, H × W) flat positions. What is outside reads the one past the last."""
    height, width = size
    angle = torch.tensor([degrees], dtype=torch.float64, device="cpu")
    places = _rotated_places(angle, size, torch.empty(0, dtype=dtype, device=device))
    y, x = (each.round_().int() for each in places)
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return (y * width + x).where(is_inside, height * width).flatten(1)


def _rotated_places(degrees: Tensor, size: torch.Size, like: Tensor) -> tuple[Tensor, Tensor]:
    height, width = size
    angle = degrees.double().deg2rad()[:, None, None]
    # Rounded, so that a quarter turn is exact.
    cos, sin = (on_device(each.round(decimals=15), like) for each in (angle.cos(), angle.sin()))
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    offsets = pixels(height, like)[:, None] - middle_y, pixels(width, like) - middle_x
    y, x = turned(*offsets, cos, sin)
    return y.add_(middle_y), x.add_(middle_x)


def per_point(values: Tensor, like: Tensor) -> Tensor:
    """(N,) host values, ready to broadcast against (N, C, H, W) points."""
    return on_device(values, like)[:, None, None, None]
