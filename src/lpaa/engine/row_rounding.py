"""Elementwise operations whose result leaves as bytes, ready for an integer product."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lpaa.engine.elementwise import Elementwise, Strides
from lpaa.engine.formulas import LONG_FORMULAS
from lpaa.engine.jit import Index, Lanes, Vector, kernel
from lpaa.engine.products import Product, row_strides
from lpaa.engine.rounding import rotated, round_row
from lpaa.engine.terms import Walk, has_any


class RowRounding(Elementwise):
    """Gives a term's rows along `axis` as bytes, their steps, and if it `keeps` them, as floats.

    The steps have `steps_shape`, in the order of the rows.
    """

    axis: int

    def __init__(
        self,
        source: Elementwise,
        axis: int,
        product: type[Product],
        steps_shape: torch.Size,
        *,
        keeps: bool = False,
    ) -> None:
        super().__init__(**source.settings(axis))
        self.product, self.steps_shape, self._keeps = product, steps_shape, keeps
        self._levels = product.layout(steps_shape.numel(), source.shape[axis])

    @property
    def form(self) -> tuple[object, ...]:
        return self.axis, self.product, self.steps_shape

    def of(self, source: Elementwise, *, keeps: bool) -> "RowRounding":
        return RowRounding(source, self.axis, self.product, self.steps_shape, keeps=keeps)

    def __call__(self, *operands: Tensor) -> Any:
        plan, fitted = self._fit(operands)
        levels = torch.empty_strided(*self._levels, dtype=torch.uint8, device="cpu")
        steps = torch.empty(self.steps_shape, dtype=torch.float32, device="cpu")
        out = self._out(plan, fitted) if self._keeps else levels
        self._run(plan, out, *fitted, steps, levels)
        return levels, steps, out

    def _kernel(self, *walk: Any) -> Callable[..., None]:
        is_long = has_any(self.term, LONG_FORMULAS)
        return _round.given(is_long, self._keeps, self.product.reach, *walk)

    def _other_results(self) -> list[Strides]:
        levels = row_strides(self.shape, self.axis)
        return [tuple(stride // self._width for stride in levels), levels]


@kernel
def _round(is_long: bool, keeps: bool, reach: Index, *arguments: Any) -> None:
    walk = Walk(*arguments)
    width, spare = walk.width, walk.spare

    def one_row(row: Sequence[Any]) -> None:
        (out, *_, steps, levels), values = row, walk.values(row)

        def value(at: Lanes) -> Vector:
            result = values(at)
            if keeps:
                out[at] = result
            return result

        source = value
        if is_long:  # a CPU looks too few steps ahead to overlap it with the rotation
            for at in width.lanes():
                spare[at] = value(at)
            source = spare.__getitem__
        steps[0] = round_row(width, lambda at: rotated(source(at), at), levels, spare, reach)

    for row in walk.rows():
        one_row(row)
