"""Follows each softmax and sigmoid to a model's output, to find the logits behind it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lpaa.engine.calls import operation_name, tensors_in

_SOFTMAXES, _SIGMOIDS = {"softmax", "_softmax"}, {"sigmoid", "sigmoid_", "special_expit"}
# Besides views, these keep their values as they are.
_MOVES = {
    "__getitem__", "flatten", "ravel", "reshape", "reshape_as", "squeeze_", "unsqueeze_",
    "clone", "contiguous", "cpu", "double", "float", "to", "_to_copy", "type", "type_as",
}  # fmt: skip


class _Origin(NamedTuple):
    logits: Callable[[], Tensor]
    is_softmax: bool


class Squashes(TorchFunctionMode):
    """What only moves probabilities about is done again, to their logits, if those are wanted."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakTensorKeyDictionary()
        """Of all that is made of probabilities alone. None if they have been changed."""

    def logits_behind(self, scores: Tensor) -> Tensor | None:
        origin = self._origins.get(scores)
        # One column of a softmax's input says nothing without the others.
        if origin is None or (origin.is_softmax and scores.shape[1] == 1):
            return None
        return origin.logits()

    def made(self, scores: Tensor) -> bool:
        return scores in self._origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if args and (name in _SOFTMAXES or name in _SIGMOIDS):
            logits = args[0].clone() if name == "sigmoid_" else args[0]
            result = func(*args, **kwargs)
            self._origins[result] = _Origin(lambda: logits, name in _SOFTMAXES)
            return result
        result = func(*args, **kwargs)
        if any(map(self.made, _floats_in(args[:2]))):
            for each in _floats_in([args[0] if name == "__setitem__" else result]):
                self._follow(func, args, kwargs, each, is_whole=each is result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Tensor, *, is_whole: bool) -> None:
        name, (first, *others) = operation_name(func), args
        origins = [self._origins.get(each) for each in _floats_in([first])]
        is_known = is_whole and bool(origins) and all(origins)
        if is_known and name == "cat" and not (others or kwargs):  # of rows
            self._origins[result] = origins[0]._replace(
                logits=lambda: func([each.logits() for each in origins])
            )
        elif is_known and isinstance(first, Tensor) and _is_a_move(name, first, result):
            self._origins[result] = origins[0]._replace(
                logits=lambda: func(_copy(origins[0].logits()), *others, **kwargs)
            )
        elif all(self.made(each) for each in _floats_in(args) if each.ndim):
            self._origins[result] = None
        else:
            self._origins.pop(result, None)


def _floats_in(values: Any) -> list[Tensor]:
    return [each for each in tensors_in(values) if each.is_floating_point()]


def _is_a_move(name: str, source: Tensor, result: Tensor) -> bool:
    shares_memory = result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return name in _MOVES or (shares_memory and result is not source)  # else it wrote in place


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
