"""SIA's view: a different operator in each of nine blocks."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.attacks.keys import Keys
from lpaa.attacks.step import Draw, Numbers, on_device
from lpaa.attacks.views import View
from lpaa.attacks.views.geometry import (
    Taps,
    bilinear_taps,
    cosine_basis,
    pieces_of,
    resample,
    separable,
)
from lpaa.errors import InputError, require_count


class Op(IntEnum):
    ROLL_ROWS, ROLL_COLUMNS, FLIP_ROWS, FLIP_COLUMNS, HALF_TURN = range(5)
    SCALE, NOISE, RESIZE, LOW_PASS, DROP_CHANNELS = range(5, 10)


class _Axis(NamedTuple):
    """An axis cut in three. For each point and pixel: its piece, and where it lies in that."""

    piece: Tensor
    start: Tensor
    length: Tensor
    local: Tensor

    @classmethod
    def cut(cls, keys: Keys, side: int) -> Self:
        # As `keys.permutation`, but on the device.
        cuts = 1 + keys.uniform(side - 1).argsort(stable=True)[:, :2].sort().values
        piece = pieces_of(cuts, side)
        start = F.pad(cuts, (1, 0)).gather(1, piece)
        end = F.pad(cuts, (0, 1), value=side).gather(1, piece)
        return cls(piece, start, end - start, torch.arange(side, device=cuts.device) - start)

    def of(self, chosen: Tensor) -> Self:
        return type(self)(*torch.stack(self)[:, chosen])

    def sources(self, offsets: Numbers, rolls: np.ndarray, flips: np.ndarray) -> Tensor:
        """From (N, 3, 3) values by block, what each pixel reads in each piece of the other axis."""
        # Draws are multiples of 2**-24, so in whole numbers every device rounds them alike.
        table = on_device(np.stack([offsets, rolls * 2**24, flips]).astype(np.int64), self.piece)
        offset, roll, flip = table.gather(2, self.piece[..., None].expand(3, -1, -1, 3))
        _, start, length, local = (each[..., None] for each in self)
        moved = torch.where(flip > 0, length - 1 - local, local - (roll * length >> 24))
        return offset + start + moved % length

    def resize(self, like: Tensor) -> Taps:
        """Each piece to floor(0.8 * length) + 1 pixels, and back."""
        _, start, length, local, small = torch.stack([*self, self.length * 4 // 5 + 1]).to(like)
        small_at, small_weights = bilinear_taps(local, small, length)
        at, weights = bilinear_taps(small_at, length[..., None], small[..., None])
        return at + start[..., None, None], weights * small_weights[..., None]

    def low_pass(self, like: Tensor) -> Tensor:
        """Drop each piece's highest floor(0.4 * length) frequencies."""
        piece, _, length, local, lost = torch.stack([*self, self.length * 2 // 5]).to(like)
        kept = length - lost
        used = torch.where(local < kept, piece, -1)[..., None] == piece[:, None]
        basis = cosine_basis(local, length).mul_(used)
        return basis.mT @ basis


@dataclass(frozen=True, kw_only=True)
class BlockOperators(View):
    """SIA: cut 3 × 3 blocks at random, and give each one of ten operators.

    `operators=7` leaves out resizing, low-pass and channel dropout, as TransferAttack does.
    """

    copies: int = 20
    operators: int = 10

    def __post_init__(self) -> None:
        require_count("copies", self.copies)
        if self.operators not in (7, 10):
            raise InputError(f"operators must be 7 or 10; got {self.operators!r}.")

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        """Every pixel reads one pixel, of its point or of a filtered copy, and is then scaled."""
        keys, (count, channels, height, width) = draw.keys, points.shape
        if min(height, width) < 3:
            raise InputError("sia cuts each side in three, so it needs 3 pixels or more.")
        rows, columns = _Axis.cut(keys.at("rows"), height), _Axis.cut(keys.at("columns"), width)
        op = keys.at("operator").integers(self.operators, 3, 3)
        amount = keys.at("amount").on_host().uniform(3, 3).numpy()

        sources, source = [points], np.arange(count).repeat(9).reshape(op.shape)
        for kind, filtered in _FILTERS.items():
            (chosen,) = (op == kind).any((1, 2)).nonzero()
            if len(chosen):
                numbers = sum(map(len, sources)) + chosen.searchsorted(np.arange(count))
                source = np.where(op == kind, numbers[:, None, None], source)
                some = on_device(chosen, points)
                axes = rows.of(some), columns.of(some)
                sources.append(filtered(points.index_select(0, some), keys[chosen], *axes))

        flips = [(op == each) | (op == Op.HALF_TURN) for each in (Op.FLIP_ROWS, Op.FLIP_COLUMNS)]
        y = rows.sources(source * height, amount * (op == Op.ROLL_ROWS), flips[0])
        x = columns.sources(
            0 * op, (amount * (op == Op.ROLL_COLUMNS)).swapaxes(1, 2), flips[1].swapaxes(1, 2)
        )
        row_piece = rows.piece[:, :, None].expand(-1, -1, width)
        column_piece = columns.piece[:, None].expand(-1, height, -1)
        index = (y * width).gather(2, column_piece)
        index += x.mT.gather(1, row_piece)
        by_channel = torch.cat([each.transpose(0, 1) for each in sources], 1).flatten(1)
        moved = by_channel.gather(1, index.view(1, -1).expand(channels, -1))

        kept = keys.at("channels").on_host().uniform(channels, 3, 3).numpy().swapaxes(0, 1) >= 0.1
        factor = np.select([op == Op.SCALE, op == Op.DROP_CHANNELS], [amount, kept / 0.9], 1)
        factors = on_device(factor, points).gather(
            3, column_piece[:, :3].expand(channels, -1, -1, -1)
        )
        factors = factors.gather(2, row_piece.expand(channels, -1, -1, -1))
        return (moved.view_as(factors) * factors).transpose(0, 1)


def _clipped(points: Tensor) -> Tensor:
    """Quicker to differentiate than `clamp`. The margin leaves pure black and white a gradient."""
    margin = 4 * torch.finfo(points.dtype).eps
    return F.hardtanh(points, -margin, 1 + margin)


def _noisy(points: Tensor, keys: Keys, rows: _Axis, columns: _Axis) -> Tensor:
    noise = keys.at("noise").symmetric(*points.shape[1:])
    return _clipped(points.add(noise, alpha=16 / 255))


def _resized(points: Tensor, keys: Keys, rows: _Axis, columns: _Axis) -> Tensor:
    return _clipped(resample(points, rows.resize(points), columns.resize(points)))


def _low_pass(points: Tensor, keys: Keys, rows: _Axis, columns: _Axis) -> Tensor:
    return separable(points, rows.low_pass(points), columns.low_pass(points))


_FILTERS = {Op.NOISE: _noisy, Op.RESIZE: _resized, Op.LOW_PASS: _low_pass}
