"""Elementwise operations whose result leaves as bytes, ready for an integer convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lpaa.engine.elementwise import Elementwise, Strides
from lpaa.engine.jit import Index, Total, Vector, kernel, row_length
from lpaa.engine.layers import Pair
from lpaa.engine.products import row_strides
from lpaa.engine.rounding import TINY
from lpaa.engine.terms import Walk, rows_of


class ImageRounding(Elementwise):
    """Gives a term's images as padded bytes, each one's step, and the floats."""

    axis: int

    def __init__(self, source: Elementwise, padding: Pair, *, is_signed: bool) -> None:
        super().__init__(**source.settings(axis=1))
        self._padding, self._is_signed = padding, is_signed
        images, channels, height, width = self.shape
        self.padded = torch.Size(
            (images, channels, height + 2 * padding[0], width + 2 * padding[1])
        )
        self.steps_shape = torch.Size((images, 1, 1, 1))
        # Each reach leaves room for the floats to be stored as a larger bfloat16.
        self.zero, self._reach = (128, 127) if is_signed else (0, 254)
        self._strides = row_strides(self.padded, 1)

    @property
    def form(self) -> tuple[object, ...]:
        return self._padding, self._is_signed

    def of(self, source: Elementwise, *, keeps: bool) -> "ImageRounding":
        return ImageRounding(source, self._padding, is_signed=self._is_signed)

    def __call__(self, *operands: Tensor) -> Any:
        plan, fitted = self._fit(operands)
        levels = torch.empty_strided(self.padded, self._strides, dtype=torch.uint8, device="cpu")
        steps = torch.empty(self.steps_shape, dtype=torch.float32, device="cpu")
        out = self._out(plan, fitted)
        self._run(plan, out, *fitted, steps, levels)
        return levels, steps, out

    def _kernel(self, *walk: Any) -> Callable[..., None]:
        (images, channels, height, columns), (top, left) = self.shape, self._padding
        padded_line = self.padded[3] * channels
        placing = height, row_length(columns * channels), padded_line
        border = top * padded_line + left * channels
        return _round.given(images > 1, self.zero, self._reach, *placing, border, *walk)

    def _other_results(self) -> list[Strides]:
        return [(1, 0, 0, 0), self._strides]


@kernel
def _round(
    are_several: bool, zero_level: Index, reach: Index, height: Index, line: Index,
    padded_line: Index, border: Index, *arguments: Any,
) -> None:  # fmt: skip
    """`border` bytes of padding come before an image's first line, and after its last."""
    walk, zero = Walk(*arguments), zero_level.as_float()
    within = len(walk.loops) - are_several  # a single image has no loop
    for image in rows_of(walk.loops[within:], walk.tensors):
        floats, *_, steps, levels = image
        most = Total(zero.code, Vector.by_bits_at_least)
        for row in rows_of(walk.loops[:within], image):
            out, values = row[0], walk.values(row)
            for at in walk.width.lanes():
                out[at] = value = values(at)
                most.take(abs(value), at)
        steps[0] = step = most.of_all_lanes().at_least(TINY) / reach.as_float()
        per_step = 1 / step
        for at in border.lanes():
            levels[at] = (levels + border + (height - 1) * padded_line + line)[at] = zero
        for y in height:
            source, target = floats + y * line, levels + border + y * padded_line
            for at in line.lanes():
                target[at] = source[at] * per_step + zero
        for y in height - 1:
            for at in (padded_line - line).lanes():
                (levels + border + y * padded_line + line)[at] = zero
