"""Small edits to traced graphs, and the conditions that make them safe."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from lpaa.engine.trace import Memory, Value, value_of

RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


@contextmanager
def discarding(graph: Graph) -> Iterator[Graph]:
    """Empty it afterwards. Its cycles would hold copies of the weights until a rare collection."""
    try:
        yield graph
    finally:
        for node in graph.nodes:
            node.target, node.args, node.kwargs = "", (), {}
        vars(graph).clear()  # its tables know the erased nodes too


def is_movable(node: Node) -> bool:
    """Whether nothing writes, through a view, to what this node reads or makes."""
    touched = (node, *node.all_input_nodes)
    return not any(value_of(each).memory.mutated for each in touched if "value" in each.meta)


def keeps_rows(node: Node) -> bool:
    """Whether this only copies or regroups the rows of the last axis."""
    if node.target not in (*RESHAPES, torch.ops.aten.clone.default) or not is_movable(node):
        return False
    return value_of(node).shape[-1:] == value_of(node.all_input_nodes[0]).shape[-1:]


def apply_rules(nodes: Iterable[Node], *rules: Callable[[Node], object]) -> None:
    """Offer each movable node to the rules, until one returns true."""
    for node in list(nodes):
        if node.op == "call_function" and not node._erased and is_movable(node):
            any(rule(node) for rule in rules)


def sole_source(node: Node, position: int = 0) -> Node | None:
    """The node's argument, if nothing else reads it and it may be merged into this one."""
    source = node.args[position] if position < len(node.args) else None
    return source if isinstance(source, Node) and is_read_once(source, node.args) else None


def is_read_once(source: Node, arguments: Iterable[Any]) -> bool:
    """Whether it is movable, has one reader, and stands once among these arguments of that."""
    is_once = sum(each is source for each in arguments) == 1
    return is_once and len(source.users) == 1 and is_movable(source)


def first_result(node: Node) -> Node | None:
    """Of an operation that gives a tuple, if nothing reads the rest and this is movable."""
    uses = [(user.target, *user.args[1:]) for user in node.users]
    result = next(iter(node.users)) if uses == [(operator.getitem, 0)] else None
    return result if result and is_movable(result) else None


def substitute(node: Node, operation: Callable[..., Any], *args: Any) -> None:
    """Compute the node's value another way, and drop the inputs that this leaves unread."""
    unread = node.all_input_nodes
    node.target, node.args, node.kwargs = operation, args, {}
    while unread:
        source = unread.pop()
        if _is_dead(source) and not source._erased:
            unread += source.all_input_nodes
            node.graph.erase_node(source)


def insert_before(node: Node, operation: Callable[..., Any], *args: Any, **unlike: Any) -> Node:
    """A new node. Its value has its own memory, and is like this one's in all else but `unlike`."""
    with node.graph.inserting_before(node):
        new = node.graph.create_node("call_function", operation, args, name="inserted")
    new.meta = node.meta | {"value": replace(value_of(node), memory=Memory(), **unlike)}
    return new


def share_memory(new: Node, other: Node) -> None:
    """One is a view of the other, so no pass may write over either."""
    value_of(new).memory = value_of(other).memory
    value_of(new).memory.views += 1


def become(node: Node, other: Node) -> None:
    """Take the place of a node that was just inserted, and that nothing reads."""
    substitute(node, other.target, *other.args)  # type: ignore[arg-type]
    node.graph.erase_node(other)


def merge_into_first(node: Node, twins: Iterable[Node]) -> bool:
    """Give its readers the earliest of these nodes, which have its value and include it."""
    if (first := min(twins)) is not node:
        node.replace_all_uses_with(first)
        node.graph.erase_node(node)
    return first is not node


def remove_dead_code(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if _is_dead(node):
            graph.erase_node(node)


def _is_dead(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op == "call_function" and not node.users and not (schema and schema.is_mutable)


def overwritable(node: Node) -> bool:
    """Whether an elementwise node may write its result over its first argument."""
    source = sole_source(node)
    return bool(
        source
        and is_spare(source, value_of(node))
        and value_of(source).strides == value_of(node).strides
    )


def is_spare(source: Node, result: Value) -> bool:
    """Whether a node's memory is its own, and could hold this result once it has been read."""
    old = value_of(source)
    fits = (old.shape, old.dtype) == (result.shape, result.dtype)
    return fits and source.op == "call_function" and old.memory.views == 0
