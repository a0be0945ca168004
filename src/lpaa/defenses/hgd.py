"""HGD, the high-level-representation guided denoiser. Attribute names are its checkpoints' keys."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpaa.defenses import Defense
from lpaa.defenses.hgd_classifiers import MEMBERS, Member, classifier_from
from lpaa.engine.outputs import logits_of
from lpaa.engine.resizing import resized, size_of
from lpaa.errors import InputError
from lpaa.models.checkpoints import read_checkpoint
from lpaa.models.classifier import Classifier
from lpaa.models.weights import Weights, below, trained

_SIZE = (299, 299)


def _stage(inputs: int, outputs: int, units: int, stride: int = 1) -> nn.Module:
    def unit(inputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU()))

    return nn.Sequential(unit(inputs, stride), *(unit(outputs, 1) for _ in range(units - 1)))


class Denoiser(nn.Module):
    """A U-Net from normalised images to normalised images."""

    def __init__(self) -> None:
        super().__init__()
        down = ((64, 128), (128, 256), (256, 256), (256, 256))
        up = ((192, 64, 2), (384, 128, 3), (512, 256, 3), (512, 256, 3))
        self.fwd = nn.ModuleList([_stage(3, 64, 2), *(_stage(*widths, 3, 2) for widths in down)])
        self.back = nn.ModuleList([_stage(*stage) for stage in up])
        self.final = nn.Conv2d(64, 3, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        outputs = [images]
        for stage in self.fwd:
            outputs.append(stage(outputs[-1]))
        h = outputs.pop()
        for stage in reversed(self.back):
            skip = outputs.pop()
            # The authors' PyTorch 0.2 aligned corners.
            h = F.interpolate(h, skip.shape[2:], mode="bilinear", align_corners=True)
            h = stage(torch.cat([h, skip], 1))
        return images + self.final(h)


def _denoiser(weights: Weights, path: Path) -> nn.Module:
    own = below(weights, "net.denoise.0.") or below(weights, "net.denoise.")
    return trained(Denoiser, own, path)


def _with_preprocessing(network: nn.Module, member: Member) -> Classifier:
    return Classifier(network, name="hgd", size=_SIZE, mean=member.mean, std=member.std)


class _Ensemble(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        # Two of the four have a background class first.
        return torch.stack([pair(images)[:, -1000:] for pair in self]).sum(0)


@dataclass(frozen=True, kw_only=True)
class HGD(Defense):
    """`weights` is one checkpoint, whose denoiser goes in front of each target, or their folder.

    The folder gives the published HGD: four denoisers, each with a classifier of its own.
    """

    name, summary, paper = "hgd", "Trained denoisers", "Liao 2018"
    weights: str | Path | None = None

    def __post_init__(self) -> None:
        _ = self.own_classifier or self._front  # so that a bad file is refused before any scoring

    @property
    def _path(self) -> Path:
        if self.weights is None:
            raise InputError(
                f"hgd needs its authors' weights. Get {', '.join(MEMBERS)} by the link at "
                "https://github.com/lfz/Guided-Denoise, and write hgd:weights=THEIR_FOLDER."
            )
        return Path(str(self.weights)).expanduser()

    @cached_property
    def own_classifier(self) -> nn.Module | None:
        if not self._path.is_dir():
            return None
        pairs = []
        for file, member in MEMBERS.items():
            weights = read_checkpoint(path := self._path / file).weights
            pair = nn.Sequential(_denoiser(weights, path), classifier_from(member, weights, path))
            pairs.append(_with_preprocessing(pair, member))
        model = Classifier(_Ensemble(pairs), name="hgd", size=_SIZE, mean=[0.0], std=[1.0])
        model.is_named = model.published = True
        return model

    @cached_property
    def _front(self) -> Classifier:
        weights = read_checkpoint(self._path).weights
        denoiser = _denoiser(weights, self._path)
        if self._path.name not in MEMBERS:
            raise InputError(
                f"The name of {self._path} says how its images are normalised. "
                f"Give it back its own, one of: {', '.join(MEMBERS)}."
            )
        return _with_preprocessing(denoiser, MEMBERS[self._path.name])

    def __call__(self, images: Tensor, ids: Sequence[str]) -> Tensor:
        if self.own_classifier:
            return images
        front = self._front.to(images.device)
        return (front(images.float()) * front.std + front.mean).to(images)  # HGD does not clip

    def logits(self, model: nn.Module, images: Tensor, ids: Sequence[str]) -> Tensor:
        size = size_of(model) or images.shape[2:]
        return logits_of(model(resized(self(images, ids), size)))
