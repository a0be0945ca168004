"""Concatenations that grow, as a dense block's do, built each on the one before."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class GrowingConcatenation(TorchFunctionMode):
    """cat(a, b, c) after cat(a, b) becomes cat(cat(a, b), c).

    The backward pass then has one sum per concatenation, instead of one per piece of each.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[Tensor] = []
        self._axis, self._joined, self._versions = 0, torch.empty(0), [0]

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
