"""Views, copies and rolls only move values, so a pass can fetch them from where they were."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import RESHAPES
from lpaa.engine.jit import LANES
from lpaa.engine.trace import value_of

aten = torch.ops.aten

COPIES = aten.clone.default, aten.roll.default
MOVES = *COPIES, *RESHAPES, aten.permute.default, aten.transpose.int, aten.select.int
_SPLITS = aten.unbind.int, aten.select.int

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Route:
    """How a tensor of this shape, whose vectors lie along `axis`, reaches a pass's result."""

    shape: torch.Size
    axis: int
    moves: tuple[Move, ...] = ()
    """They are replayed on a table of where each vector starts."""
    has_whole_rows: bool = True
    """Whether each of the result's rows is one of this tensor's."""

    def back_through(self, node: Node) -> tuple[Node, "Route"] | None:
        """The node's source and the route from there, if it moves whole vectors."""
        is_piece = node.target is operator.getitem
        mover = node.all_input_nodes[0] if is_piece else node
        is_move = mover.target is aten.unbind.int if is_piece else mover.target in MOVES
        if not is_move or self.shape[self.axis] < LANES:
            return None
        if mover.target in _SPLITS and value_of(node).strides[self.axis] > 1:
            return None  # each piece's reader would copy all the pieces into rows
        (source,) = mover.all_input_nodes
        shape = value_of(source).shape
        if (step := self._step(mover, shape, *node.args[1:])) is None:
            return None
        axis, move = step
        has_whole_rows = self.has_whole_rows and shape[axis] == self.shape[self.axis]
        return source, Route(shape, axis, (move, *self.moves), has_whole_rows)

    def _step(self, mover: Node, source: torch.Size, *args: Any) -> tuple[int, Move] | None:
        axes = range(len(source))
        if mover.target is aten.clone.default:
            return self.axis, Tensor.detach
        if mover.target is aten.roll.default:
            rolled = [axes[each] for each in args[1]] if len(args) > 1 and args[1] else axes
            return None if self.axis in rolled else (self.axis, methodcaller("roll", *args))
        if mover.target in _SPLITS:
            split: Any = mover.args[1] if len(mover.args) > 1 else 0
            return self.axis + (axes[split] <= self.axis), methodcaller("select", split, args[-1])
        if mover.target is aten.permute.default:
            return axes[args[0][self.axis]], methodcaller("permute", *args)
        if mover.target is aten.transpose.int:
            first, second = (axes[each] for each in args)
            swapped = {first: second, second: first}
            return swapped.get(self.axis, self.axis), methodcaller("transpose", *args)
        return self._reshaped(source)

    def _reshaped(self, source: torch.Size) -> tuple[int, Move] | None:
        width, after = self.shape[self.axis], self.shape[self.axis + 1 :].numel()
        for axis, size in enumerate(source):
            fits = size == width or size % LANES == width % LANES == 0
            if fits and source[axis + 1 :].numel() == after:
                return axis, methodcaller("reshape", _in_vectors(self.shape, self.axis))
        return None

    def places(self, strides: tuple[int, ...]) -> Tensor:
        """Where each of the result's vectors starts, in a tensor of these strides."""
        table = _offsets(_in_vectors(self.shape, self.axis), _by_vectors(strides, self.axis))
        for move in self.moves:
            table = move(table)
        return table


def _in_vectors(shape: torch.Size, axis: int) -> list[int]:
    return [-(-size // LANES) if at == axis else size for at, size in enumerate(shape)]


def as_strides(places: Tensor, axis: int, along: int) -> tuple[int, ...] | None:
    """Those that reach the same places, if any do. A vector's own values are `along` apart."""
    corner = places[(slice(2),) * places.ndim]
    first = int(corner.flatten()[0])
    strides = tuple(
        along if at == axis else int(corner.select(at, -1).flatten()[0]) - first
        for at in range(places.ndim)
    )
    reached = first + _offsets(list(places.shape), _by_vectors(strides, axis))
    return strides if torch.equal(reached, places) else None


def _by_vectors(strides: tuple[int, ...], axis: int) -> list[int]:
    return [stride * LANES if at == axis else stride for at, stride in enumerate(strides)]


def _offsets(shape: list[int], strides: list[int]) -> Tensor:
    table = torch.zeros((), dtype=torch.long, device="cpu")
    for size, stride in zip(shape, strides, strict=True):
        table = table[..., None] + stride * torch.arange(size, device="cpu")
    return table
