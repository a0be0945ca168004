"""Copies that keep their vectors whole, as attention's do, join the pass before them."""

import torch
from torch.fx import Node

from lpaa.engine.fusion import fuse
from lpaa.engine.graphs import RESHAPES
from lpaa.engine.jit import FLOATS, LANES
from lpaa.engine.routes import COPIES, Route
from lpaa.engine.trace import Value, value_of

aten = torch.ops.aten


def compile_copy(node: Node) -> bool:
    if node.target not in COPIES or (value := value_of(node)).shape.numel() < LANES:
        return False
    axis = len(value.shape) - 2 if _is_transposed_factor(node) else value.inner_axis
    if not has_vectors(value_of(node.all_input_nodes[0]), axis):
        return False
    if not Route(value.shape, axis).back_through(node):
        return False
    fuse(node, axis)
    return True


def has_vectors(value: Value, axis: int) -> bool:
    """Whether its rows along this axis are whole vectors of floats, side by side."""
    return value.dtype in FLOATS and value.strides[axis] == 1 and value.shape[axis] % LANES == 0


def _is_transposed_factor(node: Node) -> bool:
    """Whether it transposes matrices for a product, which could take them as they are."""
    matrices = value_of(node).shape[-2:]
    return value_of(node.all_input_nodes[0]).strides[-2:-1] == (1,) and all(
        view.target in RESHAPES
        and value_of(view).shape[1:] == matrices
        and any(reader.target is aten.bmm.default for reader in view.users)
        for view in node.users
    )
