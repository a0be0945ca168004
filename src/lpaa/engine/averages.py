"""A product that only an average over pixels reads can take that average first.

On the way back, every pixel then has the same gradient, and one product serves them all.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import (
    insert_before,
    is_movable,
    keeps_rows,
    share_memory,
    sole_source,
    substitute,
)
from lpaa.engine.layers import Affine, Layer
from lpaa.engine.products import row_strides
from lpaa.engine.trace import value_of

aten = torch.ops.aten


def average_first(node: Node) -> None:
    """Offer every node. It acts on a mean over pixels, and on that mean's gradient."""
    if node.target not in (aten.mean.dim, aten.expand.default):
        return
    source = value_of(node.all_input_nodes[0]).shape
    if node.target is aten.mean.dim:
        axes = cast(list[int], node.args[1] or ())
        is_pooling = len(source) == 4 and {axis % 4 for axis in axes} == {2, 3}
        pixels, products = source, _averaged(node)
    else:
        is_pooling = len(source) == len(value_of(node).shape) == 4 and source[2:] == (1, 1)
        pixels, products = value_of(node).shape, _fed_evenly(node)
    if is_pooling and pixels[2:].numel() > 1:
        for product in list(products):
            _take_once_per_image(product, pixels[0])


def _averaged(reader: Node) -> Iterator[Node]:
    """The products that reach it alone, by steps that treat every pixel alike."""
    shape = value_of(reader.all_input_nodes[0] if reader.target is aten.mean.dim else reader).shape
    for node in (sole_source(reader, position) for position in range(len(reader.args))):
        if node is None or value_of(node).shape != shape:
            continue
        if node.target is aten.add.Tensor or isinstance(node.target, Affine):
            yield from _averaged(node)
        elif _is_product(node, by_rows=False):
            yield node
        elif node.target is aten.permute.default and node.args[1] == [0, 3, 1, 2]:
            rows = sole_source(node)
            while rows and keeps_rows(rows):
                rows = sole_source(rows)
            if rows and _is_product(rows, by_rows=True):
                yield rows


def _fed_evenly(source: Node, *, by_rows: bool = False) -> Iterator[Node]:
    """The products that read it, by steps that treat every pixel alike."""
    for node in filter(is_movable, source.users):
        if _is_product(node, by_rows=by_rows):
            yield node
        elif keeps_rows(node) if by_rows else isinstance(node.target, Affine):
            yield from _fed_evenly(node, by_rows=by_rows)
        elif not by_rows and node.target is aten.permute.default and node.args[1] == [0, 2, 3, 1]:
            yield from _fed_evenly(node, by_rows=True)


def _is_product(node: Node, *, by_rows: bool) -> bool:
    if not isinstance(layer := node.target, Layer):
        return False
    return not layer.is_convolution if by_rows else layer.is_product and layer.stride == (1, 1)


def _take_once_per_image(node: Node, images: int) -> None:
    layer, (x,), whole = cast(Layer, node.target), node.all_input_nodes, value_of(node).shape
    inputs, outputs = value_of(x).shape[1], whole[1]

    def dense(shape: tuple[int, ...], operation: Callable[..., Tensor], *args: object) -> Node:
        strides = row_strides(shape, len(shape) - 1)
        return insert_before(node, operation, *args, shape=torch.Size(shape), strides=strides)

    if layer.is_convolution:
        layer = replace(layer, backward_to=layer.backward_to and (1, 1))
        means = dense((images, inputs, 1, 1), aten.mean.dim, x, [2, 3], True)
        substitute(node, _at_each_pixel, dense((images, outputs, 1, 1), layer, means), whole)
    else:
        shape = images, whole[0] // images, inputs
        share_memory(by_image := dense(shape, aten.view.default, x, shape), x)
        means = dense((images, inputs), aten.mean.dim, by_image, [1])
        once = dense((images, outputs), layer, means)
        substitute(node, torch.repeat_interleave, once, shape[1], 0)


def _at_each_pixel(x: Tensor, shape: torch.Size) -> Tensor:
    return x.expand(shape).clone(memory_format=torch.channels_last)
