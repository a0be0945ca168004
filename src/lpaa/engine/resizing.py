"""Models that bring any image to a size of their own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sized(nn.Module):
    """Its forward pass starts with `resized(images, self.size)`."""

    size: tuple[int, int] | None


def size_of(model: nn.Module) -> tuple[int, int] | None:
    return model.size if isinstance(model, Sized) else None


def resized(images: Tensor, size: Sequence[int] | None) -> Tensor:
    height, width = images.shape[-2:]
    if size is None or (height, width) == tuple(size):
        return images
    shrinks = height > size[0] or width > size[1]
    # The CPU has no 16-bit antialiasing.
    precise = images.to(torch.promote_types(images.dtype, torch.float32))
    return F.interpolate(precise, tuple(size), mode="bilinear", antialias=shrinks).to(images.dtype)
