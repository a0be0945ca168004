"""The one loop that every attack, and every init that searches, runs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lpaa.attacks.keys import Keys
from lpaa.attacks.step import Step
from lpaa.engine.engine import Engine

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


@dataclass(frozen=True)
class Chunk:
    """Images that are attacked together, each on its own, with one label and key apiece."""

    images: Tensor
    labels: Tensor
    keys: Keys
    engine: Engine


@dataclass(frozen=True)
class Start:
    """What an init hands to the loop. Whatever it leaves out is zero."""

    delta: Tensor | None = None
    momentum: Tensor | None = None
    prior: Tensor | None = None
    """Where the first step probes instead of `delta`. The step still moves from `delta`."""


@dataclass
class State:
    """All that passes from step to step. Every tensor has the images on its first axis."""

    delta: Tensor
    momentum: Tensor
    memory: dict[str, Tensor] = field(default_factory=dict)
    """For parts that remember, under names of their own."""


def ascend(attack: "Attack", chunk: Chunk, start: Start, phase: str) -> State:
    """Take the attack's steps from `start`. `phase` keeps their draws apart from other phases'."""
    lowest = (-chunk.images).clamp_(min=-attack.eps)
    highest = (1 - chunk.images).clamp_(max=attack.eps)
    state = State(
        delta=torch.zeros_like(lowest) if start.delta is None else start.delta,
        momentum=torch.zeros_like(lowest) if start.momentum is None else start.momentum,
    )
    for index in range(attack.steps):
        centre = start.prior if index == 0 and start.prior is not None else state.delta
        direction = attack.estimator(
            Step(attack, chunk, state, centre, chunk.keys.at(phase, index))
        )
        move = attack.rule(state, direction)
        state.delta = state.delta.add(move, alpha=attack.step_size).clamp_(lowest, highest)
    return state
