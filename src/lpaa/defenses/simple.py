"""The defences that need no weights."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from lpaa.attacks.keys import Keys
from lpaa.defenses import Defense
from lpaa.engine.layouts import in_usual_layout
from lpaa.engine.outputs import logits_of
from lpaa.engine.resizing import resized, size_of
from lpaa.errors import require_count


@dataclass(frozen=True, kw_only=True)
class BitReduction(Defense):
    name, summary, paper = "bit", "Round to fewer bits", "Xu 2018"
    bits: int = 4

    def __post_init__(self) -> None:
        require_count("bits", self.bits, most=8)

    def __call__(self, images: Tensor, ids: Sequence[str]) -> Tensor:
        levels = 2**self.bits - 1
        return (images * levels).round() / levels


@dataclass(frozen=True, kw_only=True)
class JPEG(Defense):
    name, summary, paper = "jpeg", "Compress and decode", "Guo 2018"
    quality: int = 75

    def __post_init__(self) -> None:
        require_count("quality", self.quality, most=100)

    def __call__(self, images: Tensor, ids: Sequence[str]) -> Tensor:
        if images.shape[1] not in (1, 3):
            return torch.cat([self(channel, ids) for channel in images.split(1, 1)], 1)
        decoded = []
        for pixels in (images * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy():
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=self.quality)
            decoded.append(np.atleast_3d(np.array(Image.open(file))))
        channels_first = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2)
        return in_usual_layout(channels_first).to(images) / 255


@dataclass(frozen=True, kw_only=True)
class RandomResizePad(Defense):
    """From 299 pixels to between 310 and 330, on a grey 331; other sides in proportion.

    The result may be mirrored. The probabilities of `votes` such draws are summed.
    """

    name, summary, paper = "resize-pad", "Vote over random sizes and places", "Xie 2018"
    votes: int = 30
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("votes", self.votes)
        require_count("seed", self.seed, least=0)

    def __call__(self, images: Tensor, ids: Sequence[str], vote: int = 0) -> Tensor:
        draws = Keys.for_images(self.seed, ids, images).at(self.name, vote).on_host().uniform(4)
        sides = np.array(images.shape[2:])
        canvas = np.rint(sides * 331 / 299).astype(int)
        padded = images.new_full((*images.shape[:2], *canvas), 0.5)
        for image, out, (size, mirror, *place) in zip(images, padded, draws.tolist(), strict=True):
            height, width = np.rint(sides * (310 + int(21 * size)) / 299).astype(int).tolist()
            top, left = (place * (canvas - (height, width) + 1)).astype(int).tolist()
            source = image.flip(2) if mirror < 0.5 else image
            out[:, top : top + height, left : left + width] = F.interpolate(
                source[None], (height, width), mode="nearest"
            )[0]
        return padded

    @property
    def passes(self) -> int:
        return self.votes

    def logits(self, model: nn.Module, images: Tensor, ids: Sequence[str]) -> Tensor:
        # Many models take one size only.
        size = size_of(model) or images.shape[2:]
        views = (resized(self(images, ids, vote), size) for vote in range(self.votes))
        return torch.stack([logits_of(model(view)).softmax(1) for view in views]).mean(0).log()
