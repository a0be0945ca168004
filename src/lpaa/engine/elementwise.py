"""Neighbouring elementwise operations as one compiled pass over memory."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.formulas import BFLOAT16_FORMULAS, FORMULAS
from lpaa.engine.graphs import is_spare, sole_source, substitute
from lpaa.engine.jit import FLOATS, LANES, Index, Pointer, Vector, kernel
from lpaa.engine.layers import Affine
from lpaa.engine.trace import value_of

Term = tuple[Any, ...] | float | None
"""A formula and its terms, or a constant, or None for the next operand."""


def fuse_elementwise(node: Node) -> bool:
    """Take in the elementwise operations that only this one reads. Offer nodes from the end."""
    if not _is_fusable(node):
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
        if not isinstance(affine := each.target, Affine):
            is_bfloat16 = value_of(each).dtype == torch.bfloat16
            return (BFLOAT16_FORMULAS if is_bfloat16 else FORMULAS)[each.target], *terms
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
    substitute(node, Elementwise(whole, value.shape, value.dtype, next(spare, None)), *operands)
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
    layout: tuple[Any, ...]
    in_place: bool


class Elementwise:
    """A term of operands that broadcast to one shape. It may write over the `spare` one."""

    def __init__(
        self, term: Term, shape: torch.Size, dtype: torch.dtype, spare: int | None = None
    ) -> None:
        self._term, self._shape, self._dtype, self._spare = term, shape, dtype, spare
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def __call__(self, *operands: Tensor) -> Tensor:
        # Other kernels choose their results' strides, which may not be those of the trace.
        key = tuple([each.stride() for each in operands])
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(operands))
        fitted = list(operands)
        for at in plan.misfits:
            fitted[at] = self._empty(plan.strides, fitted[at].dtype).copy_(fitted[at])
        out = fitted[self._spare or 0] if plan.in_place else self._empty(plan.strides, self._dtype)
        _elementwise(self._term, *plan.layout, out, *fitted)
        return out

    def _empty(self, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self._shape, strides, dtype=dtype, device="cpu")

    def _plan(self, operands: tuple[Tensor, ...]) -> _Plan:
        wide = [each.expand(self._shape) for each in operands]
        # The last of the largest, since a forward pass's layout is better than a gradient's.
        leader = max(reversed(wide), key=lambda each: sum(map(bool, each.stride())))
        strides = torch.empty_like(leader, device="meta").stride()
        axes = sorted(
            (a for a, size in enumerate(self._shape) if size > 1), key=strides.__getitem__
        )
        misfits = [at for at, each in enumerate(wide) if each.stride(axes[0]) > 1]
        walks = [strides, *(strides if at in misfits else w.stride() for at, w in enumerate(wide))]

        loops: list[list[int]] = []  # innermost first: a size, then each tensor's stride
        for axis in axes:
            steps = [walk[axis] for walk in walks]
            if loops and steps == [loops[-1][0] * step for step in loops[-1][1:]]:
                loops[-1][0] *= self._shape[axis]
            else:
                loops.append([self._shape[axis], *steps])
        (width, *along), *outer = loops
        in_place = self._spare is not None and all(
            walks[1 + self._spare][axis] == strides[axis] for axis in axes
        )
        numbers = [number for loop in outer for number in loop]
        return _Plan(strides, misfits, (tuple(along), width, *numbers), in_place)


@kernel
def _elementwise(term: Term, along: tuple[int, ...], width: Index, *rest: Any) -> None:
    def walk(loops: tuple[Index, ...], tensors: list[Pointer]) -> None:
        if loops:
            size, *steps = loops[-len(along) - 1 :]
            for index in size:
                moved = [each + index * step for each, step in zip(tensors, steps, strict=True)]
                walk(loops[: -len(along) - 1], moved)
            return
        for at in width.lanes():
            pairs = zip(tensors[1:], along[1:], strict=True)
            tensors[0][at] = _evaluated(term, (each[at if moves else 0] for each, moves in pairs))

    walk(rest[: -len(along)], list(rest[-len(along) :]))


def _evaluated(term: Term, operands: Iterator[Vector]) -> Any:
    if isinstance(term, tuple):
        return term[0](*[_evaluated(each, operands) for each in term[1:]])
    return next(operands) if term is None else term
