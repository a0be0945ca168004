"""What parts see of one step: its images, and the rows at which they may ask for gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpaa.attacks.keys import Keys
from lpaa.engine.surrogate import Evaluation

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack
    from lpaa.attacks.loop import Chunk, State
    from lpaa.attacks.samplers import Sampler


@dataclass(frozen=True)
class Step:
    attack: "Attack"
    chunk: "Chunk"
    state: "State"
    delta: Tensor
    """The perturbation to probe around."""
    keys: Keys

    def rows(self, sampler: "Sampler") -> Iterator["Rows"]:
        """Cut image × sample × view into micro-batches."""
        copies = self.attack.views_per_probe
        keys = self.keys.at(type(sampler).__name__)
        for images, numbers in self.chunk.engine.blocks(len(self.delta), sampler.n * copies):
            samples, copy_numbers = np.divmod(np.array(numbers, np.int64), copies)
            yield Rows(self, images, samples, copy_numbers, keys[images].each(samples[:, None]))

    def mean_gradient(self, sampler: "Sampler") -> Tensor:
        """Each image's mean gradient over the sampler's probes and the attack's views."""
        total = torch.zeros_like(self.delta)
        for rows in self.rows(sampler):
            gradient = sampler.pull_back(rows, rows.evaluate(sampler(rows)).gradient)
            total[rows.index] += gradient[0] if len(gradient) == 1 else gradient.sum(0)
        count = sampler.n * self.attack.views_per_probe
        return total if count == 1 else total.div_(count)


@dataclass(frozen=True)
class Rows:
    """One micro-batch: S probes of each of B images.

    Points and gradients are (S, B, C, H, W), so per-image tensors broadcast against them.
    """

    step: Step
    index: slice
    """Which B of the step's images these are."""
    samples: NDArray[np.int64]
    """(S,) The number of each row's sample."""
    copies: NDArray[np.int64]
    """(S,) The number of each row's view of that sample."""
    keys: Keys
    """(S, B) One key per sample, shared by all its views."""

    @property
    def images(self) -> Tensor:
        return self.step.chunk.images[self.index]

    @property
    def delta(self) -> Tensor:
        return self.step.delta[self.index]

    def evaluate(
        self, points: Tensor, through: Callable[[Tensor], Tensor] | None = None
    ) -> Evaluation:
        """The loss at the points, and its gradient there, through the attack's views.

        `through` replaces the views with any differentiable map of flat (S·B, C, H, W) points.
        """
        grid = self.keys.states.shape
        flat = points.expand(*grid, *self.images.shape[1:]).flatten(0, 1)
        if through is None and not self.step.attack.views:
            loss, gradient = self.evaluate_flat(flat)
        else:
            with torch.enable_grad():
                flat = flat.detach().requires_grad_()
                viewed = (through or self.view)(flat)
            loss, outer = self.evaluate_flat(viewed)
            (gradient,) = torch.autograd.grad(viewed, flat, outer)
        return Evaluation(loss.unflatten(0, grid), gradient.unflatten(0, grid))

    def evaluate_flat(self, points: Tensor) -> Evaluation:
        """The surrogate's own answer at (S·B, C, H, W) points, with no view."""
        labels = self.step.chunk.labels[self.index].repeat(len(self.samples))
        return self.step.chunk.engine.evaluate(points.detach(), labels)

    def view(self, points: Tensor) -> Tensor:
        """Pass flat points through the attack's views. The draws are the same at every call."""
        attack = self.step.attack
        keys = self.keys.at("view").each(self.copies[:, None]).flatten()
        if attack.one_view:
            choices = math.prod(view.copies for view in attack.views)
            numbers = (keys.at("copy").on_host().uniform() * choices).long().numpy()
        else:
            numbers = self.copies.repeat(len(self.images))
        for position, view in enumerate(attack.views):
            numbers, copy = np.divmod(numbers, view.copies)
            points = view(points, Draw(keys.at(position), copy, self))
        return points


@dataclass(frozen=True)
class Draw:
    """What a view needs to transform each of its flat points in that point's own way."""

    keys: Keys
    copy: NDArray[np.int64]
    """Which of the view's `copies` each point is."""
    rows: Rows
