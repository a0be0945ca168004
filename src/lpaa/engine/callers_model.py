"""Using the caller's model while leaving it as it was."""

import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

LIBRARIES = {"lpaa", "timm", "torch", "torchvision", "transformers"}
_MOST_LISTED = 1000  # a longer list is data
REGISTRIES = {name for name, each in vars(nn.Module()).items() if isinstance(each, dict | set)}
"""The attributes in which every module keeps its tensors, children and hooks."""


def networks_in(model: nn.Module) -> list[nn.Module]:
    """Itself, and those that it keeps in a plain list or the like, unknown to PyTorch."""
    return _reached_from(model)[0]


def modules_of(*models: nn.Module) -> list[nn.Module]:
    return _reached_from(*models)[1]


def _reached_from(*models: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    waiting, networks, seen = list(models), [], dict[int, nn.Module]()
    for network in waiting:
        if id(network) not in seen:
            networks.append(network)
            modules = list(network.modules())
            seen |= zip(map(id, modules), modules, strict=True)
            if may_call_others(modules):  # a quick GPU would wait for this search at every call
                waiting += filter(_is_network, held_by(modules, longest=_MOST_LISTED))
    return networks, [*seen.values()]


def _is_network(each: Any) -> bool:
    """A weak proxy is none, nor is a template that has no weights yet."""
    if not issubclass(type(each), nn.Module):
        return False
    return not any(weight.is_meta or is_lazy(weight) for weight in each.parameters())


def may_call_others(modules: Sequence[nn.Module]) -> bool:
    """A library's code calls only the modules that PyTorch knows of."""
    packages = {kind.__module__.partition(".")[0] for kind in {*map(type, modules)}}
    return not packages <= LIBRARIES or any(
        each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each)
        for each in modules
    )


def tensors_of(model: nn.Module) -> Iterator[Tensor]:
    """Its own come first, and without a search."""
    yield from chain(model.parameters(), model.buffers())
    for network in networks_in(model)[1:]:
        yield from chain(network.parameters(), network.buffers())


def own_attributes(module: nn.Module) -> Iterator[Any]:
    return (each for name, each in vars(module).items() if name not in REGISTRIES)


def held_by(modules: Iterable[nn.Module], longest: float = math.inf) -> Iterator[Any]:
    """Their own attributes, and what lies just within those. A dataset may lie deeper."""
    level = [each for module in modules for each in own_attributes(module)]
    yield from level
    for _ in range(2):
        short = (contents for contents in map(_contents, level) if len(contents) <= longest)
        yield from (level := [*chain.from_iterable(short)])


def _contents(holder: object) -> Collection[Any]:
    if isinstance(holder, list | tuple | dict):
        return holder.values() if isinstance(holder, dict) else holder
    return state_of(holder).values()


def state_of(holder: object) -> dict[str, Any]:
    """An object's attributes, unless it is code."""
    is_code = callable(holder) or isinstance(holder, ModuleType)
    return {} if is_code else getattr(holder, "__dict__", {})


def tensors_hash(*tensors: object) -> str:
    """Of those that are tensors."""
    digest = hashlib.sha256()
    for tensor in tensors:
        if isinstance(tensor, tuple):  # a quantised layer's weight and bias
            digest.update(tensors_hash(*tensor).encode() * any(map(torch.is_tensor, tensor)))
        elif isinstance(tensor, Tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            dense = plain.detach().cpu().resolve_conj().contiguous()
            flat = dense.as_strided([dense.numel()], [1])  # one number may have had any stride
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def placement_of(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model is, and the dtype of its input."""
    for tensor in tensors_of(model):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


@contextmanager
def borrowed(model: nn.Module, modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """Hold the model itself with its modules' `training` flags off, and scratch buffers."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with scratch_buffers(modules):
            yield model
    finally:
        for module in training:
            module.training = True


@contextmanager
def scratch_buffers(modules: Sequence[nn.Module]) -> Iterator[None]:
    buffers = [
        (module._buffers, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    try:
        for store, name, buffer in buffers:
            store[name] = buffer.clone()
        yield
    finally:
        for store, name, buffer in buffers:
            store[name] = buffer
