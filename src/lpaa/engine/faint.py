"""A sure model's gradient is fainter than integer layers or bfloat16 can hold."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lpaa.engine.surrogate import Evaluation, Objective, differentiate

_LIFT = 2.0**64  # a power of two rounds nothing


def differentiate_lifted(
    objective: Objective, models: Sequence[nn.Module], points: Tensor, labels: Tensor
) -> Evaluation:
    """Rows of a faint loss are scaled up for the backward pass, and down again after it."""
    drops: list[Tensor] = []

    def lifted(models: Sequence[nn.Module], points: Tensor, labels: Tensor) -> Tensor:
        loss = objective(models, points, labels)
        is_faint = loss.detach().abs() < 1 / _LIFT
        drops.append(torch.where(is_faint, 1 / _LIFT, 1.0).float())
        return loss * torch.where(is_faint, _LIFT, 1.0).float()

    loss, gradient = differentiate(lifted, models, points, labels)
    return Evaluation(loss * drops[0], gradient * drops[0].view(-1, 1, 1, 1))
