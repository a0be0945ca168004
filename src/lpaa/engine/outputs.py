"""Logits, from whatever a model returns."""

from collections.abc import Mapping
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import modules_of
from lpaa.engine.mixtures import Mixtures
from lpaa.engine.squashes import Squash, Squashes
from lpaa.engine.state import uncompiled
from lpaa.errors import InputError


def scores_of(output: Any) -> Tensor:
    """The (images, outputs) tensor in a model's output."""
    scores = output
    if isinstance(output, Mapping):
        scores = output.get("logits")
    elif hasattr(output, "logits"):
        scores = output.logits
    elif isinstance(output, tuple | list) and output:
        scores = output[0]
    if not isinstance(scores, Tensor):
        got = type(output).__name__
    elif scores.is_floating_point() and scores.shape[2:].numel() == 1:
        return scores if scores.ndim == 2 else scores.reshape(scores.shape[:1].numel(), -1)
    else:
        got = f"{scores.dtype} of shape {tuple(scores.shape)}"
    raise InputError(
        "A model must return logits of shape (images, classes): alone, first in a tuple, or "
        f"under the name 'logits'. It returned {got}."
    )


def logits_of(output: Any) -> Tensor:
    """A single output is the logit of class 1 against class 0."""
    scores = scores_of(output)
    return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores


class Unsquashed(nn.Module):
    """The logits of a model that returns probabilities.

    They are the last softmax's own input where that can be had: a logarithm cannot bring back
    a probability that was rounded to 0.
    """

    def __init__(self, model: nn.Module, mixed: frozenset[Squash]) -> None:
        super().__init__()
        self.model, self.mixed = model, mixed

    def forward(self, images: Tensor) -> Tensor:
        with uncompiled(), Squashes(self.mixed) as squashes:
            scores = scores_of(self.model(images))
        if (logits := squashes.logits_behind(scores)) is not None:
            return logits
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores, scores], 1)
        if scores.shape[1] == 2:  # 1 - p is rounded to 0 long before its gradient is
            scores = scores.where(scores > 0, scores + torch.finfo(scores.dtype).eps / 4)
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()


class Paired(nn.Module):
    """A lone image goes in twice, for a model whose `squeeze()` would take its batch axis away."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        batch = torch.cat([images, images]) if len(images) == 1 else images
        return scores_of(self.model(batch))[: len(images)]


def squashes_behind(model: nn.Module, image: Tensor, scores: Tensor) -> frozenset[Squash] | None:
    """None if a model gives logits. If it gives probabilities, the squashes that it mixes.

    `scores` are the model's for `image`, a batch of one image or of its copies.
    """
    is_single = scores.shape[1] == 1
    if not is_single and (scores < 0).any():
        return None
    seen, mixed = [scores], None
    for extreme in (image.round(), torch.zeros_like(image), torch.ones_like(image)):
        with uncompiled(), Mixtures(extreme) as mixtures, Squashes() as squashes:
            seen.append(scores := scores_of(model(extreme)))
        if squashes.logits_behind(scores) is not None:
            return frozenset()
        if not all(((each >= 0) & (each <= (1 if is_single else inf))).all() for each in seen):
            return None
        mixed = mixtures.squashes_in(scores)
    # Where it cannot be seen how they were made, only their range or their sum tells.
    sums = [float(each[0].sum()) for each in seen]
    is_whole = any(all(abs(each / whole - 1) < 0.02 for each in sums) for whole in (1, 100))
    is_likely = runs_outside_torch(model) if is_single else is_whole
    return frozenset() if mixed is None and is_likely else mixed


def runs_outside_torch(model: nn.Module) -> bool:
    return any(getattr(module, "runs_outside_torch", False) for module in modules_of(model))
