"""Objectives decide what is climbed, and how it is differentiated."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpaa.attacks.derivatives import Derivative
from lpaa.engine.callers_model import logits_of
from lpaa.errors import InputError, require_switch


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """Cross-entropy of the members' mean logits; when targeted, its negative."""

    targeted: bool = False
    derivative: Derivative | None = None

    def __post_init__(self) -> None:
        require_switch("targeted", self.targeted)
        if not (self.derivative is None or callable(self.derivative)):
            raise InputError(
                f"derivative must be a part such as lpaa.SmoothReLU(); got {self.derivative!r}."
            )

    def __call__(self, models: Sequence[nn.Module], points: Tensor, labels: Tensor) -> Tensor:
        """Return one loss per point."""
        with self.derivative() if self.derivative else nullcontext():
            members = [logits_of(model(points)) for model in models]
        # Near certainty, 1 - p is lost in a 16-bit softmax.
        members = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in members]
        logits = members[0] if len(members) == 1 else torch.stack(members).mean(0)
        loss = F.cross_entropy(logits, labels, reduction="none")
        return -loss if self.targeted else loss
