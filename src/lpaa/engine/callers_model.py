"""Using the caller's model while leaving it as it was."""

import hashlib
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

REGISTRIES = {name for name, each in vars(nn.Module()).items() if isinstance(each, dict | set)}
"""The attributes in which every module keeps its tensors, children and hooks."""


def tensors_of(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def attributes_of(*models: nn.Module) -> Iterator[Any]:
    """What their modules hold. Children, weights and hooks lie within the registries."""
    return (each for top in models for module in top.modules() for each in vars(module).values())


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
    with ExitStack() as stack:
        # A `train` of its own may be there to drop what the module works out in eval mode.
        for module in (each for each in training if type(each).train is not nn.Module.train):
            for container in (vars(module), *own_containers(module)):
                stack.enter_context(filled_with(container, container.copy()))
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


def own_containers(module: nn.Module) -> list[Any]:
    attributes = (each for name, each in vars(module).items() if name not in REGISTRIES)
    return [each for each in attributes if type(each) in (list, dict, OrderedDict, defaultdict)]


@contextmanager
def filled_with(container: Any, contents: Any) -> Iterator[None]:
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
