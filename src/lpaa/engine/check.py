"""Compare a fast path's gradient with the model's own, on images that its trace did not see."""

import torch
from torch import Tensor

from lpaa.engine.paths import Path
from lpaa.engine.probes import probe_images
from lpaa.engine.surrogate import Surrogate, Unsupported

# Rounding turns some transformers' gradients at one image and not at the next. Three images would
# pass such a model by luck, so they settle a strict path only if they are this alike.
_ALIKE = 0.03
_MORE_TURNS = 3
_MOST_MISSES = 2

_UNCHANGED = 1 - 1e-8  # which leaves a GPU room to add in another order


def check(
    path: Path, fast: Surrogate, exact: Surrogate, like: Tensor, known: dict[int, Tensor]
) -> None:
    """`known` keeps each turn's exact gradients, for the next path."""

    def agreements(turn: int) -> Tensor:
        some, labels = _questions(like, turn)
        if turn not in known:
            singly = map(exact, some.split(1), labels.split(1))  # memory may be short
            known[turn] = torch.cat([each.gradient for each in singly])
        return agreement(fast(some, labels).gradient, known[turn])

    least, shares = path.least_agreement, agreements(0)
    share = shares.min() if path.is_strict else shares.median()
    if path.is_strict and (share < least or shares.max() - share > _ALIKE):
        for turn in range(1, 1 + _MORE_TURNS):
            if (shares < least).sum() <= _MOST_MISSES:
                shares = torch.cat([shares, agreements(turn)])
        share = shares.sort().values[_MOST_MISSES]
    if shares.isnan().any():
        raise Unsupported("its gradient, or the model's own, is zero or not a number")
    if share < least:
        raise Unsupported(
            f"its gradient agrees {share:.1%} with the model's own, and needs {least:.0%}"
        )


def still_holds(known: dict[int, Tensor], exact: Surrogate) -> bool:
    """Whether the model's own gradient is what it was in an earlier check."""
    images, labels = _questions(known[0], 0)
    return bool(agreement(exact(images[:1], labels[:1]).gradient, known[0][:1]) > _UNCHANGED)


def _questions(like: Tensor, turn: int) -> tuple[Tensor, Tensor]:
    """Three images and their labels. The first probe image is left to the trace."""
    shape = like.shape[1:]
    images = (
        probe_images(shape, 3 * _MORE_TURNS, seed=1).split(3)[turn - 1]
        if turn
        else probe_images(shape)[1:]
    )
    return images.to(like.device), torch.tensor([1, 0, 1], device=like.device)


def agreement(first: Tensor, second: Tensor) -> Tensor:
    """Per image, the cosine of two gradients of one size, and less if their sizes differ."""
    first, second = (each.flatten(1).cpu().double() for each in (first, second))
    return 2 * (first * second).sum(1) / (first.square() + second.square()).sum(1)
