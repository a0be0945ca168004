"""What the engine differentiates in place of the caller's model."""

import copy
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import REGISTRIES, borrowed, filled_with, own_containers, tensors_of
from lpaa.engine.library_code import holds_closures, is_library_code

_swapping = threading.RLock()  # or one thread could put back another's attributes for good


class StandIn:
    """The model frozen, in eval mode and in a dtype, while it is `held`.

    It is a copy where that is safe. But a copy's closures would still reach the original, so a
    model that holds any is lent itself, with other attributes for the while.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, parts: Iterable[object] = ()) -> None:
        """`parts` are what else will be handed it."""
        self.model, copies = model, dict[int, Any]()
        with suppress(Exception):  # anything that a model holds may refuse to be copied
            copies = _frozen_tensors(model, dtype, shares=is_library_code(model, parts))
            if not any(map(holds_closures, model.modules())):
                self.model = copy.deepcopy(model, copies | _empty_registries(model)).eval()
        lent = list(model.modules()) if self.model is model else []
        self._attributes = {each: _attributes_with(each, copies) for each in lent}
        containers = (each for module in lent for each in own_containers(module))
        self._contents = {id(each): (each, each.copy()) for each in containers}

    @contextmanager
    def held(self) -> Iterator[nn.Module]:
        with ExitStack() as stack:
            if self._attributes:
                stack.enter_context(_swapping)
                for module, attributes in self._attributes.items():
                    stack.callback(object.__setattr__, module, "__dict__", vars(module))
                    object.__setattr__(module, "__dict__", attributes)
                for container, contents in self._contents.values():
                    stack.enter_context(filled_with(container, contents))
                if any(module.training for module in self._attributes):
                    with suppress(Exception):  # its `train` may be no switch at all
                        self.model.eval()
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
    registries = (getattr(module, name) for module in model.modules() for name in REGISTRIES)
    return {id(each): type(each)() for each in registries if not each}


def _attributes_with(module: nn.Module, copies: dict[int, Any]) -> dict[str, Any]:
    own = vars(module) | {name: copy.copy(getattr(module, name)) for name in REGISTRIES}
    for name in ("_parameters", "_buffers"):
        own[name] = {key: copies.get(id(each), each) for key, each in own[name].items()}
    return own
