"""oneDNN's products of rows of bytes with rounded weights."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lpaa.engine.rounding import TINY, rotate_rows

onednn = torch.ops.onednn


def quantised(weight: Tensor, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Integer weights, the scale of each output's, and what an input of all ones gives."""
    # Taps come first, so that each step below runs over long rows.
    taps = weight.reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    sums = taps.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    scales = (torch.maximum(sums.amax((0, 2)), -sums.amin((0, 2))) / levels).clamp_(min=TINY)
    # Rounding a kernel's running sum makes its errors cancel on neighbouring, similar pixels.
    sums /= scales[:, None]
    for before, tap in pairwise(sums):
        tap += before
    response = sums.round_()[-1].sum(1) * scales
    for tap, before in pairwise(sums.unbind()[::-1]):
        tap -= before
    return sums.to(torch.int8).permute(1, 2, 0).reshape(weight.shape).contiguous(), scales, response


def rotated_weights(weight: Tensor) -> Tensor:
    """Along the last axis, as rounding rotates the rows that they multiply."""
    rotated = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    rotate_rows(rotated.shape[:-1].numel(), rotated.shape[-1], rotated)
    return rotated


def row_strides(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """Those of a dense tensor whose rows lie along this axis."""
    order = [*(other for other in range(len(shape)) if other != axis), axis]
    return torch.empty_permuted(shape, order, device="meta").stride()


class Product:
    """(rows, inputs) bytes times (outputs, inputs) weights, on a CPU with VNNI."""

    reach = 127
    """Levels to each side of a row's zero, which is level `reach` + 1."""

    def __init__(self, weight: Tensor, rows: int) -> None:
        integers = self._round(weight)
        self._weight = onednn.qlinear_prepack(integers, (rows, weight.shape[1]))

    @staticmethod
    def layout(rows: int, inputs: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides in which it takes its bytes."""
        return (rows, inputs), (inputs, 1)

    def _round(self, weight: Tensor) -> Tensor:
        integers, scales, response = quantised(weight, self.reach)
        zeros = torch.zeros(len(scales), dtype=torch.long, device="cpu")
        self._constants = scales, zeros, -(self.reach + 1) * response
        return integers

    def __call__(self, levels: Tensor, dtype: torch.dtype) -> Tensor:
        """The sums, a row after a row, in steps of their input's row."""
        return onednn.qlinear_pointwise.default._op(
            levels, 1.0, 0, self._weight, *self._constants, 1.0, 0, dtype, "none", [], ""
        )


class NarrowProduct(Product):
    """The same without VNNI, where a 1 × 1 convolution is a tenth quicker. It may have groups."""

    reach = 90  # pairs of products are added in 16 bits, and 2 × 181 × 90 fits

    def __init__(self, weight: Tensor, rows: int, groups: int = 1) -> None:
        integers, inputs = self._round(weight)[:, :, None, None], groups * weight.shape[1]
        self._geometry = (1, 1), (0, 0), (1, 1), groups
        packing = self._constants[0], 1.0, 0, *self._geometry, self.layout(rows, inputs)[0]
        self._weight = onednn.qconv_prepack(integers, *packing)

    @staticmethod
    def layout(rows: int, inputs: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (1, inputs, 1, rows), (rows * inputs, 1, rows * inputs, inputs)

    def __call__(self, levels: Tensor, dtype: torch.dtype) -> Tensor:
        return onednn.qconv_pointwise.default._op(
            levels, 1.0, 0, self._weight, *self._constants, *self._geometry,
            1.0, 0, dtype, "none", [], None,
        )  # fmt: skip
