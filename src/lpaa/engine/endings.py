"""Move the sum and the ReLU after a layer into it, for kernels that do them on the way out."""

from dataclasses import replace

import torch
from torch.fx import Node

from lpaa.engine.graphs import sole_source, substitute
from lpaa.engine.layers import Layer
from lpaa.engine.trace import value_of

aten = torch.ops.aten


def fuse_residual(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    terms = [term for term in node.args if isinstance(term, Node)]
    if len({*terms}) != 2 or len({(value_of(t).shape, value_of(t).dtype) for t in terms}) != 1:
        return False
    # Where both are layers, a strided gradient is the one less able to take the sum in.
    for position in sorted((0, 1), key=lambda at: getattr(terms[at].target, "stride", (1, 1))):
        layer = sole_source(node, position)
        if layer is None or not isinstance(layer.target, Layer):
            continue
        if len(layer.args) == 1 and not layer.target.relu:
            substitute(node, layer.target, layer.args[0], terms[1 - position])
            return True
    return False


def fuse_relu(node: Node) -> bool:
    layer = sole_source(node) if node.target is aten.relu.default else None
    if layer is None or not isinstance(layer.target, Layer):
        return False
    substitute(node, replace(layer.target, relu=True), *layer.args)
    return True


def take_over_bias(node: Node) -> bool:
    """A projected shortcut's bias joins that of the layer that adds it, which saves a pass."""
    if (shortcut := sole_source(node, 1)) is None:
        return False
    layer, projection = node.target, shortcut.target
    if not (isinstance(layer, Layer) and isinstance(projection, Layer)):
        return False
    if projection.relu or projection.bias is None or layer.bias is None:
        return False
    node.target = replace(layer, bias=layer.bias.float() + projection.bias)
    shortcut.target = replace(projection, bias=None)
    return True
