"""NRP, the neural representation purifier. Attribute names are its checkpoints' keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpaa.attacks.keys import Keys
from lpaa.defenses import Defense
from lpaa.errors import InputError, require_count, require_switch
from lpaa.models.checkpoints import read_checkpoint
from lpaa.models.weights import trained

_BLOCKS = 23


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _Dense(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__(
            {f"conv{i + 1}": _conv(64 + 32 * i, 32 if i < 4 else 64) for i in range(5)}
        )

    def forward(self, h: Tensor) -> Tensor:
        *growing, last = self.values()
        features = h
        for conv in growing:
            features = torch.cat([features, F.leaky_relu(conv(features), 0.2)], 1)
        return h + 0.2 * last(features)


class _ThreeDense(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({f"RDB{i}": _Dense() for i in (1, 2, 3)})

    def forward(self, h: Tensor) -> Tensor:
        return h + 0.2 * self["RDB3"](self["RDB2"](self["RDB1"](h)))


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = _conv(64, 64), _conv(64, 64)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.conv2(self.conv1(h).relu())


def _named(**layers: nn.Module) -> nn.Module:
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network


def purifier() -> nn.Module:
    trunk = nn.Sequential(*(_ThreeDense() for _ in range(_BLOCKS)))
    return _named(conv_first=_conv(3, 64), RRDB_trunk=trunk, trunk_conv=_conv(64, 3))


def small_purifier() -> nn.Module:
    trunk = nn.Sequential(*(_Residual() for _ in range(_BLOCKS)))
    return _named(
        conv_first=_conv(3, 64), act=nn.LeakyReLU(0.1), recon_trunk=trunk, conv_last=_conv(64, 3)
    )


@dataclass(frozen=True, kw_only=True)
class NRP(Defense):
    """`dynamic` first adds Gaussian noise of deviation 0.05, clipped to ±16/255."""

    name, summary, paper = "nrp", "A trained purifier", "Naseer 2020"
    weights: str | Path | None = None
    dynamic: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require_switch("dynamic", self.dynamic)
        require_count("seed", self.seed, least=0)
        _ = self._network  # so that a bad file is refused before any scoring

    @cached_property
    def _network(self) -> nn.Module:
        if self.weights is None:
            raise InputError(
                "nrp needs its authors' weights. Get NRP.pth or NRP_resG.pth by the link at "
                "https://github.com/Muzammal-Naseer/NRP, and write nrp:weights=NRP.pth."
            )
        path = Path(str(self.weights)).expanduser()
        weights = read_checkpoint(path).weights
        return trained(small_purifier if "conv_last.weight" in weights else purifier, weights, path)

    def __call__(self, images: Tensor, ids: Sequence[str]) -> Tensor:
        if self.dynamic:
            noise = Keys.for_images(self.seed, ids, images).at(self.name).normal(*images.shape[1:])
            images = (images + (0.05 * noise).clamp(-16 / 255, 16 / 255)).clamp(0, 1)
        network = self._network.to(images.device)
        purified = network(images.float().contiguous(memory_format=torch.channels_last))
        return (purified.clamp(0, 1) * 255).round().contiguous().to(images) / 255
