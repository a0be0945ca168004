"""Compare a fast path's gradient with the model's own, on images that its trace did not see."""

import torch
from torch import Tensor

from lpaa.engine.paths import Path
from lpaa.engine.probes import probe_images
from lpaa.engine.surrogate import Surrogate, Unsupported

# Rounding turns some transformers' gradients at one image and not at the next. Three images would
# pass such a model by luck, so they settle a strict path only if they are this alike.
_ALIKE = 0.03
_MORE_IMAGES = 9
_MOST_MISSES = 2


def check(
    path: Path, fast: Surrogate, exact: Surrogate, images: Tensor, known: dict[int, Tensor]
) -> None:
    """`known` keeps the exact gradients for the next path."""

    def agreements(turn: int, some: Tensor) -> Tensor:
        labels = torch.arange(1, len(some) + 1, device=some.device) % 2
        if turn not in known:
            singly = map(exact, some.split(1), labels.split(1))  # memory may be short
            known[turn] = torch.cat([each.gradient for each in singly])
        return agreement(fast(some, labels).gradient, known[turn])

    least, shares = path.least_agreement, agreements(0, images)
    share = shares.min() if path.is_strict else shares.median()
    if path.is_strict and (share < least or shares.max() - share > _ALIKE):
        more = probe_images(images.shape[1:], _MORE_IMAGES, seed=1).split(len(images))
        for turn, some in enumerate(more, 1):
            if (shares < least).sum() <= _MOST_MISSES:
                shares = torch.cat([shares, agreements(turn, some.to(images.device))])
        share = shares.sort().values[_MOST_MISSES]
    if shares.isnan().any():
        raise Unsupported("its gradient, or the model's own, is zero or not a number")
    if share < least:
        raise Unsupported(
            f"its gradient agrees {share:.1%} with the model's own, and needs {least:.0%}"
        )


def agreement(first: Tensor, second: Tensor) -> Tensor:
    """Per image, the cosine of two gradients of one size, and less if their sizes differ."""
    first, second = (each.flatten(1).cpu().double() for each in (first, second))
    return 2 * (first * second).sum(1) / (first.square() + second.square()).sum(1)
