"""The set of allowed perturbations, and the steepest way through it."""

from dataclasses import dataclass

import torch
from torch import Tensor

IMAGE = (-3, -2, -1)


@dataclass(frozen=True)
class LInf:
    """No element changes by more than `eps`."""

    eps: float

    def steepest(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def project(self, delta: Tensor) -> Tensor:
        return delta.clamp_(-self.eps, self.eps)


@dataclass(frozen=True)
class L2(LInf):
    """Each image's root-mean-square change is at most `eps`.

    In that unit a step of alpha is as long as a sign step of alpha, so noise radii and step
    sizes mean the same under both norms.
    """

    def steepest(self, direction: Tensor) -> Tensor:
        # Scaled first, because a raw gradient's squares can underflow.
        direction = direction / _nonzero(direction.abs().amax(IMAGE, keepdim=True))
        return direction / _nonzero(_root_mean_square(direction))

    def project(self, delta: Tensor) -> Tensor:
        return delta.mul_(self.eps / _root_mean_square(delta).clamp_(min=self.eps))


BUDGETS = {"linf": LInf, "l2": L2}


def unit(gradient: Tensor) -> Tensor:
    """Divide each image's gradient by the mean of its magnitudes. Zero stays zero."""
    return gradient / _nonzero(gradient.abs().mean(IMAGE, keepdim=True))


def cosine(first: Tensor, second: Tensor) -> Tensor:
    """Per image, and 0 beside a zero."""
    steepest = L2(1).steepest
    return (steepest(first) * steepest(second)).mean(IMAGE, keepdim=True)


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.square().mean(IMAGE, keepdim=True).sqrt_()


def _nonzero(size: Tensor) -> Tensor:
    return torch.where(size > 0, size, 1)
