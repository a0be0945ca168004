"""Follows each softmax and sigmoid to a model's output, to find the logits behind it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_SOFTMAXES, _SIGMOIDS = {"softmax", "_softmax"}, {"sigmoid", "special_expit"}
_MOVES = {
    "__getitem__", "select", "slice", "t", "permute",
    "flatten", "reshape", "squeeze", "unsqueeze", "view", "view_as", "_unsafe_view",
    "alias", "clone", "contiguous", "cpu", "detach", "float", "to", "_to_copy", "type_as",
}  # fmt: skip


def operation_name(func: Callable[..., Any]) -> str:
    """The same for `F.relu`, `Tensor.relu` and an exported program's `aten.relu.default`."""
    return getattr(func, "__name__", "").partition(".")[0]


class _Origin(NamedTuple):
    logits: Callable[[], Tensor]
    is_softmax: bool


class Squashes(TorchFunctionMode):
    """What only moves probabilities about is done again, to their logits, if those are wanted."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakTensorKeyDictionary()
        self.saw_two_classes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not args:
            return result
        name, first = operation_name(func), args[0]
        if name in _SOFTMAXES | _SIGMOIDS:
            self._origins[result] = _Origin(first.contiguous, name in _SOFTMAXES)
            self.saw_two_classes |= result.shape[1:].numel() <= 2
        elif name == "cat" and len(args) == 1 and not kwargs:  # of rows
            if all(parts := [self._origins.get(each) for each in first]):
                self._origins[result] = parts[0]._replace(
                    logits=lambda: func([part.logits() for part in parts])
                )
        elif isinstance(first, Tensor) and (origin := self._origins.get(first)):
            if name == "__setitem__" or (name.endswith("_") and result is first):
                del self._origins[first]
            elif name in _MOVES and result is not first and result.is_floating_point():
                others = args[1:]
                self._origins[result] = origin._replace(
                    logits=lambda: func(origin.logits().contiguous(), *others, **kwargs)
                )
        return result

    def logits_behind(self, scores: Tensor) -> Tensor | None:
        origin = self._origins.get(scores)
        # One column of a softmax's input says nothing without the others.
        if origin is None or (origin.is_softmax and scores.shape[1] == 1):
            return None
        return origin.logits()
