"""Rewrite a traced graph into few, large operations. The rules know operations, never models."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.averages import average_first
from lpaa.engine.graphs import (
    RESHAPES,
    apply_rules,
    first_result,
    is_movable,
    merge_into_first,
    remove_dead_code,
    sole_source,
    substitute,
)
from lpaa.engine.layers import Affine, Layer, pairs
from lpaa.engine.spellings import as_view, constant_last, plain_product, stack_selections
from lpaa.engine.tokens import drop_unread_tokens
from lpaa.engine.trace import value_of

aten = torch.ops.aten
_BY_STRIDES = aten.as_strided.default, aten.as_strided_scatter.default


def rewrite(graph: Graph) -> None:
    remove_dead_code(graph)
    _pin_layouts(graph)
    apply_rules(graph.nodes, plain_product, stack_selections, as_view, constant_last)
    # From the end: batch norm's backward pass reads statistics that its forward pass returns.
    apply_rules(reversed(graph.nodes), _recognise)
    apply_rules(graph.nodes, _fold_affine)
    apply_rules(graph.nodes, _fold_factor, _merge_twin)
    apply_rules(graph.nodes, average_first)
    apply_rules(graph.nodes, _shorten_views)
    if not any(node.target in _BY_STRIDES for node in graph.nodes):
        drop_unread_tokens(graph)


def _pin_layouts(graph: Graph) -> None:
    """Kernels choose their results' strides. Where code relies on the traced ones, restore them."""
    valued = [node for node in graph.nodes if "value" in node.meta]
    readers = [node for node in valued if node.target in _BY_STRIDES]
    relied_on = {id(value_of(node.all_input_nodes[0]).memory) for node in readers}
    owners = {id(value_of(node).memory): node for node in reversed(valued)}
    for key, owner in owners.items():
        if owner.op == "call_function" and (key in relied_on or value_of(owner).memory.mutated):
            with graph.inserting_after(owner):
                pinned = graph.call_function(_with_strides)
            owner.replace_all_uses_with(pinned, propagate_meta=True)
            pinned.args = owner, value_of(owner).strides
            value_of(owner).memory.views += 1


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    if x.stride() == strides and not x.storage_offset():
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _recognise(node: Node) -> bool:
    """Name what has constant weights: a `Layer` or an `Affine`."""
    recogniser = _RECOGNISERS.get(node.target)
    found = recogniser(node, *node.args) if recogniser and not node.kwargs else None
    if found is None:
        return False
    operation, source = found
    result = node if "value" in node.meta else first_result(node)
    if not (isinstance(source, Node) and result):
        return False
    substitute(result, operation, source)
    return True


Found = tuple[Layer | Affine, Any] | None


def _constant(*arguments: Any) -> bool:
    return not any(isinstance(argument, Node) for argument in arguments)


def _convolution(node: Node, x: Any, weight: Any, bias: Any, *settings: Any) -> Found:
    *geometry, transposed, _, groups = settings
    if not _constant(weight, bias) or weight.ndim != 4 or transposed:
        return None
    stride, padding, dilation = pairs(*geometry)
    return Layer(weight, bias, stride, padding, dilation, groups), x


def _convolution_backward(node: Node, gradient: Any, x: Any, weight: Any, *settings: Any) -> Found:
    found = _convolution(node, gradient, weight, None, *settings[1:-1])
    if found is None or not isinstance(found[0], Layer) or not isinstance(x, Node):
        return None
    height, width = value_of(x).shape[2:]
    return replace(found[0], backward_to=(height, width)), gradient


def _addmm(node: Node, bias: Any, x: Any, weight: Any) -> Found:
    if not _constant(weight, bias) or bias.shape != weight.shape[1:]:
        return None
    return Layer(weight.t(), bias), x


def _mm(node: Node, x: Any, weight: Any) -> Found:
    return (Layer(weight.t()), x) if _constant(weight) else None


def _normalisation(x: Any, weight: Any, variance: Any, training: bool, eps: float) -> Tensor | None:
    if training or not isinstance(x, Node) or len(value_of(x).shape) not in (2, 4):
        return None
    if variance is None or not _constant(weight, variance):
        return None
    return (variance.float() + eps).rsqrt() * (1 if weight is None else weight.float())


