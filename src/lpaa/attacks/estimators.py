"""Estimators turn the gradients at a step's probes into one direction per image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from lpaa.attacks.step import Step


class Estimator(ABC):
    @abstractmethod
    def __call__(self, step: Step) -> Tensor:
        """Return (B, C, H, W) directions, folding `step.rows(...)` as they come."""

    def probes(self, n: int) -> int:
        """Probes per image and step, given the sampler's `n`."""
        return n


@dataclass(frozen=True)
class Mean(Estimator):
    """The mean gradient over all probes and views."""

    def __call__(self, step: Step) -> Tensor:
        return step.mean_gradient(step.attack.sampler)
