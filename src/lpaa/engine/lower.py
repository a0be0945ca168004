"""Give each operation of a rewritten graph the fastest kernel that its device has."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.attention import FUSED_ON_CPU, with_dense_rows
from lpaa.engine.backward import by_phase, flipped
from lpaa.engine.batch_norm import guarded_backward
from lpaa.engine.endings import fuse_relu, fuse_residual, take_over_bias
from lpaa.engine.graphs import RESHAPES, apply_rules, is_movable, overwritable, substitute
from lpaa.engine.layers import Affine, Layer, finish
from lpaa.engine.trace import value_of
from lpaa.engine.workers import Workers

aten = torch.ops.aten

Kernel = Callable[..., Tensor]
"""Takes a layer's input and, if it has one, its residual."""


class Kernels:
    """Portable kernels. A device's own kernels override what they can do better."""

    takes_sums = True
    """Whether its layers may be given a residual."""

    def layer(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        """A kernel for inputs of this shape."""
        if parts := self.as_forward(layer):
            stacked, arrange, relu = self.forward(parts[0], shape, dtype), parts[1], layer.relu
            return lambda x, residual=None: finish(arrange(stacked(x)), residual, relu)
        return (self.transposed if layer.backward_to else self.forward)(layer, shape, dtype)

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        return layer.to(dtype)

    transposed = forward

    def mirrored(self, layer: Layer) -> Layer | None:
        """A gradient at stride 1 as a forward layer, if that is the best way to take it."""
        return flipped(layer)

    def as_forward(self, layer: Layer) -> tuple[Layer, Kernel] | None:
        """Any gradient as a forward layer and what puts its results in place, if quicker."""
        # Transposed kernels waste their vector width on an image's three channels.
        return by_phase(layer) if layer.weight.shape[1] <= 4 else None

    def prepare(self, node: Node) -> None:
        """Rewrite a node of this pass for its kernel, before the whole graph is improved."""

    def improve(self, graph: Graph) -> None:
        """Replace other operations, where there is a better way to do them."""


def mark_opening(graph: Graph, share: float) -> None:
    """Mark the forward nodes within this share of the multiplications from image to loss."""
    spent: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op == "call_function" and not node.meta.get("backward"):
            spent[node] = max((spent.get(each, 0) for each in node.all_input_nodes), default=0)
            if isinstance(node.target, Layer):
                spent[node] += node.target.weight[0].numel() * value_of(node).shape.numel()
    allowed = share * max(spent.values())
    for node, count in spent.items():
        node.meta["opening"] = count <= allowed


def lower(
    graph: Graph,
    forward: Kernels,
    backward: Kernels,
    workers: Workers | None = None,
    opening: Kernels | None = None,
) -> None:
    """On a CPU, give the workers that will run it: oneDNN packs weights for their thread count.

    `opening` is for the nodes that `mark_opening` marked.
    """

    def kernels_of(node: Node) -> Kernels:
        if node.meta.get("backward"):
            return backward
        return opening if opening and node.meta.get("opening") else forward

    def mirror(node: Node) -> None:
        if isinstance(node.target, Layer):
            node.target = kernels_of(node).mirrored(node.target) or node.target

    def build(node: Node) -> None:
        source = value_of(node.all_input_nodes[0])
        node.target = kernels_of(node).layer(cast(Layer, node.target), source.shape, source.dtype)

    apply_rules(graph.nodes, mirror)
    apply_rules((node for node in graph.nodes if kernels_of(node).takes_sums), fuse_residual)
    apply_rules(graph.nodes, fuse_relu)
    apply_rules(graph.nodes, take_over_bias)
    apply_rules(graph.nodes, lambda node: kernels_of(node).prepare(node))
    backward.improve(graph)
    layers = [node for node in graph.nodes if isinstance(node.target, Layer)]
    list((workers.map if workers else map)(build, layers))
    for node in graph.nodes:
        operation = node.target
        if isinstance(operation, Affine):
            node.target = operation.to(value_of(node).dtype)
        elif operation is aten.native_batch_norm_backward.default:
            node.target = guarded_backward
        elif operation in FUSED_ON_CPU:
            node.target = partial(with_dense_rows, operation)
        elif operation is aten.mkldnn_rnn_layer.default:
            node.target = _recurrent_layer
        elif node.op == "call_function" and is_movable(node):
            if operation in RESHAPES:
                # Our kernels give channels-last results, which the trace may not have had.
                node.target = torch.reshape
            elif operation in _IN_PLACE and not node.kwargs and overwritable(node):
                substitute(node, _IN_PLACE[operation], *node.args)


def _recurrent_layer(*args: Any) -> Any:
    with torch.enable_grad():  # or it would not keep what its backward pass reads
        return aten.mkldnn_rnn_layer.default(*args)


def _mask_in_place(gradient: Tensor, *rest: Any) -> Tensor:
    return aten.threshold_backward.grad_input(gradient, *rest, grad_input=gradient)


_IN_PLACE: dict[Any, Kernel] = {
    aten.relu.default: torch.relu_,
    aten.sigmoid.default: torch.sigmoid_,
    aten.add.Tensor: Tensor.add_,
    aten.mul.Tensor: Tensor.mul_,
    aten.threshold_backward.default: _mask_in_place,
}
