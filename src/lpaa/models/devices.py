"""Devices by name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import modules_of, networks_in
from lpaa.errors import InputError

_MOVED = torch.float32, torch.float16, torch.bfloat16
"""Indices work from the CPU, and float64 is most often there for NumPy."""


def resolve_device(device: str | torch.device) -> torch.device:
    present = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        present.append(torch.device("mps", 0))
    present.append(torch.device("cpu"))
    if device == "auto":
        return present[0]
    for candidate in present:
        if str(device) in (str(candidate), candidate.type):
            return candidate
    raise InputError(
        f"This machine has no device {str(device)!r}. It has: {', '.join(map(str, present))}."
    )


def move(model: nn.Module, device: torch.device) -> None:
    """With the floats that its modules hold as plain attributes, as a mean often is."""
    for network in networks_in(model):
        network.to(device)
    for module in modules_of(model):
        for name, each in list(vars(module).items()):
            if isinstance(each, Tensor) and each.dtype in _MOVED and not each.is_meta:
                vars(module)[name] = each.to(device)


@contextmanager
def on_device(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Models wait on the CPU, so that a GPU holds one at a time. None leaves it where it is.

    Run them only in here: a user's code may name the device.
    """
    try:
        if device:
            move(model, device)
        yield
    finally:
        if device:
            move(model, torch.device("cpu"))
