"""Softmax and layer norm as formulas, which first make a few passes over their row."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from lpaa.engine.formulas import exp
from lpaa.engine.graphs import become, first_result, insert_before, substitute
from lpaa.engine.jit import FLOATS, Index, Lanes, Pointer, Vector
from lpaa.engine.trace import value_of

aten = torch.ops.aten

Row = Callable[[Lanes], Vector]


def _kept(values: Row, spare: Pointer) -> Row:
    def value(at: Lanes) -> Vector:
        spare[Lanes(at.start)] = result = values(at)
        return result

    return value


def _means(width: Index, terms: Callable[[Lanes], tuple[Vector, Vector]]) -> list[Vector]:
    return [total * (1 / width.as_float()) for total in width.folds(2, terms)]


def _softmax(width: Index, spare: Pointer, x: Row) -> Row:
    top = width.fold(_kept(x, spare), Vector.at_least, -torch.inf)
    share = 1 / width.fold(_kept(lambda at: exp(spare[Lanes(at.start)] - top), spare))
    return lambda at: spare[Lanes(at.start)] * share


def _softmax_backward(width: Index, spare: Pointer, gradient: Row, result: Row) -> Row:
    overlap = width.fold(lambda at: _kept(gradient, spare)(at) * result(at))
    return lambda at: result(at) * (spare[Lanes(at.start)] - overlap)


def _standardise(width: Index, spare: Pointer, x: Row, eps: Row) -> Row:
    share = 1 / width.as_float()
    mean = width.fold(_kept(x, spare)) * share

    def centred(at: Lanes) -> Vector:
        return spare[Lanes(at.start)] - mean

    variance = width.fold(lambda at: centred(at) * centred(at)) * share
    scale = 1 / (variance + eps(Lanes(width))).sqrt()
    return lambda at: centred(at) * scale


def _standardise_backward(width: Index, spare: Pointer, gradient: Row, x: Row, eps: Row) -> Row:
    """It takes the row's statistics again, in passes that it must make anyway."""
    level, mean = _means(width, lambda at: (_kept(gradient, spare)(at), x(at)))

    def moments(at: Lanes) -> tuple[Vector, Vector]:
        centred = x(at) - mean
        return centred * centred, centred * spare[Lanes(at.start)]

    variance, overlap = _means(width, moments)
    precision = 1 / (variance + eps(Lanes(width)))
    scale, slope = precision.sqrt(), overlap * precision
    return lambda at: (spare[Lanes(at.start)] - level - (x(at) - mean) * slope) * scale


ROW_FORMULAS = _softmax, _softmax_backward, _standardise, _standardise_backward
"""Each takes the row's width, a spare row, and its terms.

A result reads only its own vector of the spare row, so a rounding may then write there."""


def as_row_formula(node: Node) -> bool:
    """Name a softmax or a layer norm over the last axis, or its backward pass.

    Offer nodes from the end, and then fuse them: these formulas run only in a compiled pass.
    """
    arguments: tuple[Any, ...] = node.args
    if node.target is aten._softmax.default and _is_over_rows(node, arguments[1]):
        substitute(node, _softmax, arguments[0])
    elif node.target is aten._softmax_backward_data.default and _is_over_rows(node, arguments[2]):
        substitute(node, _softmax_backward, *arguments[:2])
    elif node.target is aten.native_layer_norm.default and (out := _result(node, arguments[1])):
        x, _, weight, bias, eps = arguments
        last = _weighted(out, insert_before(out, _standardise, x, eps), weight)
        become(out, last if bias is None else insert_before(out, aten.add.Tensor, last, bias))
    elif node.target is aten.native_layer_norm_backward.default and (
        out := _result(node, arguments[2])
    ):
        gradient, x, _, norm, _, weight, *_ = arguments
        while norm.target is not aten.native_layer_norm.default:  # from its means
            norm = norm.all_input_nodes[0]
        substitute(out, _standardise_backward, _weighted(out, gradient, weight), x, norm.args[-1])
    else:
        return False
    return True


def _is_over_rows(node: Node, over: int | list[int]) -> bool:
    """A softmax names its axis, and a layer norm the sizes of its axes."""
    if node.kwargs or not isinstance(source := node.args[0], Node):
        return False
    shape, dtype = value_of(source).shape, value_of(source).dtype
    is_last = over in (-1, len(shape) - 1, list(shape[-1:]))
    return is_last and dtype in FLOATS and shape[-1:] > (1,) and shape.numel() > 0


def _result(norm: Node, over: list[int]) -> Node | None:
    """Its first, if nothing reads its statistics or its weights' gradients."""
    return first_result(norm) if _is_over_rows(norm, over) else None


def _weighted(reader: Node, x: Node, weight: Any) -> Node:
    return x if weight is None else insert_before(reader, aten.mul.Tensor, x, weight)
