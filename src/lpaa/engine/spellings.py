"""PyTorch has several spellings of some operations. These rules leave the one that others know."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import insert_before, is_read_once, share_memory, substitute
from lpaa.engine.jit import FLOATS
from lpaa.engine.trace import value_of

aten = torch.ops.aten

_SQUEEZES = aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims


def plain_product(node: Node) -> bool:
    """With frozen weights, a linear layer on a transposed input is a batch of thin products."""
    if node.target is not aten.bmm.default:
        return False
    x, weights = node.args
    if not (isinstance(x, Node) and isinstance(weights, Tensor) and weights.numel()):
        return False
    if weights.dtype not in FLOATS or (len(weights) > 1 and weights.stride(0)):
        return False
    (inputs, outputs), count = weights.shape[1:], value_of(x).shape[:2].numel()

    def rows(width: int, operation: Any, *args: Any) -> Node:
        shape = torch.Size((count, width))
        return insert_before(node, operation, *args, shape=shape, strides=(width, 1))

    flat = rows(inputs, aten.view.default, x, (count, inputs))  # it will copy if it must
    product = rows(outputs, aten.mm.default, flat, weights[0])
    substitute(node, aten.view.default, product, value_of(node).shape)
    share_memory(flat, x)
    share_memory(product, node)
    return True


def stack_selections(node: Node) -> bool:
    """The gradient of `qkv[0], qkv[1], qkv[2]` is a sum of three tensors, each two thirds zeros."""
    if node.target is not aten.add.Tensor or not (terms := _selection_gradients(node)):
        return False
    shape = value_of(node).shape
    axis = terms[0][2] % len(shape)
    pieces = {
        index % shape[axis]: piece
        for piece, whole, along, index in terms
        if tuple(whole) == shape and along % len(shape) == axis
    }
    if not len(terms) == len(pieces) == shape[axis]:
        return False
    substitute(node, aten.stack.default, [pieces[at] for at in sorted(pieces)], axis)
    return True


def _selection_gradients(node: Node) -> list[tuple[Any, ...]]:
    """The arguments of each term, if this sums nothing else."""
    if node.target is aten.select_backward.default:
        return [node.args]
    if node.target is not aten.add.Tensor or node.kwargs:
        return []
    terms = [each for each in node.args if isinstance(each, Node) and is_read_once(each, node.args)]
    found = [*map(_selection_gradients, terms)]
    return found[0] + found[1] if len(found) == 2 and all(found) else []


def as_view(node: Node) -> bool:
    """Adding or dropping an axis of size 1 is a reshape."""
    if node.target not in _SQUEEZES:
        return False
    substitute(node, aten.view.default, node.args[0], value_of(node).shape)
    return True


def constant_last(node: Node) -> bool:
    """`scale * x` is `x * scale`."""
    if node.target is not aten.mul.Tensor or not isinstance(node.args[0], Tensor):
        return False
    node.args = node.args[::-1]
    return True
