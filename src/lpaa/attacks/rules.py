"""Rules decide how a direction moves the perturbation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lpaa.attacks.loop import State
from lpaa.errors import require_choice, require_number

Norm = Literal["mean", "sum"]


class Rule(ABC):
    @abstractmethod
    def __call__(self, state: State, direction: Tensor) -> Tensor:
        """Update the state's momentum and memory, and return the move in units of alpha."""


def unit(gradient: Tensor, norm: Norm = "mean") -> Tensor:
    """Divide each image's gradient by the mean (or sum) of its magnitudes. Zero stays zero."""
    total = gradient.abs().sum((-3, -2, -1), keepdim=True)
    size = total / gradient.shape[-3:].numel() if norm == "mean" else total
    return gradient / torch.where(size > 0, size, 1)


@dataclass(frozen=True)
class Sign(Rule):
    """Move along sign(direction), remembering nothing."""

    def __call__(self, state: State, direction: Tensor) -> Tensor:
        state.momentum = direction
        return direction.sign()


@dataclass(frozen=True, kw_only=True)
class Momentum(Rule):
    """m = decay * m + unit(direction); move along sign(m).

    `norm` is a reading of the papers' L1 norm. It never changes the sign, only the size of m,
    which GMIPI turns into a perturbation.
    """

    decay: float = 1.0
    norm: Norm = "mean"

    def __post_init__(self) -> None:
        require_number("decay", self.decay)
        require_choice("norm", self.norm, get_args(Norm))

    def __call__(self, state: State, direction: Tensor) -> Tensor:
        state.momentum = unit(direction, self.norm).add_(state.momentum, alpha=self.decay)
        return state.momentum.sign()
