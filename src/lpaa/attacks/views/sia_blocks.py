"""What SIA draws for each point, and its operators, one block at a time."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lpaa.attacks.keys import Keys
from lpaa.attacks.step import Numbers, on_device
from lpaa.attacks.views.geometry import cosine_basis, pixels


class Op(IntEnum):
    ROLL_ROWS, ROLL_COLUMNS, FLIP_ROWS, FLIP_COLUMNS, HALF_TURN = range(5)
    SCALE, NOISE, RESIZE, LOW_PASS, DROP_CHANNELS = range(5, 10)


class Blocks(NamedTuple):
    rows: Tensor
    """(N, 2) The pixels before which each point is cut."""
    columns: Tensor
    op: Numbers
    """(N, 3, 3)"""
    amount: NDArray[np.float64]
    """(N, 3, 3) The share of a side to roll by."""
    factor: NDArray[np.float64]
    """(C, N, 3, 3) For the two operators that scale, and 1 for the others."""

    @classmethod
    def drawn(cls, keys: Keys, shape: torch.Size, operators: int) -> Self:
        # As `keys.permutation`, but on the device.
        rows, columns = (
            1 + keys.at(axis).uniform(side - 1).argsort(stable=True)[:, :2].sort().values
            for axis, side in zip(("rows", "columns"), shape[1:], strict=True)
        )
        op = keys.at("operator").integers(operators, 3, 3)
        amount = keys.at("amount").on_host().uniform(3, 3).numpy()
        kept = keys.at("channels").on_host().uniform(shape[0], 3, 3).numpy().swapaxes(0, 1) >= 0.1
        factor = np.select([op == Op.SCALE, op == Op.DROP_CHANNELS], [amount, kept / 0.9], 1)
        return cls(rows, columns, op, amount, factor)


def shrunk[Length: (int, Tensor)](length: Length) -> Length:
    """A side is resized to this, and back."""
    return length * 4 // 5 + 1


def frequencies_kept[Length: (int, Tensor)](length: Length) -> Length:
    return length - length * 2 // 5


def noise_for(keys: Keys, shape: torch.Size) -> Tensor:
    return keys.at("noise").symmetric(*shape).mul_(16 / 255)


def clipped(points: Tensor) -> Tensor:
    """Quicker to differentiate than `clamp`. The margin leaves pure black and white a gradient."""
    margin = 4 * torch.finfo(points.dtype).eps
    return F.hardtanh(points, -margin, 1 + margin)


def block_by_block(points: Tensor, keys: Keys, blocks: Blocks) -> Tensor:
    return torch.stack([_point(each, keys, blocks, n) for n, each in enumerate(points.unbind())])


def _point(point: Tensor, keys: Keys, blocks: Blocks, n: int) -> Tensor:
    y, x = (
        [0, *blocks.rows[n].tolist(), point.shape[1]],
        [0, *blocks.columns[n].tolist(), point.shape[2]],
    )
    noise = cache(lambda: noise_for(keys[n : n + 1], point.shape)[0])

    def changed(block: Tensor, i: int, j: int) -> Tensor:
        size = block.shape[1:]
        match op := blocks.op[n, i, j]:
            case Op.ROLL_ROWS | Op.ROLL_COLUMNS:
                axis = 1 if op == Op.ROLL_ROWS else 2
                return block.roll(int(blocks.amount[n, i, j] * block.shape[axis]), axis)
            case Op.FLIP_ROWS | Op.FLIP_COLUMNS | Op.HALF_TURN:
                return block.flip({Op.FLIP_ROWS: [1], Op.FLIP_COLUMNS: [2]}.get(op, [1, 2]))
            case Op.NOISE:
                return clipped(block + noise()[:, y[i] : y[i + 1], x[j] : x[j + 1]])
            case Op.RESIZE:
                small = F.interpolate(block[None], [shrunk(side) for side in size], mode="bilinear")
                return clipped(F.interpolate(small, size, mode="bilinear")).squeeze(0)
            case Op.LOW_PASS:
                rows, columns = (
                    cosine_basis(pixels(side, block), side)[: frequencies_kept(side)]
                    for side in size
                )
                return rows.T @ (rows @ (block @ columns.T)) @ columns
            case _:
                return block * on_device(blocks.factor[:, n, i, j, None, None], block)

    strips = (strip.split(np.diff(x).tolist(), 2) for strip in point.split(np.diff(y).tolist(), 1))
    lines = [[changed(each, i, j) for j, each in enumerate(row)] for i, row in enumerate(strips)]
    return torch.cat([torch.cat(line, 2) for line in lines], 1)
