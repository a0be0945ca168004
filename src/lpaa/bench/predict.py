"""Predictions on image files, in full precision and with memory that does not grow."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lpaa.data.images import read_image
from lpaa.defenses import Defense
from lpaa.engine.callers_model import modules_of, placement_of, scratch_buffers
from lpaa.engine.layouts import in_usual_layout
from lpaa.engine.outputs import logits_of
from lpaa.engine.stand_in import in_float32
from lpaa.engine.state import is_out_of_memory, own_autograd_state, without_tf32
from lpaa.errors import InputError
from lpaa.models.classifier import name_of


class Predictions(NamedTuple):
    classes: NDArray[np.int64]
    confidences: NDArray[np.float64]


def read_ahead[Item, Outcome](
    read: Callable[[Item], Outcome], items: Iterable[Item], ahead: int = 16
) -> Iterator[Outcome]:
    """`map` in threads, holding at most `ahead` results."""
    with ThreadPoolExecutor(min(ahead, max(2, torch.get_num_threads()))) as pool:
        coming: deque[Future[Outcome]] = deque()
        for item in items:
            coming.append(pool.submit(read, item))
            if len(coming) > ahead:
                yield coming.popleft().result()
        yield from (each.result() for each in coming)


def logits_for(
    model: nn.Module, pixels: Tensor, defense: Defense | None = None, ids: Sequence[str] = ()
) -> Tensor:
    """The model's logits for uint8 (N, C, H, W) pixels, on the CPU."""
    with _scoring(model) as score:
        return score(pixels, defense, ids)


@contextmanager
def _scoring(model: nn.Module) -> Iterator[Callable[..., Tensor]]:
    """Enter it once for many batches, as it may take a copy."""
    device = placement_of(model)[0]
    with own_autograd_state(device), in_float32(model) as ready, without_tf32(device):
        yield partial(_logits, ready, modules_of(ready))


def _logits(
    model: nn.Module,
    modules: Sequence[nn.Module],
    pixels: Tensor,
    defense: Defense | None,
    ids: Sequence[str],
) -> Tensor:
    device, dtype = placement_of(model)
    try:
        with scratch_buffers(modules):  # so that no batch leaves anything for the next
            images = (in_usual_layout(pixels.to(device)).float() / 255).to(dtype)
            logits = defense.logits(model, images, ids) if defense else logits_of(model(images))
    except RuntimeError as error:
        if len(pixels) == 1 or not is_out_of_memory(error):
            raise
    else:
        if logits.isnan().any():
            raise InputError(f"{name_of(model)} gives NaN logits. Check its weights.")
        return logits.cpu()
    halves = slice(len(pixels) // 2), slice(len(pixels) // 2, None)
    return torch.cat([_logits(model, modules, pixels[half], defense, ids[half]) for half in halves])


def predict(
    model: nn.Module,
    files: Sequence[Path],
    read: Callable[[Path], Tensor] = read_image,
    advance: Callable[[int], None] | None = None,
    defense: Defense | None = None,
    ids: Sequence[str] = (),
) -> Predictions:
    """The top class of each file. `ids` key the random draws of a defence."""
    usual = 8 if placement_of(model)[0].type == "cpu" else 64
    classes: list[int] = []
    confidences: list[float] = []
    with _scoring(model) as score:
        for batch in _batches(read_ahead(read, files, 2 * usual), usual):
            its_ids = ids[len(classes) : len(classes) + len(batch)]
            logits = score(batch, defense, its_ids).double()
            classes += logits.argmax(1).tolist()
            confidences += logits.softmax(1).amax(1).tolist()
            if advance:
                advance(len(batch))
    return Predictions(np.array(classes, np.int64), np.array(confidences))


def _batches(images: Iterable[Tensor], usual: int) -> Iterator[Tensor]:
    """Each of one shape. `usual` is their size at 224 × 224."""
    for shape, alike in groupby(images, key=Tensor.size):
        size = min(max(usual * 224**2 // shape[1:].numel(), 1), 4 * usual)
        while batch := list(islice(alike, size)):
            yield torch.stack(batch)
