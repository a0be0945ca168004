"""Image files to 8-bit tensors, and back."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lpaa.errors import InputError, first_line

FITS = ("crop", "stretch")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path}: {first_line(error)}. Replace it, or leave it out."
        ) from error


def check_header(path: Path) -> None:
    with _opened(path):
        pass


def read_image(path: Path, size: tuple[int, int] | None = None, fit: str = "crop") -> Tensor:
    """Return upright (3, H, W) uint8 pixels, brought to `size` (height, width) if it is given.

    Transparency is dropped. `crop` scales the image to cover `size` and keeps its centre.
    """
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.array(image) / 257).round().clip(0, 255).astype(np.uint8))
        image.info.pop("transparency", None)
        image = image.convert("RGB")
    if size is not None:
        resize = ImageOps.fit if fit == "crop" else Image.Image.resize
        image = resize(image, size[::-1], Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def encode_png(pixels: Tensor) -> bytes:
    file = io.BytesIO()
    # Adversarial noise hardly compresses, so more effort would only cost time.
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file, "PNG", compress_level=1)
    return file.getvalue()


def budget_in_levels(eps: float) -> int:
    return int(eps * 255 + 1e-4)  # 16 / 255 * 255 may fall just short of 16


def to_levels(adversarial: Tensor, clean: Tensor, eps: float, norm: str = "linf") -> Tensor:
    """Round [0, 1] images to 8 bits, and hold them within the budget of 8-bit `clean`."""
    budget, clean = budget_in_levels(eps), clean.to(adversarial)
    if norm == "l2":
        return (clean + _rounded_within(adversarial * 255 - clean, clean, eps * 255)).to(
            torch.uint8
        )
    return (adversarial * 255).round_().clamp_(clean - budget, clean + budget).to(torch.uint8)


def _rounded_within(change: Tensor, clean: Tensor, length: float) -> Tensor:
    """Rounding lengthens a large change and erases a small one, so bisect for a scale at which
    the rounded change is as long as it was, and no longer than `length`."""
    image = 1, 2, 3
    limit = change.square().sum(image, keepdim=True).round_().long().clamp_(max=int(length**2))
    reach = 2 / change.abs().amax(image, keepdim=True).clamp_(1e-6, 1)

    def rounded(scale: Tensor) -> Tensor:
        return (change * scale).round_().clamp_(-clean, 255 - clean)

    fits = torch.zeros_like(reach)
    for halvings in range(1, 24):
        trial = fits + reach / 2**halvings
        squares = rounded(trial).long().square_().sum(image, keepdim=True)
        fits = torch.where(squares <= limit, trial, fits)
    return rounded(fits)
