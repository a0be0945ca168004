"""Elementwise operations whose result leaves as bytes, ready for an integer convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lpaa.engine.elementwise import Elementwise, Term, evaluated, rows_of
from lpaa.engine.jit import Index, Total, Vector, kernel, row_length
from lpaa.engine.layers import Pair
from lpaa.engine.products import row_strides
from lpaa.engine.rounding import TINY


class ImageRounding(Elementwise):
    """Gives a term's images as padded bytes, each one's step, and the floats."""

    def __init__(self, source: Elementwise, padding: Pair, *, is_signed: bool) -> None:
        super().__init__(source.term, source.shape, source.dtype, source.spare)
        self._padding, self._is_signed = padding, is_signed
        images, channels, height, width = self.shape
        self.padded = torch.Size(
            (images, channels, height + 2 * padding[0], width + 2 * padding[1])
        )
        self.steps_shape = torch.Size((images, 1, 1, 1))
        # Each reach leaves room for the floats to be stored as a larger bfloat16.
        self.zero, self._reach = (128, 127) if is_signed else (0, 254)
        self._strides = row_strides(self.padded, 1)

    def of(self, source: Elementwise, *, keeps: bool) -> "ImageRounding":
        return ImageRounding(source, self._padding, is_signed=self._is_signed)

    def __call__(self, *operands: Tensor) -> Any:
        plan, fitted = self._fit(operands)
        levels = torch.empty_strided(self.padded, self._strides, dtype=torch.uint8, device="cpu")
        steps = torch.empty(self.steps_shape, dtype=torch.float32, device="cpu")
        out = self._out(plan, fitted)
        plan.run(out, *fitted, steps, levels)
        return levels, steps, out

    def _kernel(self, along: tuple[int, ...], width: int, *loops: int) -> Callable[..., None]:
        (images, channels, height, columns), (top, left) = self.shape, self._padding
        padded_line = self.padded[3] * channels
        placing = height, row_length(columns * channels), padded_line
        border = top * padded_line + left * channels
        image_loop = (1, *[0] * len(along)) if images == 1 else ()  # which a plan leaves out
        settings = self.zero, self._reach, *placing, border, along, width, *loops, *image_loop
        return _round.given(self.term, *settings)

    def _other_outputs(self) -> list[Tensor]:
        steps = torch.empty(self.steps_shape, device="meta")
        return [steps, torch.empty_strided(self.shape, self._strides, device="meta")]


@kernel
def _round(
    term: Term, zero_level: Index, reach: Index, height: Index, line: Index, padded_line: Index,
    border: Index, along: tuple[int, ...], width: Index, *rest: Any,
) -> None:  # fmt: skip
    """`border` bytes of padding come before an image's first line, and after its last."""
    loops, tensors, zero = rest[: -len(along)], rest[-len(along) :], zero_level.as_float()
    within, over_images = loops[: -len(along) - 1], loops[-len(along) - 1 :]
    for image in rows_of(over_images, tensors):
        floats, *_, steps, levels = image
        most = Total(width.code, Vector.by_bits_at_least)
        for out, *operands in rows_of(within, image):
            for at in width.lanes():
                out[at] = value = evaluated(term, operands[:-2], along[1:-2], at)
                most.take(abs(value), at)
        steps[0] = step = most.of_all_lanes().at_least(TINY) / reach.as_float()
        per_step = 1 / step
        for at in border.lanes():
            levels[at] = (levels + border + (height - 1) * padded_line + line)[at] = zero
        for row in height:
            source, target = floats + row * line, levels + border + row * padded_line
            for at in line.lanes():
                target[at] = source[at] * per_step + zero
        for row in height - 1:
            for at in (padded_line - line).lanes():
                (levels + border + row * padded_line + line)[at] = zero
