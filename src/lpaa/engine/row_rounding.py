"""Elementwise operations whose result leaves as bytes, ready for an integer product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lpaa.engine.elementwise import Elementwise, Term, evaluated, rows_of
from lpaa.engine.formulas import LONG_FORMULAS
from lpaa.engine.jit import Index, Lanes, Pointer, Vector, kernel
from lpaa.engine.products import Product, row_strides
from lpaa.engine.rounding import rotated, round_row
from lpaa.engine.scratch import scratch


class RowRounding(Elementwise):
    """Gives a term's rows along `axis` as bytes, their steps, and if it `keeps` them, as floats.

    The steps have `steps_shape`, in the order of the rows.
    """

    def __init__(
        self,
        source: Elementwise,
        axis: int,
        product: type[Product],
        steps_shape: torch.Size,
        *,
        keeps: bool = False,
    ) -> None:
        super().__init__(source.term, source.shape, source.dtype, source.spare)
        self.axis, self.product, self.steps_shape, self._keeps = axis, product, steps_shape, keeps
        self._levels = product.layout(steps_shape.numel(), source.shape[axis])

    def of(self, source: Elementwise, *, keeps: bool) -> "RowRounding":
        return RowRounding(source, self.axis, self.product, self.steps_shape, keeps=keeps)

    def __call__(self, *operands: Tensor) -> Any:
        plan, fitted = self._fit(operands)
        levels = torch.empty_strided(*self._levels, dtype=torch.uint8, device="cpu")
        steps = torch.empty(self.steps_shape, dtype=torch.float32, device="cpu")
        out = self._out(plan, fitted) if self._keeps else levels
        plan.run(out, *fitted, steps, levels, scratch.floats(self.shape[self.axis]))
        return levels, steps, out

    def _kernel(self, *layout: Any) -> Callable[..., None]:
        return _round.given(self.term, self._keeps, self.product.reach, *layout)

    def _other_outputs(self) -> list[Tensor]:
        one_per_row = [1 if axis == self.axis else size for axis, size in enumerate(self.shape)]
        return [
            torch.empty_strided(shape, row_strides(shape, self.axis), device="meta")
            for shape in (one_per_row, self.shape)
        ]


def _is_long(term: Term) -> bool:
    return isinstance(term, tuple) and (term[0] in LONG_FORMULAS or any(map(_is_long, term[1:])))


@kernel
def _round(
    term: Term, keeps: bool, reach: Index, along: tuple[int, ...], width: Index, *others: Any
) -> None:
    *rest, spare = others

    def one_row(out: Pointer, *tensors: Pointer) -> None:
        *operands, steps, levels = tensors

        def value(at: Lanes) -> Vector:
            result = evaluated(term, operands, along[1:-2], at)
            if keeps:
                out[at] = result
            return result

        source = value
        if _is_long(term):  # a CPU looks too few steps ahead to overlap it with the rotation
            for at in width.lanes():
                spare[at] = value(at)
            source = spare.__getitem__
        steps[0] = round_row(width, lambda at: rotated(source(at), at), levels, spare, reach)

    for row in rows_of(rest[: -len(along)], rest[-len(along) :]):
        one_row(*row)
