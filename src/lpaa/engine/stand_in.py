"""What the engine differentiates in place of the caller's model."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import borrowed, tensors_of
from lpaa.engine.library_code import holds_functions, is_library_code

_CONTAINERS = dict, OrderedDict, set
_REGISTRIES = [name for name, each in vars(nn.Module()).items() if type(each) in _CONTAINERS]
_swapping = threading.RLock()  # or one thread could put back another's attributes for good


class StandIn:
    """The model frozen, in eval mode and in a dtype, while it is `held`.

    It is a copy where that is safe. But a copy's hooks and patched methods would still reach the
    original, so a model that has any is lent itself, with other attributes for the while.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, parts: Iterable[object] = ()) -> None:
        """`parts` are what else will be handed it."""
        self.model, self._attributes = model, dict[nn.Module, dict[str, Any]]()
        copies: dict[int, Any] = {}
        with _swapping, suppress(Exception):  # anything that a model holds may refuse to be copied
            copies = _frozen_tensors(model, dtype, shares=is_library_code(model, parts))
            if not any(map(holds_functions, model.modules())):
                self.model = copy.deepcopy(model, copies | _empty_registries(model)).eval()
        if self.model is model:
            self._attributes = {each: _attributes_with(each, copies) for each in model.modules()}

    @contextmanager
    def held(self) -> Iterator[nn.Module]:
        with ExitStack() as stack:
            if self._attributes:
                stack.enter_context(_swapping)
                for module, attributes in self._attributes.items():
                    stack.callback(object.__setattr__, module, "__dict__", vars(module))
                    object.__setattr__(module, "__dict__", attributes)
                stack.enter_context(borrowed(self.model))
            yield self.model


@contextmanager
def all_held(stand_ins: Sequence[StandIn]) -> Iterator[list[nn.Module]]:
    with ExitStack() as stack:
        yield [stack.enter_context(each.held()) for each in stand_ins]


def _frozen_tensors(model: nn.Module, dtype: torch.dtype, *, shares: bool) -> dict[int, Any]:
    """A memo for `deepcopy`. Batch norm, which gets folded, keeps float32 or better.

    With `shares`, nothing will write to the weights, so they keep their memory.
    """
    originals, copies = list(tensors_of(model)), dict[int, Any]()
    for each in originals:
        if shares and type(each) is nn.Parameter and not each.is_inference():
            copies[id(each)] = nn.Parameter(each.data, requires_grad=False)
        elif (shares and type(each) is Tensor) or not each.is_leaf:
            copies[id(each)] = each.detach().clone()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    precise = {id(tensor) for norm in norms for tensor in tensors_of(norm)}
    for original in originals:
        tensor = copy.deepcopy(original, copies).requires_grad_(False)
        tensor.grad = None
        if tensor.is_floating_point():
            wanted = torch.promote_types(dtype, torch.float32) if id(original) in precise else dtype
            tensor.data = tensor.data.to(wanted)
    return copies


def _empty_registries(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which would spend most of its time on these."""
    registries = (vars(module).get(name) for module in model.modules() for name in _REGISTRIES)
    return {id(each): type(each)() for each in registries if type(each) in _CONTAINERS and not each}


def _attributes_with(module: nn.Module, copies: dict[int, Any]) -> dict[str, Any]:
    """A user's own lists and dictionaries stay the same ones, since a closure may hold them."""
    own = vars(module) | {name: copy.copy(getattr(module, name)) for name in _REGISTRIES}
    for name in ("_parameters", "_buffers"):
        own[name] = {key: copies.get(id(each), each) for key, each in own[name].items()}
    return own
