"""SIA for a GPU: a few large operations for all points, where blocks would need thousands."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.attacks.keys import Keys
from lpaa.attacks.step import Numbers, on_device
from lpaa.attacks.views.geometry import Taps, bilinear_taps, cosine_basis, pieces_of, resample
from lpaa.attacks.views.kernels import separable
from lpaa.attacks.views.sia_blocks import Blocks, Op, clipped, frequencies_kept, noise_for, shrunk


class _Axis(NamedTuple):
    """An axis cut in three. For each point and pixel: its piece, and where it lies in that."""

    piece: Tensor
    start: Tensor
    length: Tensor
    local: Tensor

    @classmethod
    def cut(cls, cuts: Tensor, side: int) -> Self:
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
        _, start, length, local, small = torch.stack([*self, shrunk(self.length)]).to(like)
        small_at, small_weights = bilinear_taps(local, small, length)
        at, weights = bilinear_taps(small_at, length[..., None], small[..., None])
        return at + start[..., None, None], weights * small_weights[..., None]

    def low_pass(self, like: Tensor) -> Tensor:
        piece, _, length, local, kept = torch.stack([*self, frequencies_kept(self.length)]).to(like)
        used = torch.where(local < kept, piece, -1)[..., None] == piece[:, None]
        basis = cosine_basis(local, length).mul_(used)
        return basis.mT @ basis


def gathered(points: Tensor, keys: Keys, blocks: Blocks) -> Tensor:
    """Every pixel reads one pixel, of its point or of a filtered copy, and is then scaled."""
    (count, channels, height, width), op, amount = points.shape, blocks.op, blocks.amount
    rows, columns = _Axis.cut(blocks.rows, height), _Axis.cut(blocks.columns, width)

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

    factors = on_device(blocks.factor, points).gather(
        3, column_piece[:, :3].expand(channels, -1, -1, -1)
    )
    factors = factors.gather(2, row_piece.expand(channels, -1, -1, -1))
    return (moved.view_as(factors) * factors).transpose(0, 1)


def _noisy(points: Tensor, keys: Keys, rows: _Axis, columns: _Axis) -> Tensor:
    return clipped(points + noise_for(keys, points.shape[1:]))


def _resized(points: Tensor, keys: Keys, rows: _Axis, columns: _Axis) -> Tensor:
    return clipped(resample(points, rows.resize(points), columns.resize(points)))


def _low_pass(points: Tensor, keys: Keys, rows: _Axis, columns: _Axis) -> Tensor:
    return separable(points, rows.low_pass(points), columns.low_pass(points))


_FILTERS = {Op.NOISE: _noisy, Op.RESIZE: _resized, Op.LOW_PASS: _low_pass}
