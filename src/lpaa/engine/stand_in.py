"""What the engine runs in place of the caller's model."""

import copy
import threading
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import (
    REGISTRIES,
    borrowed,
    modules_of,
    own_attributes,
    state_of,
    tensors_of,
)
from lpaa.engine.halves import halves_among, recast_halves
from lpaa.engine.library_code import holds_closures, is_library_code
from lpaa.engine.switches import needs_own_switch, switch_to_eval

_swapping = threading.RLock()  # or one thread could put back another's attributes for good


class StandIn:
    """The model frozen, in eval mode and in a dtype, while it is `held`.

    It is a copy where that is safe. But a copy's closures would still reach the original, so a
    model that holds any is lent itself, with other attributes for the while.
    """

    def __init__(
        self, model: nn.Module, dtype: torch.dtype | None = None, parts: Iterable[object] = ()
    ) -> None:
        """`parts` are what else will be handed it."""
        self.model, copies, is_trusted = model, dict[int, Any](), is_library_code(model, parts)
        halves = halves_among(tensors_of(model))
        with suppress(Exception):  # anything that a model holds may refuse to be copied
            copies = _frozen_tensors(model, dtype, shares=is_trusted)
            if is_trusted or not holds_closures(model):
                self.model = copy.deepcopy(model, copies | _empty_registries(model))
        lent = modules_of(model) if self.model is model else []
        self._attributes = {each: _attributes_with(each, copies) for each in lent}
        containers = (each for module in lent for each in _containers_of(module))
        self._contents = {id(each): (each, each.copy()) for each in containers}
        with self._taking_over_changes(lent), self.held():
            switch_to_eval(self.model)
            if dtype and copies and not is_trusted:
                recast_halves(self.model, halves, dtype)

    @contextmanager
    def _taking_over_changes(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """A switch may set flags in any object. Only those are swapped, as others may be in use."""
        held = (state_of(each) for module in modules for each in own_attributes(module))
        states = [(state, state.copy()) for state in held]
        yield
        for state, before in states:
            if any(state.get(name) is not before.get(name) for name in state | before):
                self._contents[id(state)] = state, state.copy()
                _fill(state, before)

    @contextmanager
    def held(self) -> Iterator[nn.Module]:
        with ExitStack() as stack:
            if self._attributes:
                stack.enter_context(_swapping)
                for module, attributes in self._attributes.items():
                    stack.callback(object.__setattr__, module, "__dict__", vars(module))
                    object.__setattr__(module, "__dict__", attributes)
                for container, contents in self._contents.values():
                    stack.enter_context(_filled_with(container, contents))
            yield self.model


@contextmanager
def all_held(stand_ins: Sequence[StandIn]) -> Iterator[list[nn.Module]]:
    with ExitStack() as stack:
        yield [stack.enter_context(each.held()) for each in stand_ins]


def in_eval_mode(model: nn.Module) -> AbstractContextManager[nn.Module]:
    """For a forward pass. A switch of its own may do anything, even merge weights."""
    modules = modules_of(model)
    is_switched = any(each.training for each in modules) and any(map(needs_own_switch, modules))
    return StandIn(model).held() if is_switched else borrowed(model, modules)


def in_float32(model: nn.Module) -> AbstractContextManager[nn.Module]:
    """The same, with half-precision weights widened."""
    has_halves = halves_among(tensors_of(model))
    return StandIn(model, torch.float32).held() if has_halves else in_eval_mode(model)


def _frozen_tensors(model: nn.Module, dtype: torch.dtype | None, *, shares: bool) -> dict[int, Any]:
    """A memo for `deepcopy`. Batch norm, which gets folded, keeps float32 or better.

    With `shares`, nothing will write to the weights, so they keep their memory.
    """
    originals, copies = list(tensors_of(model)), dict[int, Any]()
    for each in originals:
        if shares and type(each) is nn.Parameter and not each.is_inference():
            copies[id(each)] = nn.Parameter(each.data, requires_grad=False)
        elif (shares and type(each) is Tensor) or not each.is_leaf:
            copies[id(each)] = each.detach().clone()
    norms = [m for m in modules_of(model) if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    precise = {id(tensor) for norm in norms for tensor in tensors_of(norm)}
    for original in originals:
        tensor = copy.deepcopy(original, copies).requires_grad_(False)
        tensor.grad, tensor.__dict__ = None, vars(original) | vars(tensor)  # such as a mask
        if dtype and tensor.is_floating_point() and torch.float64 not in (dtype, tensor.dtype):
            tensor.data = tensor.data.to(torch.float32 if id(original) in precise else dtype)
    return copies


def _empty_registries(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which would spend most of its time on these."""
    registries = (getattr(module, name) for module in model.modules() for name in REGISTRIES)
    return {id(each): type(each)() for each in registries if not each}


def _attributes_with(module: nn.Module, copies: dict[int, Any]) -> dict[str, Any]:
    own = vars(module) | {name: copy.copy(getattr(module, name)) for name in REGISTRIES}
    for name in ("_parameters", "_buffers"):
        own[name] = {key: copies.get(id(each), each) for key, each in own[name].items()}
    if not copies:
        own["_buffers"] = {key: b if b is None else b.clone() for key, b in own["_buffers"].items()}
    return own


def _containers_of(module: nn.Module) -> Iterator[Any]:
    for each in own_attributes(module):
        if type(each) in (list, dict, OrderedDict, defaultdict):
            yield each
        elif isinstance(each, SimpleNamespace | Namespace) or is_dataclass(type(each)):
            yield getattr(each, "__dict__", {})


@contextmanager
def _filled_with(container: Any, contents: Any) -> Iterator[None]:
    """In place, since a closure may hold the container. `contents` takes up any changes."""
    own = container.copy()
    try:
        _fill(container, contents)
        yield
        _fill(contents, container)
    finally:
        _fill(container, own)


def _fill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
