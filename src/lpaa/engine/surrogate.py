"""A surrogate is one operation: an objective's loss and input gradient at some points."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lpaa.engine.batch_norm import guard_norms
from lpaa.engine.callers_model import modules_of
from lpaa.engine.layouts import in_usual_layout
from lpaa.engine.stand_in import StandIn, all_held
from lpaa.engine.state import without_cudnn, without_tf32
from lpaa.errors import InputError

Objective = Callable[[Sequence[nn.Module], Tensor, Tensor], Tensor]
"""Models, points and labels to one loss per point. It must be hashable.

One that changes derivatives lists them as `derivatives`."""


def derivatives_of(objective: Objective) -> Sequence[object]:
    return getattr(objective, "derivatives", ())


def parts_of(objective: Objective) -> Sequence[object]:
    """All that is handed the models."""
    return objective, *derivatives_of(objective)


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
        # cuDNN's recurrent layers have no backward pass in eval mode.
        with without_cudnn() if points.is_cuda and _has_recurrence(models) else nullcontext():
            # A copy, because some models normalise their input in place.
            loss = objective(models, points.clone(), labels)
        gradient = None
        if loss.requires_grad:
            # Given tensors, it would switch off a trace's modes while a user's hooks run.
            output, source = get_gradient_edge(loss), get_gradient_edge(points)
            (gradient,) = torch.autograd.grad(
                [output], [source], [torch.ones_like(loss)], allow_unused=True
            )
    if gradient is None:
        raise InputError(
            "The surrogate's output has no gradient with respect to the image. "
            "Remove any no_grad, detach or NumPy step from its forward pass."
        )
    return Evaluation(loss.detach(), gradient)


def _has_recurrence(models: Sequence[nn.Module]) -> bool:
    return any(isinstance(each, nn.RNNBase) for each in modules_of(*models))


class Exact:
    """The models' own code under autograd."""

    def __init__(self, models: Sequence[nn.Module], objective: Objective, dtype: torch.dtype):
        self._models, self._objective, self._dtype = models, objective, dtype

    @cached_property
    def stand_ins(self) -> list[StandIn]:
        return [StandIn(model, self._dtype, parts_of(self._objective)) for model in self._models]

    def __call__(self, points: Tensor, labels: Tensor) -> Evaluation:
        with without_tf32(points.device), all_held(self.stand_ins) as models:
            return differentiate(self._loss, models, in_usual_layout(points), labels)

    def _loss(self, models: Sequence[nn.Module], points: Tensor, labels: Tensor) -> Tensor:
        return guard_norms(self._objective(models, points, labels))
