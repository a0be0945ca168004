"""The objective decides what is climbed, and how it is differentiated."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpaa.attacks.derivatives import Derivative
from lpaa.attacks.part import require_parts
from lpaa.engine.outputs import logits_of
from lpaa.errors import InputError, require_choice, require_number, require_switch


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Cross-entropy, or with `loss="logit"` minus the label's logit. Targeted, it is negated.

    `margin` is the log-sum-exp of the other logits less the label's. Its gradient points where
    cross-entropy's does, but does not vanish when the model is sure.

    An ensemble averages its members' `logits` or their `loss`, by `weights` if they are given.
    """

    targeted: bool = False
    loss: Literal["cross-entropy", "logit", "margin"] = "cross-entropy"
    ensemble: Literal["logits", "loss"] = "logits"
    weights: tuple[float, ...] | None = None
    derivatives: tuple[Derivative, ...] = ()

    def __post_init__(self) -> None:
        require_switch("targeted", self.targeted)
        require_choice("loss", self.loss, ("cross-entropy", "logit", "margin"))
        require_choice("ensemble", self.ensemble, ("logits", "loss"))
        require_parts("derivatives", self.derivatives, Derivative)
        if self.weights is not None:
            if not isinstance(self.weights, list | tuple):
                raise InputError("weights are one number per surrogate, such as 0.7,0.3.")
            for weight in self.weights:
                require_number("A weight", weight)
            if not sum(self.weights):
                raise InputError("weights must not all be 0.")
            object.__setattr__(self, "weights", tuple(self.weights))

    def __hash__(self) -> int:
        return hash((self.targeted, self.loss, *map(_hash_or_id, self.derivatives)))

    def __call__(self, models: Sequence[nn.Module], points: Tensor, labels: Tensor) -> Tensor:
        """Return one loss per point."""
        with ExitStack() as stack:
            for derivative in self.derivatives:
                stack.enter_context(derivative(models))
            members = [logits_of(model(points)).to(labels.device) for model in models]
        # A sure model's gradient would underflow in 16 bits.
        members = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in members]
        if self.ensemble == "logits":
            loss = self._loss(self._average(members), labels)
        else:
            loss = self._average([self._loss(logits, labels) for logits in members])
        return -loss if self.targeted else loss

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        minus_own = F.nll_loss(logits, labels, reduction="none")
        if self.loss == "logit":
            return minus_own
        margin = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1) + minus_own
        # PyTorch's cross-entropy rounds a sure model's p to 1, and so drops the label's gradient.
        return margin if self.loss == "margin" else -F.logsigmoid(-margin)

    def _average(self, values: list[Tensor]) -> Tensor:
        weights = self.weights or (1,) * len(values)
        if len(weights) != len(values):
            raise InputError(f"There are {len(weights)} weights for {len(values)} surrogates.")
        if len(values) == 1:
            return values[0]
        terms = [each * (w / sum(weights)) for each, w in zip(values, weights, strict=True)]
        return torch.stack(terms).sum(0)


def _hash_or_id(derivative: Derivative) -> int:
    try:
        return hash(derivative)
    except TypeError:  # a user's dataclass that is not frozen, or that holds a list
        return id(derivative)
