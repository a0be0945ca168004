"""BSR's view: cut an image into pieces, shuffle them, and rotate them."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpaa.attacks.keys import Keys, sent_to
from lpaa.attacks.step import Draw, Numbers
from lpaa.attacks.views import View, geometry
from lpaa.attacks.views.operators import Family, apply_each
from lpaa.errors import require_choice, require_count, require_number


class Shuffle(NamedTuple):
    """For each pixel of a shuffled axis, where it comes from. All are (..., side)."""

    source: Tensor
    piece: Tensor
    start: Tensor
    length: Tensor


def cut(weights: NDArray[np.float64], side: int) -> Numbers:
    """Lengths in proportion to the weights. The largest takes what rounding leaves."""
    lengths = np.round(weights / weights.sum(-1, keepdims=True) * side).astype(np.int64)
    is_largest = np.arange(lengths.shape[-1]) == lengths.argmax(-1)[..., None]
    lengths += is_largest * (side - lengths.sum(-1, keepdims=True))
    # Many pieces on a short side can leave less than nothing.
    return np.diff(lengths.clip(0).cumsum(-1).clip(max=side), prepend=0)


def shuffle(keys: Keys, side: int, pieces: Numbers, least_weight: float) -> Shuffle:
    """Cut an axis into `pieces`, with weights uniform on least_weight + [0, 1), and reorder it."""
    most = int(pieces.max())
    weights = keys.at("weights").on_host().uniform(most).numpy() + least_weight + 1e-12
    lengths = cut(weights * (np.arange(most) < pieces[..., None]), side)
    order = keys.at("order").permutation(most)
    start, length = (
        np.take_along_axis(each, order, -1) for each in (lengths.cumsum(-1) - lengths, lengths)
    )
    ends = length.cumsum(-1)
    table = torch.from_numpy(np.stack([ends, start + length - ends, order, start, length]))
    table = sent_to(keys.device, table)
    place = geometry.pieces_of(table[0], side)
    shift, *rest = table[1:].gather(-1, place.expand(4, *place.shape))
    return Shuffle(shift + torch.arange(side, device=keys.device), *rest)


def _strips(
    points: Tensor, keys: Keys, pieces: Numbers, least_weight: float
) -> tuple[Shuffle, Tensor]:
    """Shuffled rows, and the (N, H, W) source columns, which each strip shuffles on its own."""
    height, width = points.shape[2:]
    rows = shuffle(keys.at("strips"), height, pieces, least_weight)
    by_strip = keys.at("pieces")[:, None].each(np.arange(pieces.max()))
    columns = shuffle(by_strip, width, pieces[:, None], least_weight).source
    return rows, columns.gather(1, rows.piece[..., None].expand(-1, -1, width))


def _on_either_axis(points: Tensor, draw: Draw, by_rows: Family, settings: list[float]) -> Tensor:
    def by_columns(points: Tensor, draw: Draw, settings: Tensor) -> Tensor:
        return by_rows(points.mT.contiguous(), draw, settings).mT

    families = [(by_rows, by_columns)[axis] for axis in draw.keys.at("axis").integers(2)]
    return apply_each(points, draw, list(zip(families, settings, strict=True)))


def shuffle_strips(points: Tensor, draw: Draw, pieces: Tensor) -> Tensor:
    """L2T's operator: strips of any width, and no rotation."""

    def by_rows(points: Tensor, draw: Draw, pieces: Tensor) -> Tensor:
        rows, columns = _strips(points, draw.keys, pieces.long().numpy(), 0)
        return geometry.take(points, columns.add_(rows.source[..., None], alpha=points.shape[3]))

    return _on_either_axis(points, draw, by_rows, pieces.tolist())


@dataclass(frozen=True, kw_only=True)
class ShuffleRotate(View):
    """BSR, in one of its two published forms.

    `strips`: shuffle 3 strips, rotate each by up to `degrees`, and shuffle 3 pieces of each.
    `blocks`: permute a 2 × 2 grid, and rotate each block by a normal angle of 0.2 rad, cut at 0.4.
    """

    copies: int = 20
    form: Literal["strips", "blocks"] = "strips"
    degrees: float = 24.0

    def __post_init__(self) -> None:
        require_count("copies", self.copies)
        require_choice("form", self.form, ("strips", "blocks"))
        require_number("degrees", self.degrees, most=180)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        if self.form == "blocks":
            return self._blocks(points, draw.keys)
        return _on_either_axis(points, draw, self._rotated_strips, [self.degrees] * len(points))

    def _rotated_strips(self, points: Tensor, draw: Draw, _: Tensor) -> Tensor:
        rows, columns = _strips(points, draw.keys, np.full(len(points), 3), 1)
        angles = draw.keys.at("angles").symmetric(3) * math.radians(self.degrees)
        angle = angles.gather(1, rows.piece)[..., None]
        whole = points.new_full((), points.shape[3])
        return _rotated(points, _span(rows, points, 2), (columns.to(points), 0, whole), angle)

    def _blocks(self, points: Tensor, keys: Keys) -> Tensor:
        two = np.full(len(points), 2)
        rows, columns = (shuffle(keys.at(axis), points.shape[axis], two, 0) for axis in (2, 3))
        within = math.erf(math.sqrt(2))  # two standard deviations
        angles = (keys.at("angles").symmetric(4) * within).erfinv() * math.sqrt(2) * 0.2
        block = 2 * rows.piece[:, :, None] + columns.piece[:, None, :]
        angle = angles.gather(1, block.flatten(1)).view_as(block)
        return _rotated(points, _span(rows, points, 2), _span(columns, points, 1), angle)


Span = tuple[Tensor, Tensor | int, Tensor]
"""A source pixel, and its piece's start and length."""


def _span(shuffled: Shuffle, like: Tensor, new_axis: int) -> Span:
    stacked = torch.stack([shuffled.source, shuffled.start, shuffled.length])
    source, start, length = stacked.to(like).unsqueeze(1 + new_axis)
    return source, start, length


def _rotated(points: Tensor, rows: Span, columns: Span, angle: Tensor) -> Tensor:
    """Rotate each piece about its own centre, so that it shows nothing of its neighbours."""
    reaches = [(length - 1) / 2 for _, _, length in (rows, columns)]
    middles = [span[1] + reach for span, reach in zip((rows, columns), reaches, strict=True)]
    y, x = geometry.turned(rows[0] - middles[0], columns[0] - middles[1], angle.cos(), angle.sin())
    inside = [each.clamp(-reach, reach) for each, reach in zip((y, x), reaches, strict=True)]
    # Black comes in over one pixel, and twice, as in torchvision's rotation that peers use.
    fade_y, fade_x = (
        (each - held).abs_().neg_().add_(1).relu_()
        for each, held in zip((y, x), inside, strict=True)
    )
    sampled = geometry.sample(points, inside[0].add_(middles[0]), inside[1].add_(middles[1]))
    return sampled * fade_y.mul_(fade_x).square_()[:, None]
