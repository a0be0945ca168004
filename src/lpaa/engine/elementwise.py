"""Neighbouring elementwise operations as one compiled pass over memory."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.formulas import FORMULAS, ROUGH_FORMULAS
from lpaa.engine.graphs import is_spare, sole_source, substitute
from lpaa.engine.jit import FLOATS, LANES, Index, Lanes, Pointer, Vector, kernel, row_length
from lpaa.engine.layers import Affine
from lpaa.engine.trace import value_of

Term = tuple[Any, ...] | float | None
"""A formula and its terms, or a constant, or None for the next operand."""


def fuse_elementwise(node: Node, strides: tuple[int, ...] | None = None) -> bool:
    """Take in the elementwise operations that only this one reads. Offer nodes from the end.

    With `strides`, the node is a copy into them.
    """
    if not (strides or _is_fusable(node)):
        return False
    operands: list[Node | Tensor] = []
    merged: set[Node] = set()

    def operand(argument: Any) -> Term:
        if not isinstance(argument, Node | Tensor):
            return float(argument)
        operands.append(argument)
        return None

    def term(each: Node) -> Term:
        merged.add(each)
        terms = [
            term(source) if (source := _mergeable(each, at)) else operand(argument)
            for at, argument in enumerate(each.args)
        ]
        if each is node and strides:
            return terms[0]
        if not isinstance(affine := each.target, Affine):
            is_rough = each.meta.get("rough") or value_of(each).dtype == torch.bfloat16
            return (ROUGH_FORMULAS if is_rough else FORMULAS)[each.target], *terms
        width, shift = value_of(each).shape[-1], affine.shift
        scaled = operator.mul, *terms, operand(_by_channel(affine.scale, width))
        return (
            scaled if shift is None else (operator.add, scaled, operand(_by_channel(shift, width)))
        )

    whole, value = term(node), value_of(node)
    spare = (
        at
        for at, each in enumerate(operands)
        if isinstance(each, Node) and set(each.users) <= merged and is_spare(each, value)
    )
    fused = Elementwise(whole, value.shape, value.dtype, next(spare, None), strides)
    substitute(node, fused, *operands)
    return True


def _by_channel(values: Tensor, width: int) -> Tensor:
    """An image's few channels would leave a vector empty, so their values repeat along a line."""
    return values.repeat(1, width if len(values) < LANES else 1, 1).permute(2, 0, 1)


def _is_fusable(node: Node) -> bool:
    if node.kwargs or not (isinstance(node.target, Affine) or node.target in FORMULAS):
        return False
    tensors: list[Any] = [
        value_of(each) if isinstance(each, Node) else each for each in (node, *node.args)
    ]
    is_float = (isinstance(each, int | float) or each.dtype in FLOATS for each in tensors)
    return all(is_float) and tensors[0].shape.numel() > 1


def _mergeable(node: Node, position: int) -> Node | None:
    source = sole_source(node, position)
    if source and _is_fusable(source) and value_of(source).shape == value_of(node).shape:
        return source
    return None


@dataclass(frozen=True)
class _Plan:
    """How to walk operands of certain strides."""

    strides: tuple[int, ...]
    """The result's."""
    misfits: list[int]
    """Operands to copy into the result's layout first."""
    run: Callable[..., None]
    """Takes the result and the operands."""
    in_place: bool


class Elementwise:
    """A term of operands that broadcast to one shape. It may write over the `spare` one.

    The result is laid out like its operands, unless given `strides`.
    """

    def __init__(
        self,
        term: Term,
        shape: torch.Size,
        dtype: torch.dtype,
        spare: int | None = None,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.term, self.shape, self.dtype, self.spare = term, shape, dtype, spare
        self._result_strides = strides
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def __call__(self, *operands: Tensor) -> Tensor:
        plan, fitted = self._fit(operands)
        out = self._out(plan, fitted)
        plan.run(out, *fitted)
        return out

    def into(self, out: Tensor, *operands: Tensor) -> None:
        """`out` must have the `strides` that this was given."""
        plan, fitted = self._fit(operands)
        plan.run(out, *fitted)

    def _fit(self, operands: tuple[Tensor, ...]) -> tuple[_Plan, list[Tensor]]:
        # Other kernels choose their results' strides, which may not be those of the trace.
        key = tuple(map(Tensor.stride, operands))
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(operands))
        fitted = list(operands)
        for at in plan.misfits:
            fitted[at] = self._empty(plan.strides, fitted[at].dtype).copy_(fitted[at])
        return plan, fitted

    def _out(self, plan: _Plan, fitted: list[Tensor]) -> Tensor:
        return fitted[self.spare or 0] if plan.in_place else self._empty(plan.strides, self.dtype)

    def _kernel(self, *layout: Any) -> Callable[..., None]:
        return _elementwise.given(self.term, *layout)

    def _other_outputs(self) -> list[Tensor]:
        """Stand-ins for tensors that are walked after the operands. The last sets the layout."""
        return []

    def _empty(self, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.shape, strides, dtype=dtype, device="cpu")

    def _plan(self, operands: tuple[Tensor, ...]) -> _Plan:
        wide = [each.expand(self.shape) for each in (*operands, *self._other_outputs())]
        # The last of the largest, since a forward pass's layout is better than a gradient's.
        leader = max(reversed(wide), key=lambda each: sum(map(bool, each.stride())))
        strides = self._result_strides or torch.empty_like(leader, device="meta").stride()
        axes = sorted((a for a, size in enumerate(self.shape) if size > 1), key=strides.__getitem__)
        misfits = [at for at, each in enumerate(wide) if each.stride(axes[0]) > 1]
        walks = [strides, *(strides if at in misfits else w.stride() for at, w in enumerate(wide))]

        loops: list[list[int]] = []  # innermost first: a size, then each tensor's stride
        for axis in axes:
            steps = [walk[axis] for walk in walks]
            if loops and steps == [loops[-1][0] * step for step in loops[-1][1:]]:
                loops[-1][0] *= self.shape[axis]
            else:
                loops.append([self.shape[axis], *steps])
        (width, *along), *outer = loops
        in_place = self.spare is not None and all(
            walks[1 + self.spare][axis] == strides[axis] for axis in axes
        )
        numbers = [number for loop in outer for number in loop]
        run = self._kernel(tuple(along), row_length(width), *numbers)
        return _Plan(strides, misfits, run, in_place)


@kernel
def _elementwise(term: Term, along: tuple[int, ...], width: Index, *rest: Any) -> None:
    for out, *operands in rows_of(rest[: -len(along)], rest[-len(along) :]):
        for at in width.lanes():
            out[at] = evaluated(term, operands, along[1:], at)


def rows_of(loops: Sequence[Index], tensors: Sequence[Pointer]) -> Iterator[Sequence[Pointer]]:
    """A plan's outer loops, which move every tensor to its next row."""
    if not loops:
        yield tensors
        return
    size, *steps = loops[-len(tensors) - 1 :]
    for index in size:
        moved = [each + index * step for each, step in zip(tensors, steps, strict=True)]
        yield from rows_of(loops[: -len(tensors) - 1], moved)


def evaluated(term: Term, rows: Sequence[Pointer], along: Sequence[int], at: Lanes) -> Vector:
    """An operand that does not move `along` its row is one number."""
    operands = (row[at if moves else 0] for row, moves in zip(rows, along, strict=True))

    def value(part: Term) -> Any:
        if isinstance(part, tuple):
            return part[0](*map(value, part[1:]))
        return next(operands) if part is None else part

    return value(term)
