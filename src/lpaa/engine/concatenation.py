"""Concatenations that grow, as a dense block's do, built each on the one before."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from lpaa.engine.graphs import is_movable, substitute
from lpaa.engine.trace import value_of


class GrowingConcatenation(TorchFunctionMode):
    """cat(a, b, c) after cat(a, b) becomes cat(cat(a, b), c).

    The backward pass then has one sum per concatenation, instead of one per piece of each.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[Tensor] = []
        self._axis, self._joined, self._versions = 0, torch.empty(0, device="cpu"), [0]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.cat or not args or set(kwargs) - {"dim"}:
            return func(*args, **kwargs)
        pieces, axis = list(args[0]), args[1] if len(args) > 1 else kwargs.get("dim", 0)
        grows = self._extends_last(pieces, axis)
        joined = torch.cat([self._joined, pieces[-1]] if grows else pieces, axis)
        self._pieces, self._axis, self._joined = pieces, axis, joined
        self._versions = self._present_versions()
        return joined

    def _extends_last(self, pieces: list[Tensor], axis: int) -> bool:
        same = list(map(id, pieces[:-1])) == list(map(id, self._pieces)) and axis == self._axis
        return same and self._joined.requires_grad and self._versions == self._present_versions()

    def _present_versions(self) -> list[int]:
        return [tensor._version for tensor in (self._joined, *self._pieces)]


def join_in_place(node: Node) -> bool:
    """Give a chain of growing concatenations one tensor, of which each is the first channels.

    Offer nodes from the end.
    """
    chain = [node]
    while _joins_channels(chain[-1]):
        chain.append(chain[-1].args[0][0])  # type: ignore[index, arg-type]
    links = chain[-2::-1]
    if len(links) < 2 or any(sum(map(_joins_channels, each.users)) != 1 for each in links[:-1]):
        return False
    for link in links:
        pieces: Any = link.args[0]
        value_of(link).memory.views += 1
        start = partial(_start, value_of(node).shape)
        substitute(link, start if link is links[0] else _extend, *pieces)
    return True


def _joins_channels(node: Node) -> bool:
    if (
        node.target is not torch.ops.aten.cat.default
        or node.args[1:] != (1,)
        or not is_movable(node)
    ):
        return False
    pieces: Any = node.args[0]
    kinds = {isinstance(p, Node) and (len(value_of(p).shape), value_of(p).dtype) for p in pieces}
    return kinds == {(4, value_of(node).dtype)}


def _start(shape: torch.Size, *pieces: Tensor) -> Tensor:
    layout = torch.channels_last
    whole = torch.empty(shape, dtype=pieces[0].dtype, device=pieces[0].device, memory_format=layout)
    return _extend(whole[:, :0], *pieces)


def _extend(joined: Tensor, *pieces: Tensor) -> Tensor:
    for piece in pieces:
        count, channels, height, width = joined.shape
        joined = joined.as_strided(
            (count, channels + piece.shape[1], height, width), joined.stride()
        )
        joined[:, channels:] = piece
    return joined
