"""Attention copies its factors and their gradients, some twice and some transposed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.elementwise import Elementwise, fuse_elementwise
from lpaa.engine.graphs import RESHAPES, sole_source, substitute
from lpaa.engine.jit import FLOATS, LANES
from lpaa.engine.products import row_strides
from lpaa.engine.trace import Value, value_of

aten = torch.ops.aten


def compile_copy(node: Node) -> bool:
    """A copy that keeps its rows whole joins the elementwise pass before it."""
    if node.target is not aten.clone.default or not _has_rows(value := value_of(node)):
        return False
    axis = len(value.shape) - (2 if _is_transposed_factor(node) else 1)
    is_whole = value_of(node.all_input_nodes[0]).strides[axis] == 1
    fills_vectors = value.shape[axis] % LANES == 0
    return is_whole and fills_vectors and fuse_elementwise(node, row_strides(value.shape, axis))


def _has_rows(value: Value) -> bool:
    """Whether it is floats in PyTorch's default layout, with something along its last axis."""
    if value.dtype not in FLOATS or not value.shape.numel() or value.shape[-1:] <= (1,):
        return False
    return torch.empty_strided(value.shape, value.strides, device="meta").is_contiguous()


def _is_transposed_factor(node: Node) -> bool:
    """Whether it transposes matrices for a product, which could take them as they are."""
    matrices = value_of(node).shape[-2:]
    return value_of(node.all_input_nodes[0]).strides[-2:-1] == (1,) and all(
        view.target in RESHAPES
        and value_of(view).shape[1:] == matrices
        and any(reader.target is aten.bmm.default for reader in view.users)
        for view in node.users
    )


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
    value, order = value_of(node), permuted.args[1]
    pieces: Any = stack.args[0]
    restored = torch.tensor(order).remainder(len(value.shape)).argsort().tolist()
    like = torch.empty_strided(value.shape, value.strides, device="meta").permute(restored)[0]
    dtypes = {value_of(each).dtype if isinstance(each, Node) else None for each in pieces}
    if dtypes != {value.dtype} or not _has_rows(value) or restored[0] == len(value.shape) - 1:
        return False
    copy = Elementwise(None, like.shape, value.dtype, strides=like.stride())

    def stacked(*tensors: Tensor) -> Tensor:
        result = tensors[0].new_empty_strided(value.shape, value.strides)
        for place, tensor in zip(result.permute(restored), tensors, strict=True):
            copy.into(place, tensor)
        return result

    substitute(node, stacked, *pieces)
    return True
