"""A network in a global or a closure cannot be switched to eval mode, so it must be in it."""

import traceback
import weakref
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpaa.engine.callers_model import modules_of, tensors_of
from lpaa.engine.state import must_surface, uncompiled
from lpaa.errors import InputError

_DROPOUTS = {
    F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout
}  # fmt: skip


def run_watched(model: nn.Module, name: str, image: Tensor) -> Any:
    """Its output, unless an outside network learns from the image or drops part of it."""
    try:
        with uncompiled(), _Watch(model, name) as watch:
            output = model(image.clone())
    except Exception as error:  # it may still run as it is
        if must_surface(error):
            raise
        return model(image)
    if any(each() is not None for each in watch.dropping):  # one made for the call has no switch
        raise _refusal(name)
    return output


def _refusal(name: str) -> InputError:
    return InputError(
        f"{name} calls a network in train mode that is none of its attributes, so "
        "lpaa cannot switch it. Call eval() on that network."
    )


class _Watch(TorchFunctionMode):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self._name = name
        self._tensors, self._modules = {*map(id, tensors_of(model))}, {*map(id, modules_of(model))}
        self.dropping: list[weakref.ref[nn.Module]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_learning = func is F.batch_norm and kwargs["training"] and args[1] is not None
        if is_learning and id(args[1]) not in self._tensors:
            raise _refusal(self._name)
        layer = _caller() if _drops(func, kwargs) else None
        if layer is not None and layer.training and id(layer) not in self._modules:
            self.dropping.append(weakref.ref(layer))
        result = func(*args, **kwargs)
        self._tensors.add(id(result))  # some instance norms pass statistics that they just made
        return result


def _drops(func: Any, kwargs: dict[str, Any]) -> bool:
    is_stochastic_depth = func is Tensor.bernoulli_
    return is_stochastic_depth or (func in _DROPOUTS and kwargs["training"] and kwargs["p"] > 0)


def _caller() -> nn.Module:
    """The innermost module that is running."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(each for each in owners if isinstance(each, nn.Module))
