"""Gather neighbouring formulas, and the moves between them, into one pass over memory."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.elementwise import Elementwise
from lpaa.engine.formulas import FORMULAS, ROUGH_FORMULAS, formula_name
from lpaa.engine.graphs import is_movable, is_spare, sole_source, substitute
from lpaa.engine.jit import FLOATS, LANES
from lpaa.engine.layers import Affine
from lpaa.engine.routes import COPIES, Route
from lpaa.engine.rowwise import ROW_FORMULAS
from lpaa.engine.terms import Term
from lpaa.engine.trace import value_of


def fuse_elementwise(node: Node) -> bool:
    """Take in the formulas and moves that only this one reads. Offer nodes from the end."""
    if not _is_formula(node):
        return False
    last = len(value_of(node).shape) - 1
    fuse(node, last if node.target in ROW_FORMULAS else value_of(node).inner_axis)
    return True


def fuse(node: Node, axis: int) -> None:
    """Make a formula or a copy the end of a pass, whose vectors lie along this axis."""
    fusion, value = _Fusion(), value_of(node)
    term = fusion.term(node, Route(value.shape, axis), is_own=True)
    spare = (
        at
        for at, each in enumerate(fusion.operands)
        if isinstance(each, Node) and set(each.users) <= fusion.unmoved and is_spare(each, value)
    )
    routes = {at: route for at, route in enumerate(fusion.routes) if route.moves}
    fixed = axis if routes or fusion.has_row_formula else None
    fused = Elementwise(term, value.shape, value.dtype, next(spare, None), fixed, routes)
    substitute(node, fused, *fusion.operands)


class _Fusion:
    def __init__(self) -> None:
        self.operands: list[Node | Tensor] = []
        self.routes: list[Route] = []
        self.unmoved: set[Node] = set()
        """The formulas that read their operands at the place being written."""
        self.has_row_formula = False

    def term(self, argument: Any, route: Route, *, is_own: bool) -> Term:
        """`is_own` says that nothing else reads these values, so that no work is done twice."""
        if not isinstance(argument, Node | Tensor):
            return float(argument)
        if isinstance(argument, Node) and _is_open(argument, route):
            if is_own and _is_formula(argument) and self._has_room_for(argument, route):
                return self._formula(argument, route)
            if (is_own or argument.target not in COPIES) and (back := route.back_through(argument)):
                return self.term(*back, is_own=is_own and len(back[0].users) == 1)
        self.operands.append(argument)
        self.routes.append(route)
        return None

    def _has_room_for(self, node: Node, route: Route) -> bool:
        has_rows = route.has_whole_rows and route.axis == len(route.shape) - 1
        return node.target not in ROW_FORMULAS or (has_rows and not self.has_row_formula)

    def _formula(self, node: Node, route: Route) -> Term:
        if not route.moves:
            self.unmoved.add(node)
        self.has_row_formula |= node.target in ROW_FORMULAS
        terms = [
            self.term(argument, route, is_own=bool(sole_source(node, at)))
            for at, argument in enumerate(node.args)
        ]
        if node.target in ROW_FORMULAS:
            return node.target, *terms
        if not isinstance(affine := node.target, Affine):
            is_rough = node.meta.get("rough") or value_of(node).dtype == torch.bfloat16
            return (ROUGH_FORMULAS if is_rough else FORMULAS)[formula_name(node)], *terms

        def constant(values: Tensor) -> Term:
            if len(route.shape) == 4:
                # An image's few channels would leave a vector empty, so they repeat along a line.
                line = values.repeat(1, route.shape[-1] if len(values) < LANES else 1, 1)
                values = line.permute(2, 0, 1)
            return self.term(values, route, is_own=False)

        scaled = operator.mul, *terms, constant(affine.scale)
        return scaled if affine.shift is None else (operator.add, scaled, constant(affine.shift))


def _is_open(node: Node, route: Route) -> bool:
    """Whether a pass may read this node's sources in its place. One that broadcasts is read."""
    return node.op == "call_function" and is_movable(node) and value_of(node).shape == route.shape


def _is_formula(node: Node) -> bool:
    if not (isinstance(node.target, Affine) or formula_name(node) in (*FORMULAS, *ROW_FORMULAS)):
        return False
    tensors: list[Any] = [
        value_of(each) if isinstance(each, Node) else each for each in (node, *node.args)
    ]
    is_float = (isinstance(each, int | float) or each.dtype in FLOATS for each in tensors)
    return all(is_float) and tensors[0].shape.numel() > 1
