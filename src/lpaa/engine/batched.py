"""Attention's batched products, written where and how they are next read."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import RESHAPES, is_movable, is_read_once, sole_source, substitute
from lpaa.engine.jit import FLOATS, LANES
from lpaa.engine.layers import Layer
from lpaa.engine.trace import value_of

aten = torch.ops.aten


@dataclass(frozen=True)
class _Product:
    matrices: torch.Size
    scale: float = 1.0
    is_transposed: bool = False

    def into(self, out: Tensor, first: Tensor, second: Tensor) -> None:
        factors = (second.mT, first.mT) if self.is_transposed else (first, second)
        out.view(-1, *self.matrices).baddbmm_(*factors, beta=0, alpha=self.scale)


def place_products(node: Node) -> bool:
    """Products that are read transposed, or stacked, need no copy. Offer nodes from the end."""
    pieces: Any = [node]
    if node.target is aten.stack.default and node.args[1:] in ((), (0,)):
        pieces = node.args[0]
        if not all(isinstance(each, Node) and is_read_once(each, pieces) for each in pieces):
            return False
    elif node.target is not aten.transpose.int:
        return False
    found = [each for each in map(_product_behind, pieces) if each]
    if len(found) < len(pieces) or len({value_of(each).dtype for each in pieces}) > 1:
        return False
    products, nodes = zip(*found, strict=True)
    factors = [factor for each in nodes for factor in each.args]
    substitute(node, partial(_placed, value_of(node).shape, products), *factors)
    return True


def _product_behind(node: Node) -> tuple[_Product, Node] | None:
    """Through reshapes, scaling by a number, and transposing each matrix."""
    shape = value_of(node).shape
    if node.target is aten.bmm.default:
        is_suited = shape.numel() and value_of(node).dtype in FLOATS
        return (_Product(shape[-2:]), node) if is_suited else None
    if node.kwargs or node.target not in (*RESHAPES, aten.mul.Tensor, aten.transpose.int):
        return None
    source = sole_source(node)
    if not (source and (found := _product_behind(source))):
        return None
    product, settings = found[0], node.args[1:]
    if node.target is aten.mul.Tensor:
        if not isinstance(scale := settings[0], float):
            return None
        product = replace(product, scale=product.scale * scale)
    elif node.target is aten.transpose.int:
        axes = {range(len(shape))[axis] - len(shape) for axis in settings}  # type: ignore[index]
        if axes != {-2, -1} or value_of(source).shape[-2:] != product.matrices:
            return None
        product = replace(product, matrices=shape[-2:], is_transposed=not product.is_transposed)
    return product, found[1]


def mix_planes(node: Node) -> bool:
    """A thin layer across attention's heads, as in CaiT, needs no copy that puts them last."""
    product = sole_source(node) if node.target in RESHAPES else None
    if not (product and isinstance(layer := product.target, Layer)) or layer.is_convolution:
        return False
    is_thin = max(layer.weight.shape) < LANES and value_of(node).dtype == torch.float32
    if not is_thin or len(product.args) > 1 or layer.relu:
        return False
    (x,) = product.all_input_nodes
    while x.target in (*RESHAPES, aten.clone.default) and is_movable(x):
        (x,) = x.all_input_nodes
    shape, strides = value_of(x).shape, value_of(x).strides
    keeps_rows = shape == (*value_of(node).shape[:-1], layer.weight.shape[1])
    if len(shape) < 3 or not keeps_rows or strides[-2] != 1:
        return False

    def mixed(rows: Tensor) -> Tensor:
        planes = layer.weight.expand(len(rows), -1, -1).bmm(rows.flatten(1, -2).mT)
        out = planes.mT.unflatten(1, shape[1:-1])
        return out if layer.bias is None else out.add_(layer.bias)

    substitute(node, mixed, x)
    return True


def _placed(shape: torch.Size, products: tuple[_Product, ...], *factors: Tensor) -> Tensor:
    result = factors[0].new_empty(shape)
    for at, place in enumerate(result.view(len(products), -1)):
        products[at].into(place, *factors[2 * at : 2 * at + 2])
    return result
