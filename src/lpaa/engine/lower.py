"""Give each operation of a rewritten graph the fastest kernel that its device has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lpaa.engine.backward import by_phase, flipped
from lpaa.engine.graphs import apply_rules, is_movable, overwritable, substitute
from lpaa.engine.layers import Affine, Layer, finish
from lpaa.engine.trace import value_of

aten = torch.ops.aten

Kernel = Callable[..., Tensor]
"""Takes a layer's input and, if it has one, its residual."""


class Kernels:
    """Portable kernels. A device's own kernels override what they can do better."""

    def layer(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        """A kernel for inputs of this shape."""
        if forward := flipped(layer):
            return self.forward(forward, shape, dtype)
        if self.prefers_phases(layer) and (phases := by_phase(layer)):
            stacked, interleave, relu = self.forward(phases[0], shape, dtype), phases[1], layer.relu
            return lambda x, residual=None: finish(interleave(stacked(x)), residual, relu)
        return layer.to(dtype) if layer.backward_to else self.forward(layer, shape, dtype)

    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        return layer.to(dtype)

    def prefers_phases(self, layer: Layer) -> bool:
        # Transposed kernels waste their vector width on an image's three channels.
        return layer.groups == 1 and layer.weight.shape[1] <= 4

    def improve(self, node: Node) -> None:
        """Replace any other operation, if there is a better way to do it."""


def lower(graph: Graph, forward: Kernels, backward: Kernels) -> None:
    apply_rules(graph.nodes, backward.improve)
    for node in graph.nodes:
        operation, kernels = node.target, backward if node.meta.get("backward") else forward
        if isinstance(operation, Layer):
            source = value_of(node.all_input_nodes[0])
            node.target = kernels.layer(operation, source.shape, source.dtype)
        elif isinstance(operation, Affine):
            node.target = operation.to(value_of(node).dtype)
        elif node.op == "call_function" and is_movable(node):
            if operation in (aten.view.default, aten._unsafe_view.default):
                # Our kernels give channels-last results, which the trace may not have had.
                node.target = torch.reshape
            elif operation in _IN_PLACE and not node.kwargs and overwritable(node):
                substitute(node, _IN_PLACE[operation], *node.args)


def _mask_in_place(gradient: Tensor, *rest: Any) -> Tensor:
    return aten.threshold_backward.grad_input(gradient, *rest, grad_input=gradient)


_IN_PLACE: dict[Any, Kernel] = {
    aten.relu.default: torch.relu_,
    aten.sigmoid.default: torch.sigmoid_,
    aten.add.Tensor: Tensor.add_,
    aten.mul.Tensor: Tensor.mul_,
    aten.threshold_backward.default: _mask_in_place,
}
