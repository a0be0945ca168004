"""Rules decide how a direction moves the perturbation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor

from lpaa.attacks.budget import unit
from lpaa.attacks.loop import State
from lpaa.attacks.part import Part
from lpaa.errors import InputError, require_choice, require_number

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack

Unit = Literal["mean", "sum", "none"]


class Rule(Part, ABC):
    @abstractmethod
    def __call__(self, state: State, direction: Tensor) -> Tensor:
        """Update the state's momentum and memory, and return the move in units of alpha."""


@dataclass(frozen=True)
class Sign(Rule):
    """Move along sign(direction), remembering nothing."""

    def __call__(self, state: State, direction: Tensor) -> Tensor:
        state.momentum = direction
        return state.budget.steepest(direction)


@dataclass(frozen=True, kw_only=True)
class Momentum(Rule):
    """m = decay * m + direction / size; move along sign(m).

    The size is the `mean` or the `sum` of the direction's magnitudes, two readings of the papers'
    L1 norm that give the same sign; or, with `none`, 1.
    """

    decay: float = 1.0
    unit: Unit = "mean"

    def __post_init__(self) -> None:
        require_number("decay", self.decay)
        if self.unit is None:  # as the command line reads `none`
            object.__setattr__(self, "unit", "none")
        require_choice("unit", self.unit, get_args(Unit))

    def __call__(self, state: State, direction: Tensor) -> Tensor:
        if self.unit != "none":
            direction = unit(direction)
        if self.unit == "sum":
            direction /= direction.shape[1:].numel()
        state.momentum = direction.add(state.momentum, alpha=self.decay)
        return state.budget.steepest(state.momentum)


@dataclass(frozen=True, kw_only=True)
class ShrinkingMomentum(Momentum):
    """GRA's rule: an element's step shrinks by `shrink` each time its momentum changes sign."""

    shrink: float = 0.94

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("shrink", self.shrink, least=0.01, most=1)

    def __call__(self, state: State, direction: Tensor) -> Tensor:
        move, memory = super().__call__(state, direction), state.memory
        sign = state.momentum.sign()
        # The first step counts as a change from 0, whatever momentum an init has left.
        factor = memory.get("shrink", torch.full_like(move, 1 / self.shrink))
        factor = torch.where(sign == memory.get("sign", 0), factor, factor * self.shrink)
        memory.update(shrink=factor, sign=sign)
        return move * factor


def momentum_of(attack: "Attack", needed_by: str) -> Momentum:
    if not isinstance(attack.rule, Momentum):
        raise InputError(f"{needed_by} needs momentum, and {attack.name} keeps none.")
    return attack.rule
