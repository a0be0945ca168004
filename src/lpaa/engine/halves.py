"""A model of 16-bit weights may name their dtype in its code, or keep other tensors in it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_CASTS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}

Halves = frozenset[torch.dtype]


def halves_among(tensors: Iterable[Tensor]) -> Halves:
    return frozenset(each.dtype for each in tensors).intersection(_CASTS.values())


def recasting(halves: Halves, now: torch.dtype) -> AbstractContextManager[Any]:
    """For a forward pass whose weights had these dtypes."""
    return _Recast(halves - {now}, now) if halves - {now} else nullcontext()


def recast_halves(model: nn.Module, halves: Halves, now: torch.dtype) -> None:
    forward = model.forward

    def recast(*args: Any, **kwargs: Any) -> Any:
        with recasting(halves, now):
            return forward(*args, **kwargs)

    if halves - {now}:
        vars(model)["forward"] = recast


class _Recast(TorchFunctionMode):
    def __init__(self, halves: Halves, dtype: torch.dtype) -> None:
        super().__init__()
        self._halves, self._dtype = halves, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _CASTS.get(func) in self._halves:
            return args[0].to(self._dtype)
        args, kwargs = tree_map(self._renamed, (args, kwargs or {}))
        try:
            return func(*args, **kwargs)
        except RuntimeError:  # no sooner, since a write to a recast tensor would be lost
            args, kwargs = tree_map(self._recast, (args, kwargs))
            return func(*args, **kwargs)

    def _recast(self, each: Any) -> Any:
        is_half = isinstance(each, Tensor) and each.dtype in self._halves
        return each.to(self._dtype) if is_half else each

    def _renamed(self, each: Any) -> Any:
        return self._dtype if isinstance(each, torch.dtype) and each in self._halves else each
