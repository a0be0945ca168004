"""One compiled pass over memory, planned for the strides that its operands come with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.engine.jit import LANES, kernel, row_length
from lpaa.engine.products import row_strides
from lpaa.engine.routes import Route, as_strides
from lpaa.engine.rowwise import ROW_FORMULAS
from lpaa.engine.scratch import scratch
from lpaa.engine.terms import AHEAD, Term, Walk, has_any
from lpaa.engine.trace import Value

Strides = tuple[int, ...]


class _Reading(NamedTuple):
    """How a pass reads one operand."""

    strides: Strides
    """Along the result's axes."""
    along: int
    start: int | Tensor = 0
    """Or a table of places, which the strides then walk."""
    refit: tuple[torch.Size, Strides] | None = None
    """The layout to copy it into first."""


@dataclass(frozen=True)
class _Plan:
    strides: Strides
    """The result's."""
    refits: list[tuple[int, torch.Size, Strides]]
    run: Callable[..., None]
    """Takes the result, the operands, any other results, and a spare row."""
    in_place: bool


@dataclass(eq=False)
class Elementwise:
    """A term of operands that broadcast to one shape. It may write over the `spare` one."""

    term: Term
    shape: torch.Size
    dtype: torch.dtype
    spare: int | None = None
    axis: int | None = None
    """That of the result's rows. Without it, the result is laid out like its operands."""
    routes: Mapping[int, Route] = field(default_factory=dict)
    """Of the operands that have other shapes, or other orders."""

    def __post_init__(self) -> None:
        self._plans: dict[tuple[Strides, ...], _Plan] = {}
        self._width = 0 if self.axis is None else self.shape[self.axis]
        self._has_row_formula = has_any(self.term, ROW_FORMULAS)

    @staticmethod
    def copying(value: Value) -> "Elementwise":
        """The pass that changes nothing, for a rounding or a sum to start from."""
        return Elementwise(None, value.shape, value.dtype)

    def settings(self, axis: int) -> dict[str, Any]:
        """For a pass that does more with the same term."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"axis": axis}

    def __call__(self, *operands: Tensor) -> Tensor:
        plan, fitted = self._fit(operands)
        out = self._out(plan, fitted)
        self._run(plan, out, *fitted)
        return out

    def _fit(self, operands: tuple[Tensor, ...]) -> tuple[_Plan, list[Tensor]]:
        # Other kernels choose their results' strides, which may not be those of the trace.
        key = tuple(map(Tensor.stride, operands))
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(operands))
        fitted = list(operands)
        for at, shape, strides in plan.refits:
            fitted[at] = fitted[at].new_empty_strided(shape, strides).copy_(fitted[at])
        return plan, fitted

    def _out(self, plan: _Plan, fitted: list[Tensor]) -> Tensor:
        if plan.in_place:
            return fitted[self.spare or 0]
        return torch.empty_strided(self.shape, plan.strides, dtype=self.dtype, device="cpu")

    def _run(self, plan: _Plan, *tensors: Tensor) -> None:
        plan.run(*tensors, scratch.floats(self._width + LANES))

    def _kernel(self, *walk: Any) -> Callable[..., None]:
        return _elementwise.given(*walk)

    def _other_results(self) -> list[Strides]:
        """The strides of tensors that are walked after the operands."""
        return []

    def _plan(self, operands: tuple[Tensor, ...]) -> _Plan:
        strides = self._result_strides(operands)
        axes = sorted((a for a, size in enumerate(self.shape) if size > 1), key=strides.__getitem__)
        unmoved = Route(self.shape, axes[0])
        readings = [
            self._reading(each, self.routes.get(at, unmoved), strides)
            for at, each in enumerate(operands)
        ]
        walks = [strides, *(each.strides for each in readings), *self._other_results()]

        loops: list[list[int]] = []  # innermost first: a size, then each tensor's stride
        for axis in axes:
            steps = [walk[axis] for walk in walks]
            may_join = len(loops) > self._has_row_formula
            if may_join and steps == [loops[-1][0] * step for step in loops[-1][1:]]:
                loops[-1][0] *= self.shape[axis]
            else:
                loops.append([self.shape[axis], *steps])
        (width, *_), *outer = loops
        spare = None if self.spare is None else readings[self.spare].strides
        in_place = spare is not None and all(spare[axis] == strides[axis] for axis in axes)
        run = self._kernel(
            self.term,
            tuple(each.along for each in readings),
            row_length(width),
            *(each.start for each in readings),
            *(number for loop in outer for number in loop),
        )
        refits = [(at, *each.refit) for at, each in enumerate(readings) if each.refit]
        return _Plan(strides, refits, run, in_place)

    def _result_strides(self, operands: tuple[Tensor, ...]) -> Strides:
        if self.axis is not None:
            return row_strides(self.shape, self.axis)
        # The last of the largest, since a forward pass's layout is better than a gradient's.
        wide = [each.expand(self.shape) for each in reversed(operands)]
        leader = max(wide, key=lambda each: sum(map(bool, each.stride())))
        return torch.empty_like(leader, device="meta").stride()

    def _reading(self, operand: Tensor, route: Route, result: Strides) -> _Reading:
        strides, refit = operand.expand(route.shape).stride(), None
        if strides[route.axis] > 1:
            strides = row_strides(route.shape, route.axis) if route.moves else result
            refit = route.shape, strides
        along = strides[route.axis]
        if self.axis is None or not route.moves:
            return _Reading(strides, along, 0, refit)
        places = route.places(strides)
        if walk := as_strides(places, self.axis, along):
            return _Reading(walk, along, int(places.flatten()[0]), refit)
        padded = [size * LANES if at == self.axis else size for at, size in enumerate(places.shape)]
        table = F.pad(places.movedim(self.axis, -1).flatten(), (0, AHEAD))
        return _Reading(row_strides(padded, self.axis), along, table, refit)


@kernel
def _elementwise(*arguments: Any) -> None:
    walk = Walk(*arguments)
    for row in walk.rows():
        out, values = row[0], walk.values(row)
        for at in walk.width.lanes():
            out[at] = values(at)
