"""A head that reads one token needs no others from the layers that treat each token alone."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.formulas import FORMULAS
from lpaa.engine.graphs import RESHAPES, is_movable, substitute
from lpaa.engine.layers import Layer
from lpaa.engine.products import row_strides
from lpaa.engine.trace import Memory, Value, value_of

aten = torch.ops.aten

_NORMS = {aten.native_layer_norm.default: 1, aten.native_layer_norm_backward.default: 2}
"""Which argument has the sizes that each runs over."""
_COPIES = (*RESHAPES, aten.clone.default, operator.getitem)
_PROPORTIONAL = (
    *_COPIES,
    aten.mul.Tensor,
    aten.gelu_backward.default,
    aten.silu_backward.default,
    aten.threshold_backward.default,
    aten.native_layer_norm_backward.default,
)
"""To their first argument."""


@dataclass(frozen=True)
class _Token:
    """One of each image's `count` tokens, in tensors whose last axis has a token's channels."""

    images: int
    count: int
    index: int

    def shape_in(self, whole: torch.Size) -> torch.Size:
        return torch.Size((self.images, *[1] * (len(whole) - 2), whole[-1]))

    def picked(self, x: Tensor, shape: torch.Size) -> Tensor:
        return x.reshape(self.images, self.count, -1)[:, self.index].clone().view(shape)

    def among_zeros(self, x: Tensor, shape: torch.Size) -> Tensor:
        whole = x.new_zeros(shape)
        whole.view(self.images, self.count, -1)[:, self.index] = x.reshape(self.images, -1)
        return whole


def drop_unread_tokens(graph: Graph) -> None:
    """Narrow both passes, from a selection back to the last layer that mixes tokens."""
    selections: dict[_Token, set[Node]] = {}
    for node in graph.nodes:
        if token := _selected_by(node):
            selections.setdefault(token, set()).add(node)
    for token, nodes in selections.items():
        _narrow_to(graph, token, nodes)


def _selected_by(node: Node) -> _Token | None:
    if node.target not in (aten.select.int, aten.select_backward.default) or not is_movable(node):
        return None
    whole = value_of(node.all_input_nodes[0] if node.target is aten.select.int else node).shape
    axis, index = node.args[-2:]
    is_token = len(whole) == 3 and axis == 1
    return _Token(whole[0], whole[1], cast(int, index) % whole[1]) if is_token else None


def _narrow_to(graph: Graph, token: _Token, selections: set[Node]) -> None:
    reads = {node for node in selections if node.target is aten.select.int}
    gradients = selections - reads
    by_token = [n for n in graph.nodes if _treats_tokens_alone(n, token.images * token.count)]
    narrow = {*gradients}
    for node in by_token:
        if _keeps_zeros(node, narrow):
            narrow.add(node)
    for node in reversed(by_token):
        if all(user in narrow or user in reads for user in node.users):
            narrow.add(node)
    # A norm gives all its results for one token, or all of them whole.
    narrow -= {n for n in narrow if n.target is operator.getitem and n.args[0] not in narrow}
    reads = {node for node in reads if node.args[0] in narrow}

    for node in sorted(narrow):
        for source in () if node in gradients else sorted({*node.all_input_nodes} - narrow):
            _convert(node, source, token.picked, token.shape_in(value_of(source).shape))
        for reader in sorted(node.users.keys() - narrow - reads):
            _convert(reader, node, token.among_zeros, value_of(node).shape)
        if "value" in node.meta:
            node.meta["value"] = _dense(value_of(node), token.shape_in(value_of(node).shape))
    for node in narrow | reads:
        if node.target in RESHAPES or node in reads | gradients:
            operation = aten.view_copy.default if node in gradients else aten.view.default
            substitute(node, operation, node.args[0], value_of(node).shape)


def _dense(value: Value, shape: torch.Size) -> Value:
    return replace(value, shape=shape, strides=row_strides(shape, len(shape) - 1))


def _convert(reader: Node, source: Node, operation: Callable[..., Tensor], to: torch.Size) -> None:
    with reader.graph.inserting_before(reader):
        converted = reader.graph.call_function(operation, (source, to))
    converted.meta = source.meta | {"value": replace(_dense(value_of(source), to), memory=Memory())}
    reader.replace_input_with(source, converted)


def _treats_tokens_alone(node: Node, rows: int) -> bool:
    if node.op != "call_function" or not is_movable(node):
        return False
    if node.target is operator.getitem:
        (source,) = node.all_input_nodes
        return source.target in _NORMS and _treats_tokens_alone(source, rows)
    if not node.all_input_nodes or not all("value" in n.meta for n in node.all_input_nodes):
        return False
    first, *others = (value_of(each).shape for each in node.all_input_nodes)
    if len(first) < 2 or first[:-1].numel() != rows or any(s[:-1] != first[:-1] for s in others):
        return False
    if node.target in _NORMS:
        return bool(node.args[_NORMS[node.target]] == [first[-1]])
    if isinstance(node.target, Layer):
        return not node.target.is_convolution
    if node.target in RESHAPES:
        return value_of(node).shape[-1:] == first[-1:]
    constants = [each for each in node.args if isinstance(each, Tensor)]
    is_elementwise = node.target in FORMULAS or node.target in _COPIES
    return is_elementwise and all(each.ndim <= 1 for each in constants)


def _keeps_zeros(node: Node, zeros: set[Node]) -> bool:
    """Whether its other tokens are zero, as those of these gradients are."""
    first, *others = (isinstance(each, Node) and each in zeros for each in node.args)
    if isinstance(node.target, Layer):
        return first and node.target.bias is None
    if node.target is aten.add.Tensor:
        return first and others[0]
    return first and node.target in _PROPORTIONAL
