"""Logits, from whatever a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import modules_of
from lpaa.engine.squashes import Squashes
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

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        with uncompiled(), Squashes() as squashes:
            scores = scores_of(self.model(images))
        if (logits := squashes.logits_behind(scores)) is not None:
            return logits
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores, scores], 1)
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()


class Paired(nn.Module):
    """A lone image goes in twice, for a model whose `squeeze()` would take its batch axis away."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        batch = torch.cat([images, images]) if len(images) == 1 else images
        return scores_of(self.model(batch))[: len(images)]


def gives_probabilities(model: nn.Module, image: Tensor, scores: Tensor) -> bool:
    """`scores` are the model's for `image`, a batch of one image or of its copies."""
    are_percentages = scores.shape[1] > 1 and abs(float(scores[0].sum()) - 100) < 2
    whole = 100 if are_percentages else 1
    if not _within_unit(scores / whole):
        return False
    sums = [float(scores[0].sum()) / whole]
    for extreme in (image.round(), torch.zeros_like(image), torch.ones_like(image)):
        with uncompiled(), Squashes() as squashes:
            scores = scores_of(model(extreme))
        if squashes.logits_behind(scores) is not None:
            return True
        if not _within_unit(scores / whole):
            return False
        sums.append(float(scores[0].sum()) / whole)
    if scores.shape[1] > 1:
        return all(abs(each - 1) < 0.02 for each in sums)
    # A mean of sigmoids, or one outside PyTorch, shows only in its range.
    return squashes.made(scores) or runs_outside_torch(model)


def runs_outside_torch(model: nn.Module) -> bool:
    return any(getattr(module, "runs_outside_torch", False) for module in modules_of(model))


def _within_unit(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())
