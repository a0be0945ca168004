"""The four classifiers in HGD's checkpoints, as timm's networks."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpaa.models.specs import IMAGENET
from lpaa.models.weights import Weights, below, trained


class Member(NamedTuple):
    architecture: str
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    renamed: Callable[[str], str] = str
    """From a key of the checkpoint to timm's."""


_RESNEXT_LAYERS = {
    "0.0.0.0": "conv1", "0.0.0.1": "bn1", "0.0.0.3": "conv2", "0.0.0.4": "bn2",
    "0.0.1": "conv3", "0.0.2": "bn3", "0.1.0": "downsample.0", "0.1.1": "downsample.1",
}  # fmt: skip


def _resnext_key(key: str) -> str:
    if block := re.fullmatch(r"features\.([4-7])\.(\d+)\.([\d.]+)\.(\D+)", key):
        stage, number, layer, tensor = block.groups()
        return f"layer{int(stage) - 3}.{number}.{_RESNEXT_LAYERS.get(layer, layer)}.{tensor}"
    return key.replace("features.0.", "conv1.").replace("features.1.", "bn1.")


_STEM = {"1a": "3x3", "2a": "3x3", "2b": "3x3", "3b": "1x1", "4a": "3x3"}
# timm's names for each kind of block: a branch's convolutions, in order.
_BRANCHES = {
    "5b 5c 5d": ["1x1", "5x5_1 5x5_2", "3x3dbl_1 3x3dbl_2 3x3dbl_3"],
    "6a": ["3x3", "3x3dbl_1 3x3dbl_2 3x3dbl_3"],
    "6b 6c 6d 6e": ["1x1", "7x7_1 7x7_2 7x7_3", "7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5"],
    "7a": ["3x3_1 3x3_2", "7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4"],
    "7b 7c": ["1x1", "3x3_1 3x3_2a 3x3_2b", "3x3dbl_1 3x3dbl_2 3x3dbl_3a 3x3dbl_3b"],
}
_INCEPTION_LAYERS = {
    f"{block}.{branch}.{position}": f"Mixed_{block}.branch{name}"
    for blocks, branches in _BRANCHES.items()
    for block in blocks.split()
    for branch, names in enumerate(branches)
    for position, name in enumerate(names.split())
}


def _inception_key(key: str) -> str:
    if stem := re.fullmatch(r"conv2d_(\d[ab])\.(.+)", key):
        return f"Conv2d_{stem[1]}_{_STEM.get(stem[1])}.{stem[2]}"
    if mixed := re.fullmatch(r"[Mm]ixed_(\w+)\.branch(\d)(?:[._](\d))?\.(.+)", key):
        block, branch, position, tensor = mixed.groups()
        if branch == "3":
            return f"Mixed_{block}.branch_pool.{tensor}"
        return f"{_INCEPTION_LAYERS.get(f'{block}.{branch}.{position or 0}', key)}.{tensor}"
    return key.replace("classif.", "fc.")


_IMAGENET, _HALVES = (IMAGENET["mean"], IMAGENET["std"]), ((0.5,) * 3, (0.5,) * 3)
MEMBERS = {
    "denoise_res_015.ckpt": Member("resnet152", 1000, *_IMAGENET),
    "denoise_inres_014.ckpt": Member("inception_resnet_v2", 1001, *_HALVES),
    "denoise_incepv3_012.ckpt": Member("inception_v3", 1001, *_HALVES, _inception_key),
    "denoise_rex_001.ckpt": Member("resnext101_64x4d", 1000, *_IMAGENET, _resnext_key),
}


def classifier_from(member: Member, weights: Weights, path: Path) -> nn.Module:
    import timm  # which takes seconds

    own = {
        member.renamed(key): tensor
        for key, tensor in below(weights, "net.").items()
        if not key.startswith("denoise.")
    }
    build = partial(timm.create_model, member.architecture, num_classes=member.classes)
    network = trained(build, own, path)
    return _PoolsWithoutPadding(network) if member.architecture == "inception_v3" else network


class _PoolsWithoutPadding(nn.Sequential):
    """timm's Inception-v3 counts the padding in its averages, and HGD's does not."""

    def forward(self, images: Tensor) -> Tensor:
        with _ExcludePadding():
            return super().forward(images)


class _ExcludePadding(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        change = {"count_include_pad": False} if func is F.avg_pool2d else {}
        return func(*args, **(kwargs or {}) | change)
