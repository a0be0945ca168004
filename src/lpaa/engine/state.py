"""Global switches, held only while we need them, and PyTorch's out-of-memory errors."""

import gc
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

from lpaa.errors import InputError


def is_out_of_memory(error: BaseException) -> bool:
    signs = "MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def must_surface(error: BaseException) -> bool:
    """Whether it has a message or a cure of its own, which no fallback may hide."""
    return isinstance(error, InputError) or is_out_of_memory(error)


def uncompiled() -> AbstractContextManager[None]:
    """A model under `torch.compile` runs its own code meanwhile, where modes can watch it."""
    may_be_compiled = "torch._dynamo" in sys.modules  # which takes seconds to import
    return torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """By default, NVIDIA GPUs round float32 convolutions to 10 bits."""
    return float32_products(device, "ieee")


@contextmanager
def float32_products(device: torch.device, rounding: Literal["ieee", "tf32"]) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    with _restoring_precision():
        cudnn.allow_tf32 = rounding == "tf32"  # `cudnn.flags` fails if this older switch disagrees
        for backend in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
            backend.fp32_precision = rounding
        yield


@contextmanager
def _whole_cpu_products() -> Iterator[None]:
    """`set_float32_matmul_precision` lets some CPUs round float32 factors to 16 bits."""
    onednn: Any = torch.backends.mkldnn
    backends = onednn.conv, onednn.rnn, onednn.matmul
    coarse = [each for each in backends if each.fp32_precision not in ("none", "ieee")]
    with _restoring_precision() if coarse else nullcontext():
        for backend in coarse:
            backend.fp32_precision = "ieee"
        yield


@contextmanager
def _restoring_precision() -> Iterator[None]:
    # Writing back what the public switches read would pin those that follow a general one.
    before = torch.backends._get_fp32_precision_state()
    try:
        yield
    finally:
        torch.backends._set_fp32_precision_state(before)


@contextmanager
def own_autograd_state(device: torch.device) -> Iterator[None]:
    """Step out of the caller's inference mode or rounding, with gradients off until needed."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        _whole_cpu_products(),
    ):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def without_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
