"""Using the caller's model while leaving it as it was."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn


def tensors_of(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def tensors_hash(*tensors: object) -> str:
    """Of those that are tensors."""
    digest = hashlib.sha256()
    for tensor in tensors:
        if isinstance(tensor, tuple):  # a quantised layer's weight and bias
            digest.update(tensors_hash(*tensor).encode() * any(map(torch.is_tensor, tensor)))
        elif isinstance(tensor, Tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            flat = plain.detach().cpu().contiguous().reshape(-1)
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
    modes = [module.training for module in modules]
    buffers = [
        (module._buffers, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    # Its own `train` may do more than set flags, such as drop what it worked out in eval mode.
    training = [module for module in modules if module.training and _has_own_train(module)]
    try:
        for store, name, buffer in buffers:
            store[name] = buffer.clone()
        _train(training, False)
        _set_modes(modules, [False] * len(modules))
        yield
    finally:
        _train(training, True)
        _set_modes(modules, modes)
        for store, name, buffer in buffers:
            store[name] = buffer


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def _train(modules: list[nn.Module], mode: bool) -> None:
    for module in modules:
        with suppress(NotImplementedError):  # an exported program's
            module.train(mode)


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, mode in zip(modules, modes, strict=True):
        if module.training != mode:
            module.training = mode
