"""What a graph proves about its values' signs. Bytes that need no sign have twice the levels."""

import operator

import torch
from torch.fx import Node

from lpaa.engine.graphs import is_movable
from lpaa.engine.layers import Layer

aten = torch.ops.aten

_POSITIVE = aten.relu.default, aten.sigmoid.default, aten.hardsigmoid.default
_KEEPING = (
    operator.getitem,
    aten.max_pool2d_with_indices.default,
    aten.avg_pool2d.default,
    aten.clone.default,
    aten.cat.default,
    aten.mul.Tensor,
)


def is_never_negative(node: object, proved: set[Node] | None = None) -> bool:
    if not isinstance(node, Node) or not is_movable(node):
        return False
    if isinstance(node.target, Layer):
        return node.target.relu
    if node.target is aten.hardtanh.default:
        return node.args[1:2] == (0,)
    if node.target is aten.avg_pool2d.default and len(node.args) > 6:  # a divisor of any sign
        return False
    if node.target not in _KEEPING:
        return node.target in _POSITIVE
    proved = set() if proved is None else proved
    sources = node.args if node.target is aten.mul.Tensor else node.args[0]
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if node not in proved and all(is_never_negative(each, proved) for each in sources):
        proved.add(node)
    return node in proved
