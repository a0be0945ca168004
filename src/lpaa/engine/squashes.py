"""Follows each softmax and sigmoid to a model's output, to find the logits behind it."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lpaa.engine.calls import floats_in, floats_written, operation_name

_SOFTMAXES = {"softmax", "_softmax"}
_SIGMOIDS = {"sigmoid", "sigmoid_", "special_expit", "log_sigmoid"}
# Besides views, these keep their values as they are.
_MOVES = {
    "__getitem__", "index", "index_select", "flatten", "ravel", "reshape", "reshape_as",
    "squeeze_", "unsqueeze_", "clone", "contiguous", "cpu", "double", "float", "to", "_to_copy",
    "type", "type_as",
}  # fmt: skip
_CLAMPS = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "clip_"}


class Squash(NamedTuple):
    """What tells a model's last softmax or sigmoid from its others, at any batch size."""

    axes: int
    classes: int | None
    """Of a softmax. A sigmoid has none."""


def squash_in(name: str, args: Any, kwargs: Any) -> Squash | None:
    if not args or not (name in _SOFTMAXES or name in _SIGMOIDS):
        return None
    return Squash(args[0].ndim, args[0].shape[_axis(args, kwargs)] if name in _SOFTMAXES else None)


def _axis(args: Any, kwargs: Any) -> int:
    stated = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    return int(args[0].ndim not in (0, 1, 3)) if stated is None else stated  # as F.softmax does


class _Origin(NamedTuple):
    logits: Callable[[], Tensor]
    is_softmax: bool


class Squashes(TorchFunctionMode):
    """What only moves probabilities about is done again, to their logits, if those are wanted.

    `mixed` are squashes whose logits are known to get lost. They keep their gradient instead.
    """

    def __init__(self, mixed: Collection[Squash] = ()) -> None:
        super().__init__()
        self._mixed, self._origins = mixed, WeakTensorKeyDictionary()

    def logits_behind(self, scores: Tensor) -> Tensor | None:
        origin = self._origins.get(scores)
        # One column of a softmax's input says nothing without the others.
        if origin is None or (origin.is_softmax and scores.shape[1] == 1):
            return None
        return origin.logits()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        squash = squash_in(name, args, kwargs)
        if squash in self._mixed and name not in ("sigmoid_", "log_sigmoid"):
            return _sigmoid(args[0]) if name in _SIGMOIDS else _softmax(args, kwargs)
        if squash:
            logits = args[0].clone() if name == "sigmoid_" else args[0]
            result = func(*args, **kwargs)
            self._origins[result] = _Origin(lambda: logits, name in _SOFTMAXES)
            return result
        result = func(*args, **kwargs)
        if self._origins and any(each in self._origins for each in floats_in(args[:2])):
            origin = self._followed(func, args, kwargs, result)
            for each in floats_written(name, args, result):
                if origin is None:
                    self._origins.pop(each, None)
                elif each is result:
                    self._origins[each] = origin
        return result

    def _followed(self, func: Any, args: Any, kwargs: Any, result: Any) -> _Origin | None:
        name, (first, *others) = operation_name(func), args
        origins = [self._origins.get(each) for each in floats_in([first])]
        if not (isinstance(result, Tensor) and origins and all(origins)):
            return None
        # Two softmaxes' logits cannot stand in one row.
        are_heads = not any(each.is_softmax for each in origins)
        if name == "cat" and (are_heads or not (others or kwargs)):
            return origins[0]._replace(
                logits=lambda: func([each.logits() for each in origins], *others, **kwargs)
            )
        if isinstance(first, Tensor) and _is_a_move(name, first, result):
            return origins[0]._replace(
                logits=lambda: func(_copy(origins[0].logits()), *others, **kwargs)
            )
        return origins[0] if _keeps_meaning(name, [*others, *kwargs.values()]) else None


def _is_a_move(name: str, source: Tensor, result: Tensor) -> bool:
    # Under vmap, a tensor only wraps the one that has the memory.
    addresses = {debug_unwrap(each).untyped_storage().data_ptr() for each in (source, result)}
    shares_memory = len(addresses) == 1
    return name in _MOVES or (shares_memory and result is not source)  # else it wrote in place


def _keeps_meaning(name: str, values: list[Any]) -> bool:
    """Percentages, or a clamp that only keeps a logarithm finite."""
    if floats_in(values) or not values or name not in ("mul", "mul_", "__rmul__", *_CLAMPS):
        return False
    if name not in _CLAMPS:
        return isinstance(values[0], int | float) and values[0] == 100
    return all(each is None or min(each, 1 - each) < 0.002 for each in values)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _sigmoid(logits: Tensor) -> Tensor:
    """PyTorch's slope is p (1 - p), which is 0 once p is rounded to 1."""
    return torch.where(logits > 0, 1 - (-logits).sigmoid(), logits.sigmoid())


def _softmax(args: Any, kwargs: Any) -> Tensor:
    """The largest logit's slope, which rounding would cancel, comes from those of the others.

    It avoids the operation `softmax`, which a changed derivative may take for attention.
    """
    logits, axis = args[0], _axis(args, kwargs)
    below_largest = logits - logits.amax(axis, keepdim=True)
    dtype = next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)), None)
    return below_largest.log_softmax(axis, dtype=dtype).exp()
