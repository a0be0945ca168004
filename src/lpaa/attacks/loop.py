"""The one loop that every attack, and every init that searches, runs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lpaa.attacks.budget import BUDGETS, LInf
from lpaa.attacks.keys import Keys
from lpaa.attacks.part import Part, per_image
from lpaa.attacks.pool import Partners
from lpaa.attacks.step import Step
from lpaa.engine.engine import Engine
from lpaa.errors import InputError

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


@dataclass(frozen=True)
class Chunk:
    """Images that are attacked together, each on its own, with one label and key apiece."""

    images: Tensor
    labels: Tensor
    keys: Keys
    engine: Engine
    partners: Partners | None = None

    def __getitem__(self, some: slice) -> "Chunk":
        partners = self.partners and replace(self.partners, allowed=self.partners.allowed[some])
        return Chunk(self.images[some], self.labels[some], self.keys[some], self.engine, partners)

    @cached_property
    def room(self) -> tuple[Tensor, Tensor]:
        """The least and greatest changes that keep the images within [0, 1]."""
        return -self.images, 1 - self.images


@dataclass(frozen=True)
class Start:
    """What an init hands to the loop. Whatever it leaves out is zero."""

    delta: Tensor | None = None
    momentum: Tensor | None = None
    prior: Tensor | None = None
    """Where the first step probes instead of `delta`. The step still moves from `delta`."""


def start_from(init: Part, start: object, images: Tensor) -> Start:
    """What an init returned, with a tensor for each image."""
    if not isinstance(start, Start):
        raise InputError(
            f"{type(init).__name__} must give an lpaa.Start; got {type(start).__name__}."
        )
    given = {name: each for name, each in vars(start).items() if each is not None}
    return Start(**{name: per_image(init, given[name], images, may_share=True) for name in given})


@dataclass
class State:
    """All that passes from step to step. Tensors are (B, C, H, W)."""

    budget: LInf
    delta: Tensor
    momentum: Tensor
    direction: Tensor
    """The last step's."""
    memory: dict[str, Tensor] = field(default_factory=dict)
    """For parts that remember, under names of their own. Images must not share an entry's rows."""


def ascend(attack: "Attack", chunk: Chunk, start: Start, phase: str) -> State:
    """Take the attack's steps from `start`. `phase` keeps their draws apart from other phases'."""
    budget, zero = BUDGETS[attack.norm](attack.eps), torch.zeros_like(chunk.images)
    delta, momentum = (zero if each is None else each for each in (start.delta, start.momentum))
    state = State(budget, delta.clone(), momentum.clone(), direction=zero)
    for index in range(attack.steps):
        centre = start.prior if index == 0 and start.prior is not None else state.delta
        step = Step(attack, chunk, state, centre, chunk.keys.at(phase, index))
        state.direction = per_image(attack.estimator, attack.estimator(step), chunk.images)
        with chunk.engine.arithmetic():
            for smooth in attack.filters:
                state.direction = per_image(smooth, smooth(state.direction), chunk.images)
        move = per_image(attack.rule, attack.rule(state, state.direction), chunk.images)
        state.delta = project(attack, chunk, state.delta.add(move, alpha=attack.step_size))
    return state


def project(attack: "Attack", chunk: Chunk, delta: Tensor) -> Tensor:
    """Bring delta within the budget, and the image within [0, 1], in place."""
    return BUDGETS[attack.norm](attack.eps).project(delta).clamp_(*chunk.room)
