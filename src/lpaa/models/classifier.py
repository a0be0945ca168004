"""A network together with its own preprocessing."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import placement_of
from lpaa.engine.halves import Halves, recasting
from lpaa.engine.outputs import scores_of
from lpaa.engine.resizing import Sized, resized


class Classifier(Sized):
    """Maps [0, 1] images to logits. With a `size`, it takes images of any size."""

    mean: Tensor
    std: Tensor
    class_names: Sequence[str] | None = None
    is_named = False
    """Whether lpaa loaded it for one call, and may move it between devices."""
    published = False
    """Whether the preprocessing came with the weights, and so needs no check."""
    files: tuple[Path, ...] = ()
    """All that it was loaded from. Empty if that is not known."""
    source_sha256: str | None = None
    """Of the user's file and function that built it."""
    halves: Halves = frozenset()
    """What its weights were widened from, if its code may name those dtypes."""

    def __init__(
        self,
        network: nn.Module,
        *,
        name: str,
        size: tuple[int, int] | None,
        mean: Sequence[float],
        std: Sequence[float],
        bgr: bool = False,
        background: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.name, self.size = network, name, size
        self.bgr, self.background = bgr, background
        device, dtype = placement_of(network)
        dtype = torch.promote_types(dtype, torch.float32)
        for key, values in (("mean", mean), ("std", std)):
            self.register_buffer(
                key, torch.tensor(values, dtype=dtype, device=device)[:, None, None]
            )

    def forward(self, images: Tensor) -> Tensor:
        images = resized(images, self.size)
        normalised = ((images.flip(1) if self.bgr else images) - self.mean) / self.std
        if normalised.dtype != images.dtype == placement_of(self.network)[1]:
            normalised = normalised.to(images.dtype)  # the mean is finer than half precision
        with recasting(self.halves, self.mean.dtype):
            output = self.network(normalised)
        if self.background:
            return scores_of(output)[:, 1:]
        return output if isinstance(output, Tensor) else scores_of(output)


def name_of(model: nn.Module) -> str:
    name = getattr(model, "name", None)
    return name if isinstance(model, Sized) and isinstance(name, str) else type(model).__name__
