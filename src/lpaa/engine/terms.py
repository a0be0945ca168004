"""Inside a kernel: walking a pass's tensors a row at a time, and evaluating its term."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lpaa.engine.jit import LANES, Index, Integers, Lanes, Pointer, Vector
from lpaa.engine.rowwise import ROW_FORMULAS, Row

AHEAD = 16
"""How many vectors early a gathered one is asked for. A table has as many places to spare."""

Term = tuple[Any, ...] | float | None
"""A formula and its terms, or a constant, or None for the next operand."""


def has_any(term: Term, formulas: Container[Any]) -> bool:
    if not isinstance(term, tuple):
        return False
    return term[0] in formulas or any(has_any(each, formulas) for each in term[1:])


@dataclass(frozen=True)
class _Operand:
    pointer: Pointer
    along: int
    """If 0, one number stands for a whole vector."""
    places: Integers | None
    """Where each of the result's vectors starts, if strides cannot say."""
    offset: Index

    def __add__(self, offset: Index) -> "_Operand":
        if self.places:
            return replace(self, offset=self.offset + offset)
        return replace(self, pointer=self.pointer + offset)

    def __call__(self, at: Lanes) -> Vector:
        pointer = self.pointer
        if self.places:
            number = (self.offset + at.start) // LANES
            for part in (0, LANES // 2) if self.along else ():  # a CPU cannot foresee these
                (pointer + self.places[number + AHEAD] + part).prefetch()
            pointer += self.places[number]
            at = replace(at, start=at.start.constant(0))
        return pointer[at if self.along else 0]


class Walk:
    """What a kernel takes after its own settings.

    `rest` is each operand's start or places, the outer loops, the result, the operands, any other
    results, and a spare row. A loop is its size and each tensor's stride, the innermost first.
    """

    def __init__(self, term: Term, along: tuple[int, ...], width: Index, *rest: Any) -> None:
        self._term, self.width, zero = term, width, width.constant(0)
        starts, rest = rest[: len(along)], rest[len(along) :]
        numbers = [each for each in rest if isinstance(each, Index)]
        out, *tensors, self.spare = rest[len(numbers) :]
        operands = [
            _Operand(pointer, moves, start, zero)
            if isinstance(start, Integers)
            else _Operand(pointer + start, moves, None, zero)
            for pointer, moves, start in zip(tensors, along, starts, strict=False)
        ]
        self.tensors = [out, *operands, *tensors[len(along) :]]
        length = 1 + len(self.tensors)
        self.loops = [numbers[at : at + length] for at in range(0, len(numbers), length)]

    def rows(self) -> Iterator[Sequence[Any]]:
        return rows_of(self.loops, self.tensors)

    def values(self, row: Sequence[Any]) -> Row:
        """A row formula makes its passes here, so call this once a row."""
        operands = iter(row[1:])

        def values_of(part: Term) -> Callable[[Lanes], Any]:
            if not isinstance(part, tuple):
                return next(operands) if part is None else lambda _: part
            formula, terms = part[0], [values_of(each) for each in part[1:]]
            if formula in ROW_FORMULAS:
                return formula(self.width, self.spare, *terms)
            return lambda at: formula(*[each(at) for each in terms])

        return values_of(self._term)


def rows_of(loops: Sequence[Sequence[Index]], tensors: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Loops that move every tensor to its next row."""
    if not loops:
        yield tensors
        return
    size, *steps = loops[-1]
    for index in size:
        moved = [each + index * step for each, step in zip(tensors, steps, strict=True)]
        yield from rows_of(loops[:-1], moved)
