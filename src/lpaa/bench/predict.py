"""Predictions on image files, in full precision and with memory that does not grow."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from lpaa.data.images import read_image
from lpaa.defenses import Defense
from lpaa.engine.callers_model import borrowed, logits_of, own_autograd_state, placement_of
from lpaa.errors import InputError
from lpaa.models.classifier import name_of


def logits_for(
    model: nn.Module, pixels: Tensor, defense: Defense | None = None, ids: Sequence[str] = ()
) -> Tensor:
    """The model's logits for uint8 (N, C, H, W) pixels, on the CPU."""
    device, dtype = placement_of(model)
    with own_autograd_state(device), borrowed(model), _without_tf32():
        images = (pixels.to(device).contiguous().float() / 255).to(dtype)
        logits = (defense.logits(model, images, ids) if defense else logits_of(model(images))).cpu()
    if logits.isnan().any():
        raise InputError(f"{name_of(model)} gives NaN logits. Check its weights.")
    return logits


def predict(
    model: nn.Module,
    files: Sequence[Path],
    read: Callable[[Path], Tensor] = read_image,
    advance: Callable[[int], None] | None = None,
    defense: Defense | None = None,
    ids: Sequence[str] = (),
) -> Tensor:
    """The top class of each file. `ids` key the random draws of a defence."""
    size = 8 if placement_of(model)[0].type == "cpu" else 64
    classes = []
    with ThreadPoolExecutor() as pool:
        for first in range(0, len(files), size):
            pixels = torch.stack(list(pool.map(read, files[first : first + size])))
            logits = logits_for(model, pixels, defense, ids[first : first + size])
            classes += logits.argmax(1).tolist()
            if advance:
                advance(len(pixels))
    return torch.tensor(classes)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default, NVIDIA GPUs round float32 convolutions to 10 bits."""
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
