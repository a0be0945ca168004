"""The changes that a model's code gets while it is traced for a fast path."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lpaa.engine.attention import UnfusedAttention
from lpaa.engine.concatenation import GrowingConcatenation
from lpaa.engine.layouts import ViewsThatCopy


@contextmanager
def tracing_modes(device: torch.device) -> Iterator[None]:
    attention = UnfusedAttention() if device.type == "cpu" else nullcontext()
    with attention, GrowingConcatenation(), ViewsThatCopy():
        yield
