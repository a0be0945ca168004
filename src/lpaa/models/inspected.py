"""A model together with what looking at it shows: its channels, classes and kind of output."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.forward import fused_forward
from lpaa.engine.layouts import in_usual_layout
from lpaa.engine.outputs import Unsquashed, logits_of, runs_outside_torch
from lpaa.engine.probes import Probed, WrongShape, probe
from lpaa.engine.resizing import Sized, resized, size_of
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier, name_of
from lpaa.models.identity import describe, fingerprint

log = logging.getLogger("lpaa")

_LUMA = (0.299, 0.587, 0.114)


class Inspected(Sized):
    """Called on [0, 1] images of any size and channel count, it gives logits.

    `size` is that of the images, for a model that has no size of its own.
    """

    def __init__(self, model: nn.Module, size: Sequence[int], *, quiet: bool = False) -> None:
        super().__init__()
        self.model, self.name, self.size = model, name_of(model), size_of(model)
        self.shape, probed = self._first_shape_taken(self.size or size)
        self.classes, self.fingerprint = probed.logits.shape[1], fingerprint(probed.logits)
        if not (
            self.is_published or probe(model, self.shape).logits.allclose(probed.logits, atol=1e-5)
        ):
            self.fingerprint = []  # it draws random numbers
        wrappers = takewhile(lambda each: each is not model, probed.model.modules())
        if Unsquashed in map(type, wrappers) and not quiet:
            log.info("%s returns probabilities. Using the logits behind them.", self.name)
        self._logits = probed.model
        self._fused: Callable[[Tensor], Tensor] | None = None

    def _first_shape_taken(self, size: Sequence[int]) -> tuple[torch.Size, Probed]:
        refusals = []
        for channels in (3, 1, 4, 2):
            shape = torch.Size((channels, *size))
            try:
                return shape, probe(self.model, shape, self.name)
            except WrongShape as refusal:
                refusals.append(refusal)
        cure = "Check its size=." if self.size else "State its input size, as in MODEL,size=32."
        raise InputError(f"{refusals[0]} {cure}") from refusals[0]

    @cached_property
    def description(self) -> dict[str, Any]:
        return describe(self.model)

    @property
    def identity(self) -> dict[str, Any]:
        return self.description | {"fingerprint": self.fingerprint}

    @property
    def is_published(self) -> bool:
        return isinstance(self.model, Classifier) and self.model.published

    @property
    def is_opaque(self) -> bool:
        return runs_outside_torch(self.model)

    @contextmanager
    def tuned_for(self, images: int) -> Iterator[None]:
        """Run on fused kernels meanwhile, if this many images repay their set-up."""
        self._fused = None if self.is_opaque else fused_forward(self._logits, self.shape, images)
        try:
            yield
        finally:
            self._fused = None

    def forward(self, images: Tensor) -> Tensor:
        images = self.fitted(images)
        if self._fused and images.shape[1:] == self.shape:
            return self._fused(images)
        return logits_of(self._logits(images))

    def fitted(self, images: Tensor) -> Tensor:
        return resized(_with_channels(images, self.shape[0]), self.size)


def _with_channels(images: Tensor, channels: int) -> Tensor:
    """Between grey, grey with alpha, RGB and RGBA, as Pillow converts them."""
    present = images.shape[1]
    if present == channels:
        return images
    colour = images[:, :3] if present > 2 else images[:, :1].expand(-1, 3, -1, -1)
    if channels < 3:
        colour = (colour * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    if channels % 2:
        return in_usual_layout(colour)
    return torch.cat([colour, torch.ones_like(images[:, :1]) if present % 2 else images[:, -1:]], 1)


def require_same_classes(name: str, classes: int, wanted: int, wanted_by: str) -> None:
    if classes != wanted:
        cure = "Choose models that share their classes."
        if abs(classes - wanted) == 1:
            cure = "If the larger has a background class first, add ,background=true to its name."
        raise InputError(f"{name} has {classes} classes, but {wanted_by} has {wanted}. {cure}")
