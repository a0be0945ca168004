"""Softmax and layer norm, each row in one compiled loop. PyTorch's are slow on short rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.formulas import exp
from lpaa.engine.graphs import substitute
from lpaa.engine.jit import FLOATS, LANES, Index, Lanes, Pointer, Vector, row_kernel
from lpaa.engine.trace import value_of

aten = torch.ops.aten


def compile_rows(node: Node) -> bool:
    """Replace a softmax or a layer norm over the last axis, or its backward pass."""
    source = node.args[0] if node.target in _OPERATIONS else None
    if not isinstance(source, Node) or node.kwargs:
        return False
    first, (operation, position) = value_of(source), _OPERATIONS[node.target]
    # A softmax names its axis, and a layer norm the sizes of its axes.
    is_last = node.args[position] in (-1, len(first.shape) - 1, list(first.shape[-1:]))
    if not (is_last and first.dtype in FLOATS and first.shape.numel() > 1):
        return False
    # The loop gives no gradient for weights that vary.
    if operation is _layer_norm_backward and node.args[-1] != [True, False, False]:
        return False
    substitute(node, operation, *node.args)
    return True


def _by_rows(loop: Callable[..., None], first: Tensor, *others: Any) -> Tensor:
    first = first.contiguous()
    # Part of a vector is slow to store, so a softmax's rows run over, each into the next.
    out, width = first.new_empty(first.numel() + LANES)[:-LANES].view_as(first), first.shape[-1]
    dense = [each.contiguous() if isinstance(each, Tensor) else each for each in others]
    loop(first.numel() // width, width, out, first, *dense)
    return out


def _softmax(x: Tensor, *_: Any) -> Tensor:
    return _by_rows(_softmax_row, x)


@row_kernel
def _softmax_row(row: Index, width: Index, out: Pointer, x: Pointer) -> None:
    out, x = out + row * width, x + row * width
    top = width.fold(x.__getitem__, Vector.at_least, -torch.inf)

    def weight(at: Lanes) -> Vector:
        out[Lanes(at.start)] = value = exp(x[at] - top)
        return value

    share = 1 / width.fold(weight)
    for at in width.lanes():
        out[Lanes(at.start)] *= share


def _softmax_backward(gradient: Tensor, result: Tensor, *_: Any) -> Tensor:
    return _by_rows(_softmax_backward_row, gradient, result)


@row_kernel
def _softmax_backward_row(row: Index, width: Index, *tensors: Pointer) -> None:
    out, gradient, result = (each + row * width for each in tensors)
    overlap = width.fold(lambda at: gradient[at] * result[at])
    for at in width.lanes():
        out[Lanes(at.start)] = result[at] * (gradient[at] - overlap)


def _layer_norm(x: Tensor, _: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    means, scales = (x.new_empty(*x.shape[:-1], 1) for _ in range(2))
    return _by_rows(_layer_norm_row, x, means, scales, weight, bias, eps), means, scales


@row_kernel
def _layer_norm_row(
    row: Index, width: Index, out: Pointer, x: Pointer, means: Pointer, scales: Pointer,
    weight: Pointer | None, bias: Pointer | None, eps: float,
) -> None:  # fmt: skip
    out, x, share = out + row * width, x + row * width, 1 / width.as_float()
    means[row] = mean = width.fold(x.__getitem__) * share
    variance = width.fold(lambda at: (x[at] - mean) * (x[at] - mean)) * share
    scales[row] = scale = 1 / (variance + eps).sqrt()
    for at in width.lanes():
        scaled = (x[at] - mean) * (scale * weight[at] if weight else scale)
        out[at] = scaled + bias[at] if bias else scaled


def _layer_norm_backward(gradient: Tensor, x: Tensor, _: Any, *rest: Any) -> tuple[Tensor]:
    means, scales, weight, _, _ = rest
    return (_by_rows(_layer_norm_backward_row, gradient, x, means, scales, weight),)


@row_kernel
def _layer_norm_backward_row(
    row: Index, width: Index, out: Pointer, gradient: Pointer, x: Pointer, means: Pointer,
    scales: Pointer, weight: Pointer | None,
) -> None:  # fmt: skip
    out, gradient, x = (each + row * width for each in (out, gradient, x))
    mean, scale, share = means[row], scales[row], 1 / width.as_float()

    def weighted(at: Lanes) -> Vector:
        return gradient[at] * weight[at] if weight else gradient[at]

    level = width.fold(weighted) * share
    slope = width.fold(lambda at: weighted(at) * (x[at] - mean)) * scale * scale * share
    for at in width.lanes():
        out[at] = (weighted(at) - level - (x[at] - mean) * slope) * scale


_OPERATIONS: dict[Any, tuple[Callable[..., Any], int]] = {
    aten._softmax.default: (_softmax, 1),
    aten._softmax_backward_data.default: (_softmax_backward, 2),
    aten.native_layer_norm.default: (_layer_norm, 1),
    aten.native_layer_norm_backward.default: (_layer_norm_backward, 2),
}
"""Each one's replacement, and which of its arguments says what it runs over."""
