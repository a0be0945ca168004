"""Samplers decide where to probe around the perturbation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lpaa.attacks.step import Rows
from lpaa.errors import InputError, require_count, require_number, require_switch


class Sampler(ABC):
    n: int = 1
    """Probes per image and step."""

    @abstractmethod
    def __call__(self, rows: Rows) -> Tensor:
        """Return the points: (S, B, C, H, W), or (B, C, H, W) if all S are the same."""

    def pull_back(self, rows: Rows, gradient: Tensor) -> Tensor:
        """Turn gradients at the points into directions for the perturbation."""
        return gradient


@dataclass(frozen=True)
class Point(Sampler):
    """The current point itself, x + delta."""

    def __call__(self, rows: Rows) -> Tensor:
        return rows.images + rows.delta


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
