"""Image files to 8-bit tensors, and back."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT
from torch import Tensor

from lpaa.errors import InputError, first_line, require_choice

FITS = ("crop", "stretch")
MOST_PIXELS = 150_000_000
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Whatever its name, a file gets no other decoder: some start programs of their own.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
"""By EXIF orientation, what brings an image upright."""


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"it has over {MOST_PIXELS // 10**6} megapixels, which is the limit"
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(too_large)
            if image.mode == "F":
                raise ValueError("its pixels are floats, whose range is not known")
            if image.format == "TIFF" and (image.mode == "I" or _is_signed(image)):
                raise ValueError("its pixels are signed or of 32 bits, so their range is not known")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = too_large if isinstance(error, Image.DecompressionBombError) else first_line(error)
        raise InputError(
            f"Cannot read the image {path}: {cause}. Replace it, or leave it out."
        ) from error


def _is_signed(tiff: Image.Image) -> bool:
    return 2 in getattr(tiff, "tag_v2", {}).get(SAMPLEFORMAT, ())


def image_size(path: Path) -> tuple[int, int]:
    """Its upright height and width."""
    with _opened(path) as image:
        is_on_its_side = _orientation(image) in (5, 6, 7, 8)
        return image.size if is_on_its_side else image.size[::-1]


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns it by itself
        return 1
    try:
        # A PNG's own `getexif` would decode the pixels, in case the tag comes after them.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged tags fail in many ways, and viewers pass over them
        return 1


def check_image(path: Path) -> None:
    """Find a file that was cut short, without the time to decode it in full."""
    with _opened(path) as image:
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))
            image.load()


@dataclass(frozen=True)
class Reader:
    """Gives upright (C, H, W) uint8 pixels, brought to `size` (height, width) if there is one.

    `crop` scales the image to cover `size` and keeps its centre. Without a channel for it,
    transparency is dropped.
    """

    size: tuple[int, int] | None = None
    fit: str = "crop"
    channels: int = 3

    def __post_init__(self) -> None:
        require_choice("fit", self.fit, FITS)

    def __call__(self, path: Path) -> Tensor:
        with _opened(path) as image:
            image.load()  # a PNG's tags may follow its pixels
            # Not `exif_transpose`, which writes all the tags again, and fails on a mistyped one.
            turn = _TURNS.get(_orientation(image))
            if image.mode.startswith("I"):
                image = _in_8_bits(image)
            if turn is not None:
                image = image.transpose(turn)
            if self.channels % 2:
                image.info.pop("transparency", None)
            image = image.convert(_MODES[self.channels])
        if self.size is not None and image.size != self.size[::-1]:
            resize = ImageOps.fit if self.fit == "crop" else Image.Image.resize
            image = resize(image, self.size[::-1], Image.Resampling.BICUBIC)
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """`convert` would clip, and Pillow leaves a 16-bit TIFF whose 0 is white as it is."""
    tags = getattr(grey, "tag_v2", {})
    levels = (np.array(grey) / 257).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(~levels if tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else levels)


def read_image(path: Path, size: tuple[int, int] | None = None, fit: str = "crop") -> Tensor:
    return Reader(size, fit)(path)


def encode_png(pixels: Tensor) -> bytes:
    """Pixels alone: no EXIF, GPS or other data of the source comes along."""
    file, array = io.BytesIO(), pixels.permute(1, 2, 0).squeeze(2).numpy()
    # Adversarial noise hardly compresses, so more effort would only cost time.
    Image.fromarray(array).save(file, "PNG", compress_level=1)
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
