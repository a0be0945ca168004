"""Samplers decide where to probe around the perturbation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lpaa.attacks.budget import L2, unit
from lpaa.attacks.part import Part
from lpaa.attacks.rules import momentum_of
from lpaa.attacks.step import Rows, on_device
from lpaa.errors import InputError, require_count, require_number, require_switch

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


class Sampler(Part, ABC):
    n: int = 1
    """Probes per image and step."""
    yields_to_lpa = False
    """Whether LPA's probes replace these, when the two are combined."""

    @abstractmethod
    def __call__(self, rows: Rows) -> Tensor:
        """Return the points: (S, B, C, H, W), or (B, C, H, W) if all S are the same."""

    def pull_back(self, rows: Rows, gradient: Tensor) -> Tensor:
        """Turn gradients at the points into directions for the perturbation."""
        return gradient


@dataclass(frozen=True)
class Point(Sampler):
    """The current point itself, x + delta."""

    yields_to_lpa = True

    def __call__(self, rows: Rows) -> Tensor:
        return rows.images + rows.delta


@dataclass(frozen=True)
class LookAhead(Sampler):
    """NI: x + delta + alpha * decay * m, with the momentum itself and not its sign."""

    def check(self, attack: "Attack") -> None:
        if momentum_of(attack, "A look-ahead").unit != "mean":
            raise InputError(
                f"A look-ahead is as long as the momentum, which {attack.name} does not scale. "
                "Set unit=mean."
            )

    def __call__(self, rows: Rows) -> Tensor:
        attack = rows.step.attack
        reach = attack.step_size * momentum_of(attack, "A look-ahead").decay
        return (rows.images + rows.delta).add_(rows.step.state.momentum[rows.index], alpha=reach)


@dataclass(frozen=True, kw_only=True)
class AlongDirection(Sampler):
    """EMI: n points evenly spaced within ±`reach` steps along the last step's direction."""

    n: int = 11
    reach: float = 7.0

    def __post_init__(self) -> None:
        require_count("n", self.n, least=2)
        require_number("reach", self.reach)

    def __call__(self, rows: Rows) -> Tensor:
        steps = np.linspace(-self.reach, self.reach, self.n)[rows.samples]
        factors = on_device(steps * rows.step.attack.step_size, rows.delta).view(-1, 1, 1, 1, 1)
        direction = unit(rows.step.state.direction[rows.index])
        return (factors * direction).add_(rows.images + rows.delta)


@dataclass(frozen=True, kw_only=True)
class Uniform(Sampler):
    """x + delta, plus noise that is uniform on ±radius * eps."""

    n: int = 20
    radius: float = 1.5
    yields_to_lpa = True

    def __post_init__(self) -> None:
        require_count("n", self.n)
        require_number("radius", self.radius)

    def __call__(self, rows: Rows) -> Tensor:
        noise = rows.keys.symmetric(*rows.images.shape[1:])
        return noise.mul_(self.radius * rows.step.attack.eps).add_(rows.images + rows.delta)


@dataclass(frozen=True, kw_only=True)
class NoisePool(Uniform):
    """OPS: each step takes n of an image's 6n fixed noises, n at each sixth of the radius."""

    n: int = 10
    radius: float = 3.0

    def __call__(self, rows: Rows) -> Tensor:
        step, first = rows.step, rows.samples[0]
        samples = first if first == rows.samples[-1] else rows.samples  # views share their probe
        chosen = step.keys[rows.index].at("noises").permutation(6 * self.n).T[samples]
        radii = (chosen // self.n + 1) / 6 * self.radius * step.attack.eps
        keys = step.chunk.keys[rows.index].at("noise pool").each(chosen)
        noise = keys.symmetric(*rows.images.shape[1:])
        return noise.mul_(on_device(radii, noise)[..., None, None, None]).add_(
            rows.images + rows.delta
        )


@dataclass(frozen=True, kw_only=True)
class PatchOut(Sampler):
    """Keep delta on a random `share` of the patches, and add `growth` * |delta|_2 to the loss."""

    patch: int = 16
    share: float = 130 / 196
    growth: float = 0.1

    def __post_init__(self) -> None:
        require_count("patch", self.patch)
        require_number("share", self.share, most=1)
        require_number("growth", self.growth)

    def __call__(self, rows: Rows) -> Tensor:
        return rows.images.addcmul(rows.delta, self._kept(rows))

    def pull_back(self, rows: Rows, gradient: Tensor) -> Tensor:
        growth = self.growth / rows.delta.shape[1:].numel() ** 0.5
        return (gradient * self._kept(rows)).add_(L2(1).steepest(rows.delta), alpha=growth)

    def _kept(self, rows: Rows) -> Tensor:
        y, x = (np.arange(side) // self.patch for side in rows.images.shape[2:])
        grid = int(y[-1]) + 1, int(x[-1]) + 1
        kept = rows.keys.permutation(grid[0] * grid[1]) < max(
            1, round(self.share * grid[0] * grid[1])
        )
        patches = on_device(kept.reshape(*kept.shape[:2], 1, *grid).astype(np.float64), rows.delta)
        return patches[..., on_device(y, patches), :][..., on_device(x, patches)]


@dataclass(frozen=True, kw_only=True)
class LPA(Sampler):
    """Local perturbation augmentation: random, amplified subspaces of the perturbation.

        point_i = clip(x + beta * M_i * delta, 0, 1),    i = 1..n

    Each entry of M_i is 0 with probability p, else 1. At delta = 0 every point is x, which is
    why LPAA also prepares a start. Defaults are the paper's. Two readings have switches:
    `clip=False` leaves the point unclipped, and `through_mask=True` differentiates with respect
    to delta instead of the point, which zeroes the gradient wherever M_i does.
    """

    n: int = 20
    p: float = 0.95
    beta: float = 35.0
    clip: bool = True
    through_mask: bool = False

    def __post_init__(self) -> None:
        require_count("n", self.n)
        require_number("p", self.p, most=1)
        if self.p == 1:
            raise InputError("p is the share masked out, so it must be below 1.")
        require_number("beta", self.beta)
        require_switch("clip", self.clip)
        require_switch("through_mask", self.through_mask)

    def __call__(self, rows: Rows) -> Tensor:
        amplified = self._amplified(rows)
        if self.clip:
            amplified.clamp_(0, 1)
        return torch.where(self._kept(rows), amplified, rows.images)

    def pull_back(self, rows: Rows, gradient: Tensor) -> Tensor:
        if not self.through_mask:
            return gradient
        passes = self._kept(rows)
        if self.clip:
            amplified = self._amplified(rows)
            passes &= (amplified >= 0) & (amplified <= 1)
        return gradient * passes * self.beta

    def _amplified(self, rows: Rows) -> Tensor:
        return rows.images.add(rows.delta, alpha=self.beta)

    def _kept(self, rows: Rows) -> Tensor:
        return rows.keys.bernoulli(1 - self.p, *rows.images.shape[1:])
