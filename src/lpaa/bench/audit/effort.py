"""How many images and gradients fit the time allowed.

Operations are counted and nothing is timed, so the same command makes the same audit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from lpaa.bench.predict import logits_for
from lpaa.bench.trial import FEWEST_TO_REFUSE
from lpaa.models.inspected import Inspected

WHITE_BOX_STEPS = 10

# A forward pass in float32 and a gradient on a fast path take about as long.
_OPERATIONS_PER_SECOND = {"cpu": 80e9, "cuda": 10e12, "mps": 1e12}
_LEAST_SECONDS = 0.001
_OPERATIONS_PER_BYTE = 80  # ResNet-50's, for a model whose operations cannot be counted
_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS = 5, 15, 100
_SET_UP_SECONDS = 45


class Effort(NamedTuple):
    images: int
    steps: int


def operations(model: Inspected) -> float:
    if model.is_opaque:
        size = sum(file.stat().st_size for file in getattr(model.model, "files", ()))
        return _OPERATIONS_PER_BYTE * size * model.shape[1:].numel() / 224**2
    with FlopCounterMode(display=False) as counter:
        logits_for(model, torch.zeros(1, *model.shape, dtype=torch.uint8, device="cpu"))
    return counter.get_total_flops()


def effort_for(
    minutes: float,
    available: int,
    device: torch.device,
    *,
    audited: float,
    audited_passes: int,
    surrogates: Sequence[float],
    budgets: int,
) -> Effort:
    """`audited` and `surrogates` are the operations of one pass."""
    rate = _OPERATIONS_PER_SECOND[device.type] * (
        torch.get_num_threads() if device.type == "cpu" else 1
    )
    fixed = audited_passes * max(audited / rate, _LEAST_SECONDS)
    step = budgets * sum(max(each / rate, _LEAST_SECONDS) for each in surrogates)
    seconds = 60 * minutes - _SET_UP_SECONDS
    images = min(max(int(seconds / (fixed + _USUAL_STEPS * step)), FEWEST_TO_REFUSE), available)
    steps = int((seconds / images - fixed) / step)
    return Effort(images, min(max(steps, _FEWEST_STEPS), _MOST_STEPS))
