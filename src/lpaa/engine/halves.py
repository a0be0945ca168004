"""A model of 16-bit weights may name their dtype in its code, or keep other tensors in it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_CASTS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}


def recast_halves(model: nn.Module, before: set[torch.dtype], now: torch.dtype) -> None:
    """Have its forward pass follow its weights, whose dtypes have changed."""
    halves, forward = before & {*_CASTS.values()} - {now}, model.forward

    def recast(*args: Any, **kwargs: Any) -> Any:
        with _Recast(halves, now):
            return forward(*args, **kwargs)

    if halves:
        vars(model)["forward"] = recast


class _Recast(TorchFunctionMode):
    def __init__(self, halves: set[torch.dtype], dtype: torch.dtype) -> None:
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
