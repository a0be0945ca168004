"""A network together with its own preprocessing."""

import hashlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Classifier(nn.Module):
    """Maps [0, 1] images of any size to logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        name: str,
        size: tuple[int, int],
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.network, self.name, self.size = network, name, size
        self.register_buffer("mean", torch.tensor(mean)[:, None, None])
        self.register_buffer("std", torch.tensor(std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return self.network((resized(images, self.size) - self.mean) / self.std)


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    height, width = images.shape[-2:]
    if (height, width) == tuple(size):
        return images
    shrinks = height > size[0] or width > size[1]
    # The CPU has no 16-bit antialiasing.
    precise = images.to(torch.promote_types(images.dtype, torch.float32))
    return F.interpolate(precise, tuple(size), mode="bilinear", antialias=shrinks).to(images.dtype)


def name_of(model: nn.Module) -> str:
    return model.name if isinstance(model, Classifier) else type(model).__name__


def weights_hash(model: nn.Module) -> str:
    """Identifies a model by its weights, whatever it is called, wrapped in or placed on."""
    network = model.network if isinstance(model, Classifier) else model
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
