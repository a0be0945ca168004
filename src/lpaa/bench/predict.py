"""Predictions on image files, in full precision and with memory that does not grow."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn

from lpaa.data.images import read_image
from lpaa.defenses import Defense
from lpaa.engine.callers_model import borrowed, logits_of, placement_of
from lpaa.engine.state import is_out_of_memory, own_autograd_state, without_tf32
from lpaa.errors import InputError
from lpaa.models.classifier import name_of


def logits_for(
    model: nn.Module, pixels: Tensor, defense: Defense | None = None, ids: Sequence[str] = ()
) -> Tensor:
    """The model's logits for uint8 (N, C, H, W) pixels, on the CPU."""
    device, dtype = placement_of(model)
    with own_autograd_state(device), borrowed(model), without_tf32(device):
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
    classes: list[int] = []
    with ThreadPoolExecutor() as pool:
        while len(classes) < len(files):
            batch = slice(len(classes), len(classes) + size)
            pixels = torch.stack(list(pool.map(read, files[batch])))
            try:
                classes += logits_for(model, pixels, defense, ids[batch]).argmax(1).tolist()
            except RuntimeError as error:
                if len(pixels) == 1 or not is_out_of_memory(error):
                    raise
                size = len(pixels) // 2
                continue
            if advance:
                advance(len(pixels))
    return torch.tensor(classes)
