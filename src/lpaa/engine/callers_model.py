"""Using the caller's model while leaving it as it was."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.library_code import is_library_code


def tensors_of(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def placement_of(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model is, and the dtype of its input."""
    for tensor in tensors_of(model):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def private_copy(
    model: nn.Module, dtype: torch.dtype, derivatives: Iterable[object] = ()
) -> nn.Module:
    """A frozen copy in eval mode. Batch norm, which gets folded, keeps float32 or better.

    It shares the weights' memory, unless a user's code is there that might write to them.
    """
    shares = is_library_code(model, derivatives)
    duplicate = copy.deepcopy(model, _simple_copies(model, shares_weights=shares)).eval()
    norms = [m for m in duplicate.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    precise = {id(tensor) for norm in norms for tensor in tensors_of(norm)}
    for tensor in tensors_of(duplicate):
        tensor.requires_grad_(False)
        tensor.grad = None
        if tensor.is_floating_point():
            wanted = torch.promote_types(dtype, torch.float32) if id(tensor) in precise else dtype
            tensor.data = tensor.data.to(wanted)
    return duplicate


def _simple_copies(model: nn.Module, *, shares_weights: bool) -> dict[int, Any]:
    """By their originals' ids. `deepcopy` would spend most of its time on these."""
    copies: dict[int, Any] = {
        id(each): type(each)()
        for module in model.modules()
        for each in vars(module).values()
        if type(each) in (dict, OrderedDict, set) and not each
    }
    for each in tensors_of(model):
        if type(each) is Tensor and not vars(each):
            copies[id(each)] = each.detach().clone()
        elif type(each) is nn.Parameter and shares_weights and not each.is_inference():
            copies[id(each)] = nn.Parameter(each.data, requires_grad=False)
    return copies


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Hold the model itself in eval mode, with scratch copies of its buffers."""
    modules = list(model.modules())
    training = [module for module in modules if module.training]
    buffers = [
        (module._buffers, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    try:
        for module in training:
            module.training = False
        for store, name, buffer in buffers:
            store[name] = buffer.clone()
        yield
    finally:
        for module in training:
            module.training = True
        for store, name, buffer in buffers:
            store[name] = buffer
