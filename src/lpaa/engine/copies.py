"""Attention's backward pass copies its three gradients twice, one of them transposed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import RESHAPES, sole_source, substitute
from lpaa.engine.trace import value_of

aten = torch.ops.aten


def transpose_product(node: Node) -> bool:
    """Where a product is read transposed, swap its factors, so that its rows come out whole."""
    if node.target is not aten.transpose.int or not (view := sole_source(node)):
        return False
    shape, product = value_of(view).shape, sole_source(view) if view.target in RESHAPES else None
    if product is None or product.target is not aten.bmm.default:
        return False
    axes: Any = node.args[1:]
    is_last_two = {axis % len(shape) for axis in axes} == {len(shape) - 2, len(shape) - 1}
    if not is_last_two or shape[-2:] != value_of(product).shape[-2:]:
        return False
    substitute(node, partial(_transposed_product, value_of(node).shape), *product.args)
    return True


def _transposed_product(shape: torch.Size, first: Tensor, second: Tensor) -> Tensor:
    return torch.bmm(second.mT, first.mT).view(shape)


def stack_in_place(node: Node) -> bool:
    """Where a stack is only permuted and copied, put each piece where the copy would."""
    permuted = sole_source(node) if node.target is aten.clone.default else None
    stack = sole_source(permuted) if permuted and permuted.target is aten.permute.default else None
    if not (permuted and stack and stack.target is aten.stack.default and len(stack.args) == 1):
        return False
    value, (pieces,), order = value_of(node), stack.args, permuted.args[1]
    restored = torch.tensor(order).remainder(len(value.shape)).argsort().tolist()

    def stacked(*tensors: Tensor) -> Tensor:
        result = tensors[0].new_empty_strided(value.shape, value.strides, dtype=value.dtype)
        for place, tensor in zip(result.permute(restored), tensors, strict=True):
            place.copy_(tensor)
        return result

    substitute(node, stacked, *pieces)  # type: ignore[misc]
    return True