def _batch_norm(node: Node, x: Any, weight: Any, bias: Any, mean: Any, *rest: Any) -> Found:
    variance, training, _, eps = rest
    scale = _normalisation(x, weight, variance, training, eps)
    if scale is None or not _constant(bias, mean):
        return None
    return Affine(scale, (0 if bias is None else bias.float()) - mean.float() * scale), x


def _batch_norm_backward(node: Node, gradient: Any, x: Any, weight: Any, *rest: Any) -> Found:
    _, variance, _, _, training, eps, _ = rest
    scale = _normalisation(x, weight, variance, training, eps)
    return None if scale is None else (Affine(scale), gradient)


def _by_channel(build: Callable[[Tensor], Affine]) -> Callable[..., Found]:
    def recognise(node: Node, x: Any, other: Any) -> Found:
        value = value_of(node)
        if not (isinstance(x, Node) and isinstance(other, Tensor) and len(value.shape) == 4):
            return None
        unchanged = (value_of(x).shape, value_of(x).dtype) == (value.shape, value.dtype)
        if not unchanged or other.shape not in ((1, value.shape[1], 1, 1), (value.shape[1], 1, 1)):
            return None
        return (build(other.float().flatten()), x) if value.dtype.is_floating_point else None

    return recognise


_RECOGNISERS: dict[Any, Callable[..., Found]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.addmm.default: _addmm,
    aten.mm.default: _mm,
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.mul.Tensor: _by_channel(Affine),
    aten.div.Tensor: _by_channel(lambda divisor: Affine(1 / divisor)),
    aten.add.Tensor: _by_channel(lambda shift: Affine(torch.ones_like(shift), shift)),
    aten.sub.Tensor: _by_channel(lambda shift: Affine(torch.ones_like(shift), -shift)),
}


def _fold_affine(node: Node) -> bool:
    """Merge an `Affine` into its neighbour."""
    operation, source = node.target, sole_source(node)
    if source is None:
        return False
    before = source.target
    if isinstance(operation, Affine):
        if isinstance(before, Affine | Layer):
            substitute(node, before.then(operation), *source.args)
            return True
        # Scaling commutes with ReLU's mask, so it can pass through to the layer before.
        is_mask = before is aten.threshold_backward.default and operation.shift is None
        if is_mask and (layer := sole_source(source)) and isinstance(layer.target, Layer):
            layer.target = layer.target.then(operation)
            substitute(node, aten.threshold_backward.default, *source.args)
            return True
    elif isinstance(operation, Layer) and isinstance(before, Affine) and before.shift is None:
        substitute(node, operation.with_input_scaled(before.scale), *source.args)
        return True
    return False


def _fold_factor(node: Node) -> bool:
    """Merge a plain number that multiplies a layer's input into its weights."""
    layer, product = node.target, sole_source(node)
    if not (isinstance(layer, Layer) and product and product.target is aten.mul.Tensor):
        return False
    x, factor = product.args
    if not (isinstance(x, Node) and isinstance(factor, float)):
        return False
    if value_of(x).dtype != value_of(product).dtype:
        return False
    substitute(node, replace(layer, weight=layer.weight * factor), x)
    return True


def _merge_twin(node: Node) -> bool:
    """Take a tensor's ReLU once, however many times the trace did."""
    if node.target is not aten.relu.default:
        return False
    users = node.all_input_nodes[0].users
    twins = (user for user in users if user.target is node.target and is_movable(user))
    return merge_into_first(node, twins)


def _shorten_views(node: Node) -> bool:
    """Views cost little, but a transformer has hundreds, and each takes Python's lock."""
    source = node.args[0] if node.args else None
    if not (isinstance(source, Node) and is_movable(source)):
        return False
    if node.target in RESHAPES and source.target in RESHAPES:
        substitute(node, node.target, source.args[0], node.args[1])
        return _shorten_views(node)
    widths: Any = node.args[1] if node.target is aten.constant_pad_nd.default else None
    pads_nothing = widths is not None and not any(widths)
    is_view = node.target in (*RESHAPES, aten.expand.default)
    if not (pads_nothing or (is_view and value_of(node).shape == value_of(source).shape)):
        return False
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)
    return True
