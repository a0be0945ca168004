"""Tells an output that is mixed from probabilities, such as their mean, from one of logits."""

from typing import Any

from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lpaa.engine.calls import floats_in, floats_written, operation_name
from lpaa.engine.squashes import Squash, squash_in

_OTHER_SQUASHES = {"exp", "exp_", "hardsigmoid", "hardsigmoid_"}
_GIVE_LOGITS = {"linear", "addmm", "conv1d", "conv2d", "convolution", "log", "logit"}
_PRODUCTS = {"matmul", "mm", "mv", "bmm", "einsum"}
_READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Mixtures(TorchFunctionMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._sources = WeakTensorKeyDictionary({images: None})
        """None if it has the images in it by another way than a squash. Constants are absent."""

    def squashes_in(self, scores: Tensor) -> frozenset[Squash] | None:
        """None unless they are made of probabilities and constants alone."""
        return self._sources.get(scores)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        result = func(*args, **kwargs)
        read = floats_in(args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs))
        known = [self._sources[each] for each in read if each in self._sources]
        sources: frozenset[Squash] | None
        if squash := squash_in(name, args, kwargs):
            sources = frozenset([squash])
        elif not known or name.endswith("_like") or name.startswith("new_"):
            return result
        elif name in _OTHER_SQUASHES:
            sources = frozenset()
        elif None in known or self._gives_logits(name, args, read):
            sources = None
        else:
            sources = frozenset().union(*known)
        for each in floats_written(name, args, result):
            self._sources[each] = sources
        return result

    def _gives_logits(self, name: str, args: Any, read: list[Tensor]) -> bool:
        """A mixture has no negative weight, and takes nothing away from a probability."""
        if name in _PRODUCTS:
            return any(bool((debug_unwrap(each) < 0).any()) for each in read)
        if name == "sub":
            return any(each in self._sources for each in floats_in(args[:1]))
        return name in _GIVE_LOGITS
