"""PyTorch's global switches, held only while we need them, and its out-of-memory errors."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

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
    both = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    backends = both if device.type == "cuda" else ()
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = rounding
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def own_autograd_state(device: torch.device) -> Iterator[None]:
    """Step out of the caller's inference mode or autocast, with gradients off until needed."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
