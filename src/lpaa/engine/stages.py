"""An integer layer as three stages of the graph: rounding, multiplying and scaling.

The first and the last then share a pass over memory with the elementwise operations beside them.
"""

import operator
from dataclasses import replace

import torch
from torch.fx import Node

from lpaa.engine.copies import has_vectors
from lpaa.engine.elementwise import Elementwise
from lpaa.engine.formulas import FORMULAS
from lpaa.engine.graphs import (
    become,
    insert_before,
    is_movable,
    keeps_rows,
    merge_into_first,
    share_memory,
    substitute,
)
from lpaa.engine.image_rounding import ImageRounding
from lpaa.engine.layers import Layer, by_channel
from lpaa.engine.products import Product, row_strides
from lpaa.engine.routes import MOVES
from lpaa.engine.row_rounding import RowRounding
from lpaa.engine.signs import is_never_negative
from lpaa.engine.taps import Deliver
from lpaa.engine.trace import value_of

aten = torch.ops.aten


def split_by_rows(node: Node, layer: Layer, deliver: Deliver | None, kind: type[Product]) -> None:
    """Each token or pixel has a step: their gradients differ by orders of magnitude."""
    source, last = _pixels_read(node, layer), node
    rows = value_of(source).shape
    if layer.is_convolution:
        shape = torch.Size((rows[0], len(layer.weight), *rows[2:]))
        axis, steps_shape = 1, torch.Size((rows[0], 1, *rows[2:]))
    else:
        # Its rows are most often tokens, flattened just before and shaped again after.
        while keeps_rows(source):
            (source,) = source.all_input_nodes
        if len(node.users) == 1 and keeps_rows(reader := next(iter(node.users))):
            last = reader
        shape = value_of(last).shape
        axis, steps_shape = len(value_of(source).shape) - 1, torch.Size((*shape[:-1], 1))

    rounding = RowRounding(Elementwise.copying(value_of(source)), axis, kind, steps_shape)
    levels, steps = _rounded(last, rounding, source, rows)
    bare = replace(layer, bias=None, relu=False, stride=(1, 1), bare_shape=shape)
    sums = insert_before(last, bare, levels, shape=shape)
    if deliver:
        substitute(node, deliver, sums, steps)
    else:
        _scale(last, layer, sums, steps)


def split_by_images(node: Node, layer: Layer) -> None:
    """Each image has a step, since a window's pixels must share one."""
    is_signed = not is_never_negative(node.all_input_nodes[0])
    source = _pixels_read(node, layer)
    rounding = ImageRounding(
        Elementwise.copying(value_of(source)), layer.padding, is_signed=is_signed
    )
    levels, steps = _rounded(node, rounding, source, rounding.padded)
    bare = replace(
        layer, bias=None, relu=False, stride=(1, 1) if layer.is_pointwise else layer.stride,
        padding=(0, 0), zero_level=rounding.zero,
    )  # fmt: skip
    # PyTorch packs weights for 32-bit sums. Where blocks of 48 outputs fit, oneDNN may want other
    # blocks for bfloat16, and then repacks at every call, which takes 30 times the layer's time.
    may_repack = not layer.is_pointwise and len(layer.weight) // layer.groups % 48 == 0
    dtype = value_of(levels).dtype = torch.float32 if may_repack else value_of(node).dtype
    _scale(node, layer, insert_before(node, bare, levels, dtype=dtype), steps)


def _pixels_read(node: Node, layer: Layer) -> Node:
    (source,), (down, across) = node.all_input_nodes, layer.stride
    if layer.stride == (1, 1) or not layer.is_pointwise:
        return source
    *others, height, width = value_of(source).shape
    shape = torch.Size((*others, -(-height // down), -(-width // across)))
    read = insert_before(node, lambda x: x[:, :, ::down, ::across], source, shape=shape)
    share_memory(read, source)
    return read


def _rounded(
    reader: Node, rounding: RowRounding | ImageRounding, source: Node, shape: torch.Size
) -> tuple[Node, Node]:
    value, axis = value_of(source), rounding.axis
    if source.target in MOVES and has_vectors(value, axis):
        # Fusion makes this copy a pass through the moves, and the rounding then joins that.
        like = {"shape": value.shape, "dtype": value.dtype}
        strides = row_strides(value.shape, axis)
        source = insert_before(reader, aten.clone.default, source, strides=strides, **like)
    both = insert_before(reader, rounding, source)
    levels = insert_before(reader, operator.getitem, both, 0, shape=shape)
    return levels, insert_before(
        reader, operator.getitem, both, 1, shape=rounding.steps_shape, dtype=torch.float32
    )


def _scale(last: Node, layer: Layer, sums: Node, steps: Node) -> None:
    def scaled() -> Node:
        result = insert_before(last, aten.mul.Tensor, sums, steps)
        if layer.bias is not None:
            bias = by_channel(layer.bias, layer.weight.ndim)
            result = insert_before(last, aten.add.Tensor, result, bias)
        return insert_before(last, aten.relu.default, result) if layer.relu else result

    # An activation and its backward pass can each scale the sums in less time than a pass takes.
    if not layer.relu and all(each.target in FORMULAS and is_movable(each) for each in last.users):
        for reader in list(last.users)[1:]:
            reader.replace_input_with(last, scaled())
    become(last, scaled())


def share_rounding(node: Node) -> bool:
    """Round a tensor once for all the layers that read it alike, as Inception's branches do."""
    if not isinstance(rounding := node.target, RowRounding | ImageRounding):
        return False
    alike = (
        user
        for user in node.all_input_nodes[0].users
        if isinstance(user.target, type(rounding)) and user.target.form == rounding.form
    )
    return merge_into_first(node, alike)


def fuse_rounding(node: Node) -> bool:
    """Round in the elementwise pass that makes the values."""
    rounding = node.target
    if not isinstance(rounding, RowRounding | ImageRounding):
        return False
    source = node.all_input_nodes[0]
    if type(source.target) is not Elementwise or not is_movable(source):
        return False
    if source.target.axis not in (None, rounding.axis):
        return False
    fused = rounding.of(source.target, keeps=len(source.users) > 1)
    both = insert_before(source, fused, *source.args)
    substitute(source, operator.getitem, both, 2)
    node.replace_all_uses_with(both)
    node.graph.erase_node(node)
    if not source.users:
        node.graph.erase_node(source)
    return True
