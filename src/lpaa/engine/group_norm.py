"""Group norm as means by channel and formulas, which share passes with their neighbours."""

import operator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import become, first_result, insert_before, is_movable
from lpaa.engine.jit import FLOATS, Index, Pointer, row_kernel
from lpaa.engine.layers import by_channel
from lpaa.engine.trace import value_of

aten = torch.ops.aten
_ADD, _SUB, _MUL = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor


def spell_out_group_norm(norm: Node) -> bool:
    """Both passes at once, since they share statistics."""
    if norm.target is not aten.native_group_norm.default:
        return False
    arguments: tuple[Any, ...] = norm.args
    x, weight, bias, *_, groups, eps = arguments
    items = {user.args[1]: user for user in norm.users}
    out = items.pop(0, None)
    backwards = {reader: first_result(reader) for item in items.values() for reader in item.users}
    if out is None or norm.all_input_nodes != [x] or not is_movable(out):
        return False
    if len(value_of(x).shape) != 4 or value_of(x).dtype not in FLOATS:
        return False
    for backward, result in backwards.items():
        if backward.target is not aten.native_group_norm_backward.default or result is None:
            return False

    at, by_group = _Place(out), partial(_by_group, groups)
    mean = at.statistic(by_group, at.mean(x))
    variance = at.mean(at.formula(_MUL, at.formula(_SUB, x, mean), at.formula(_SUB, x, mean)))
    scale = at.statistic(lambda each: by_group(each).add_(eps).rsqrt_(), variance)
    factor = scale if weight is None else at.statistic(_MUL, scale, by_channel(weight, 4))
    last = at.formula(_MUL, at.formula(_SUB, x, mean), factor)
    normed = last if bias is None else at.formula(_ADD, last, by_channel(bias, 4))

    for backward, result in backwards.items():
        assert result is not None
        at, gradient = _Place(result), backward.args[0]
        overlap = at.mean(at.formula(_MUL, gradient, at.formula(_SUB, x, mean)))
        slope = at.statistic(by_group, overlap, factor, scale, scale)
        level = at.statistic(by_group, at.mean(gradient), factor)
        trend = at.formula(_ADD, at.formula(_MUL, at.formula(_SUB, x, mean), slope), level)
        become(result, at.formula(_SUB, at.formula(_MUL, gradient, factor), trend))
    become(out, normed)
    return True


class _Place:
    """Inserts nodes before one that is an image."""

    def __init__(self, node: Node) -> None:
        images, channels, *_ = value_of(node).shape
        self.formula = partial(insert_before, node)
        self.statistic = partial(
            self.formula,
            shape=torch.Size((images, channels, 1, 1)),
            strides=(channels, 1, 1, 1),
            dtype=torch.float32,
        )

    def mean(self, x: Any) -> Node:
        return self.statistic(aten.mean.dim, x, (2, 3), True)


def _by_group(groups: int, *factors: Tensor) -> Tensor:
    """Each channel gets its group's mean of their product."""
    out = torch.empty(factors[0].shape, dtype=torch.float32, device="cpu")
    _share_mean(len(out) * groups, out.shape[1] // groups, out, *map(Tensor.contiguous, factors))
    return out


@row_kernel
def _share_mean(row: Index, width: Index, out: Pointer, *factors: Pointer) -> None:
    rows = [each + row * width for each in factors]
    total = width.fold(lambda at: reduce(operator.mul, [each[at] for each in rows]))
    for at in width.lanes():
        (out + row * width)[at] = total / width.as_float()
