"""Run a graph, freeing each tensor after its last use."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg


class Program:
    """Holds no state between calls, so threads may share one."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.nodes)
        slots = {node: slot for slot, node in enumerate(nodes)}
        last_readers = {source: node for node in nodes for source in node.all_input_nodes}
        self._size = len(nodes)
        self._outputs = _fetcher(nodes[-1].args[0], slots)
        self._instructions = [
            (
                slots[node],
                # `OpOverload.__call__` only forwards to `_op`, at the price of a Python frame.
                getattr(node.target, "_op", node.target),
                _fetcher(node.args, slots),
                _fetcher(node.kwargs, slots),
                [slots[source] for source in node.all_input_nodes if last_readers[source] is node],
            )
            for node in nodes
            if node.op == "call_function"
        ]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values: list[Any] = [*inputs, *[None] * (self._size - len(inputs))]
        for slot, operation, args, kwargs, finished in self._instructions:
            values[slot] = operation(*args(values), **kwargs(values))
            for each in finished:
                values[each] = None
        return self._outputs(values)


def _fetcher(argument: Any, slots: dict[Node, int]) -> Callable[[list[Any]], Any]:
    """A function that fills the nodes in `argument` with their values."""
    if isinstance(argument, Node):
        return itemgetter(slots[argument])
    if not _has_nodes(argument):
        return lambda _: argument
    if isinstance(argument, dict):
        by_name = {name: _fetcher(each, slots) for name, each in argument.items()}
        return lambda values: {name: fetch(values) for name, fetch in by_name.items()}
    template = [None if _has_nodes(each) else each for each in argument]
    gaps = [(at, _fetcher(each, slots)) for at, each in enumerate(argument) if _has_nodes(each)]

    def fill(values: list[Any]) -> list[Any]:
        filled = template.copy()
        for at, fetch in gaps:
            filled[at] = fetch(values)
        return filled

    return fill


def _has_nodes(argument: Any) -> bool:
    nodes: list[Any] = []
    map_arg(argument, nodes.append)
    return bool(nodes)
