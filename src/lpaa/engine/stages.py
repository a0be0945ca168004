"""An integer product as three stages of the graph: rounding, multiplying and scaling.

The first and the last then share a pass over memory with the elementwise operations beside them.
"""

import operator
from dataclasses import replace

import torch
from torch.fx import Node

from lpaa.engine.elementwise import Elementwise
from lpaa.engine.formulas import FORMULAS
from lpaa.engine.graphs import RESHAPES, insert_before, is_movable, substitute
from lpaa.engine.layers import Layer
from lpaa.engine.products import Product
from lpaa.engine.row_rounding import RowRounding
from lpaa.engine.trace import value_of

aten = torch.ops.aten


def split_product(node: Node, product: type[Product]) -> None:
    layer, (source,), last = node.target, node.all_input_nodes, node
    assert isinstance(layer, Layer)
    rows = value_of(source)
    # A linear layer's rows are most often tokens, flattened just before and shaped again after.
    if not layer.is_convolution:
        while _keeps_rows(source):
            (source,) = source.all_input_nodes
        if len(node.users) == 1 and _keeps_rows(reader := next(iter(node.users))):
            last = reader
    x, shape = value_of(source), value_of(last).shape
    axis, steps_shape = len(x.shape) - 1, torch.Size((*shape[:-1], 1))
    if layer.is_convolution:
        axis, steps_shape = 1, torch.Size((shape[0], 1, *shape[2:]))

    rounding = RowRounding(Elementwise(None, x.shape, x.dtype), axis, product, steps_shape)
    both = insert_before(last, rounding, source)
    levels = insert_before(last, operator.getitem, both, 0, shape=rows.shape)
    steps = insert_before(last, operator.getitem, both, 1, shape=steps_shape, dtype=torch.float32)
    sums = insert_before(last, replace(layer, bias=None, relu=False, bare_shape=shape), levels)

    def scaled() -> Node:
        result = insert_before(last, aten.mul.Tensor, sums, steps)
        if layer.bias is not None:
            bias = layer.bias.contiguous().view(-1, *[1] * (layer.weight.ndim - 2))
            result = insert_before(last, aten.add.Tensor, result, bias)
        return insert_before(last, aten.relu.default, result) if layer.relu else result

    # An activation and its backward pass can each scale the sums in less time than a pass takes.
    if not layer.relu and all(each.target in FORMULAS and is_movable(each) for each in last.users):
        for reader in list(last.users)[1:]:
            reader.replace_input_with(last, scaled())
    result = scaled()
    substitute(last, result.target, *result.args)  # type: ignore[arg-type]
    node.graph.erase_node(result)


def _keeps_rows(node: Node) -> bool:
    """Whether this only copies or regroups the rows of the last axis."""
    if node.target not in (*RESHAPES, aten.clone.default) or not is_movable(node):
        return False
    return value_of(node).shape[-1:] == value_of(node.all_input_nodes[0]).shape[-1:]


def fuse_rounding(node: Node) -> bool:
    """Round in the elementwise pass that makes the rows."""
    rounding = node.target
    if not isinstance(rounding, RowRounding):
        return False
    source = node.all_input_nodes[0]
    if type(source.target) is not Elementwise or not is_movable(source):
        return False
    settings = rounding.axis, rounding.product, rounding.steps_shape
    fused = RowRounding(source.target, *settings, keeps=len(source.users) > 1)
    both = insert_before(source, fused, *source.args)
    substitute(source, operator.getitem, both, 2)
    node.replace_all_uses_with(both)
    node.graph.erase_node(node)
    if not source.users:
        node.graph.erase_node(source)
    return True
