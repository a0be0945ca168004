"""Sums and means across rows, as over an image's pixels, in the pass that makes their terms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.elementwise import Elementwise, Strides
from lpaa.engine.graphs import sole_source, substitute
from lpaa.engine.jit import FLOATS, kernel
from lpaa.engine.products import row_strides
from lpaa.engine.terms import Walk
from lpaa.engine.trace import value_of

aten = torch.ops.aten
_SHORTEST_ROW = 8


def compile_sum(node: Node) -> bool:
    """Offer nodes once their formulas are fused."""
    if node.target not in (aten.sum.dim_IntList, aten.mean.dim) or node.kwargs:
        return False
    if not isinstance(source := node.args[0], Node):
        return False
    value, result, named = value_of(source), value_of(node), node.args[1]
    if not named or value.dtype not in FLOATS or value.shape.numel() < _SHORTEST_ROW:
        return False
    over = sorted(range(len(value.shape))[each] for each in named)  # type: ignore[index, union-attr]
    axis = value.inner_axis
    if axis in over or value.shape[axis] < _SHORTEST_ROW:
        return False
    terms, operands = Elementwise.copying(value), node.args[:1]
    fused = source.target
    if type(fused) is Elementwise and fused.axis in (None, axis) and sole_source(node):
        terms, operands = fused, source.args
    is_mean = node.target is aten.mean.dim
    summing = Summing(replace(terms, dtype=result.dtype), axis, over, result.shape, is_mean=is_mean)
    substitute(node, summing, *operands)
    return True


class Summing(Elementwise):
    """Adds up a term's rows, which lie along `axis`, in float32. The result has `result_shape`."""

    def __init__(
        self,
        source: Elementwise,
        axis: int,
        over: Sequence[int],
        result_shape: torch.Size,
        *,
        is_mean: bool,
    ) -> None:
        super().__init__(**source.settings(axis))
        # Along one axis here, and the others after: one long sum of like terms would drift.
        *self._others, last = over
        kept = [1 if at == last else size for at, size in enumerate(self.shape)]
        self._sums = torch.empty_strided(kept, row_strides(kept, axis), device="meta")
        self._result_shape = result_shape
        self._count = self.shape.numel() // result_shape.numel() if is_mean else 1

    def __call__(self, *operands: Tensor) -> Tensor:
        plan, fitted = self._fit(operands)
        sums = torch.zeros_like(self._sums, dtype=torch.float32, device="cpu")
        self._run(plan, sums, *fitted, sums)
        sums = (sums.sum(self._others) if self._others else sums).view(self._result_shape)
        return (sums.div_(self._count) if self._count > 1 else sums).to(self.dtype)

    def _kernel(self, *walk: Any) -> Callable[..., None]:
        return _add_rows.given(*walk)

    def _other_results(self) -> list[Strides]:
        return [self._sums.expand(self.shape).stride()]


@kernel
def _add_rows(*arguments: Any) -> None:
    walk = Walk(*arguments)
    for row in walk.rows():
        sums, values = row[-1], walk.values(row)
        for at in walk.width.lanes():
            sums[at] += values(at)
