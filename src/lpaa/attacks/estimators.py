"""Estimators turn the gradients at a step's probes into one direction per image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lpaa.attacks.budget import cosine, unit
from lpaa.attacks.part import Part
from lpaa.attacks.samplers import LookAhead, Point
from lpaa.attacks.step import Rows, Step
from lpaa.attacks.views.chains import OperatorChains
from lpaa.errors import require_number, require_switch

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


class Estimator(Part, ABC):
    @abstractmethod
    def __call__(self, step: Step) -> Tensor:
        """Return (B, C, H, W) directions, folding `step.rows(...)` as they come."""

    def cost(self, attack: "Attack") -> float:
        """Gradients per image and step."""
        return attack.sampler.n * attack.gradients_per_probe


@dataclass(frozen=True)
class Mean(Estimator):
    """The mean gradient over all probes and views."""

    def __call__(self, step: Step) -> Tensor:
        return step.mean_gradient(step.attack.sampler)


@dataclass(frozen=True)
class Guess(Estimator):
    """A random direction, which asks nothing of the surrogate: the control for any attack."""

    def __call__(self, step: Step) -> Tensor:
        return step.keys.at("guess").symmetric(*step.delta.shape[1:])

    def cost(self, attack: "Attack") -> float:
        return 0


class _WithCentre(Estimator):
    def cost(self, attack: "Attack") -> float:
        return (1 + attack.sampler.n) * attack.gradients_per_probe


@dataclass(frozen=True, kw_only=True)
class VarianceTuned(_WithCentre):
    """VMI: the centre's gradient c, plus the last step's (mean over the probes) - c.

    With `look_ahead`, which makes it VNI, c is NI's. The probes stay around the point itself.
    """

    look_ahead: bool = False

    def __post_init__(self) -> None:
        require_switch("look_ahead", self.look_ahead)

    def check(self, attack: "Attack") -> None:
        if self.look_ahead:
            LookAhead().check(attack)

    def __call__(self, step: Step) -> Tensor:
        centre = step.mean_gradient(LookAhead() if self.look_ahead else Point())
        direction = centre + step.state.memory.get("variance", 0)
        step.state.memory["variance"] = step.mean_gradient(step.attack.sampler) - centre
        return direction


@dataclass(frozen=True)
class Relevance(_WithCentre):
    """GRA: s * c + (1 - s) * a, with c the centre's gradient, a the probes', and s their cosine."""

    def __call__(self, step: Step) -> Tensor:
        centre, around = step.mean_gradient(Point()), step.mean_gradient(step.attack.sampler)
        return around.lerp(centre, cosine(centre, around))


@dataclass(frozen=True, kw_only=True)
class PenalisedNorm(Estimator):
    """PGN: the mean of (1 - balance) * a + balance * g(p - alpha * unit(a)), where a = g(p)."""

    balance: float = 0.5

    def __post_init__(self) -> None:
        require_number("balance", self.balance, most=1)

    def cost(self, attack: "Attack") -> float:
        return 2 * super().cost(attack)

    def __call__(self, step: Step) -> Tensor:
        def both(rows: Rows, points: Tensor) -> Tensor:
            first = rows.gradient(points)
            second = rows.gradient(points.sub(unit(first), alpha=step.attack.step_size))
            return first.lerp_(second, self.balance)

        return step.mean_gradient(step.attack.sampler, both)


@dataclass(frozen=True, kw_only=True)
class Flatness(Estimator):
    """MEF: the mean of a_i = g(p_i + offset * eps * h_i); then h_i = unit(a_i) - inner_decay * h_i.

    It keeps an h per probe, so its memory grows with n.
    """

    offset: float = 0.15
    inner_decay: float = 0.9

    def __post_init__(self) -> None:
        require_number("offset", self.offset)
        require_number("inner_decay", self.inner_decay)

    def __call__(self, step: Step) -> Tensor:
        sampler, memory = step.attack.sampler, step.state.memory
        zero = torch.zeros_like(step.delta)
        offsets = [memory.get(f"flatness {i}", zero) for i in range(sampler.n)]
        gradients = [torch.zeros_like(step.delta) for _ in offsets]
        for rows in step.rows(sampler):
            moved = torch.stack([offsets[sample][rows.index] for sample in rows.samples])
            points = moved.mul_(self.offset * step.attack.eps).add_(sampler(rows))
            found = sampler.pull_back(rows, rows.gradient(points))
            for sample, gradient in zip(rows.samples, found, strict=True):
                gradients[sample][rows.index] += gradient
        for i, (offset, gradient) in enumerate(zip(offsets, gradients, strict=True)):
            memory[f"flatness {i}"] = unit(gradient).sub_(offset, alpha=self.inner_decay)
        return sum(gradients, zero) / (sampler.n * step.attack.views_per_probe)


@dataclass(frozen=True)
class MeanWithCentre(Estimator):
    """OPS: the plain mean of all rows and the centre, which skips OPS's operator chains."""

    def cost(self, attack: "Attack") -> float:
        return super().cost(attack) + self._unchained(attack).gradients_per_probe

    def __call__(self, step: Step) -> Tensor:
        attack, bare = step.attack, self._unchained(step.attack)
        centre = replace(step, attack=bare).mean_gradient(Point())
        rows = attack.sampler.n * attack.views_per_probe
        share = bare.views_per_probe / (bare.views_per_probe + rows)
        return step.mean_gradient(attack.sampler).lerp_(centre, share)

    @staticmethod
    def _unchained(attack: "Attack") -> "Attack":
        views = tuple(view for view in attack.views if not isinstance(view, OperatorChains))
        return replace(attack, views=views)
