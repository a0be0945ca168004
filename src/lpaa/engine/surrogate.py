"""A surrogate is one operation: an objective's loss and input gradient at some points."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lpaa.engine.batch_norm import guard_norms
from lpaa.engine.callers_model import borrowed, private_copy
from lpaa.engine.state import without_tf32
from lpaa.errors import InputError

Objective = Callable[[Sequence[nn.Module], Tensor, Tensor], Tensor]
"""Models, points and labels to one loss per point. It must be hashable.

One that changes derivatives lists them as `derivatives`."""


def derivatives_of(objective: Objective) -> Sequence[object]:
    return getattr(objective, "derivatives", ())


class Evaluation(NamedTuple):
    loss: Tensor
    gradient: Tensor


Surrogate = Callable[[Tensor, Tensor], Evaluation]
"""Points and labels to their evaluation."""


class Unsupported(Exception):
    """A fast path cannot be built for this model, or disagrees with it."""


def differentiate(
    objective: Objective, models: Sequence[nn.Module], points: Tensor, labels: Tensor
) -> Evaluation:
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        # A copy, because some models normalise their input in place.
        loss = objective(models, points.clone(), labels)
        gradient = None
        if loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss.sum(), points, allow_unused=True)
    if gradient is None:
        raise InputError(
            "The surrogate's output has no gradient with respect to the image. "
            "Remove any no_grad, detach or NumPy step from its forward pass."
        )
    return Evaluation(loss.detach(), gradient)


class Exact:
    """The models' own code under autograd, on private copies where they can be copied."""

    def __init__(self, models: Sequence[nn.Module], objective: Objective, dtype: torch.dtype):
        self._models, self._objective, self._dtype = models, objective, dtype

    @cached_property
    def copies(self) -> list[nn.Module]:
        return [self._copy_or_itself(model) for model in self._models]

    def _copy_or_itself(self, model: nn.Module) -> nn.Module:
        try:
            return private_copy(model, self._dtype, derivatives_of(self._objective))
        except Exception:  # anything that a model holds may refuse to be copied
            return model

    def __call__(self, points: Tensor, labels: Tensor) -> Evaluation:
        with without_tf32(points.device), ExitStack() as stack:
            for model, copy in zip(self._models, self.copies, strict=True):
                if copy is model:
                    stack.enter_context(borrowed(model))
            return differentiate(self._loss, self.copies, points.contiguous(), labels)

    def _loss(self, models: Sequence[nn.Module], points: Tensor, labels: Tensor) -> Tensor:
        return guard_norms(self._objective(models, points, labels))
