"""Success on four unseen models: is a fast path as strong as the exact one?"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import lpaa
from benchmarks.speed import MODELS
from lpaa.bench.predict import predict
from lpaa.bench.statistics import mean_rate
from lpaa.data.dataset import Dataset
from lpaa.data.run_folder import RunFolder
from lpaa.engine import paths
from lpaa.models.inspected import Inspected

TARGETS = ("ResNet-18", "ResNeXt-50", "ViT-B", "Swin-T")
_load = cache(lpaa.load_model)

Runs = list[RunFolder]
"""One attack's, with a seed each."""


def default_paths(device: torch.device) -> list[str]:
    """The exact path, and each path that rounds and that `auto` can end on."""
    if device.type == "cuda":
        return ["fp32", "bf16"]
    first = "int8-mixed" if paths._cpu_has_vnni() else "int8"
    others = ["bf16-int8", "bf16"] if paths._cpu_has_bf16() else ["int8-late", "int8-backward"]
    return ["fp32", first, *others]


def make_run(
    attack: lpaa.Attack,
    precision: str,
    data: Dataset,
    device: torch.device,
    work: Path,
    surrogates: tuple[str, ...] = (MODELS["ResNet-50"],),
) -> RunFolder:
    out = work / f"{attack.name}-seed{attack.seed}-{len(data)}-{device.type}-{precision}"
    models = [_load(name, device) for name in surrogates]
    return RunFolder(lpaa.run_attack(attack, models, data, out, precision=precision, progress=True))


def _targets(run: RunFolder) -> list[str]:
    surrogates = {each["name"] for each in run.manifest()["settings"]["surrogates"]}
    return [label for label in TARGETS if MODELS[label] not in surrogates]


@cache
def _predictions(target: str, files: tuple[Path, ...], device: torch.device) -> NDArray[np.int64]:
    model = Inspected(_load(MODELS[target], device), (224, 224))
    with model.tuned_for(len(files)):
        return predict(model, files).classes


def outcomes(run: RunFolder, clean: RunFolder, device: torch.device) -> tuple[NDArray, NDArray]:
    """(targets, images): which were fooled, and which were right when clean."""
    images = [image for chunk in run.chunks() for image in chunk.images]
    labels = np.array([image.label for image in images])
    adversarial, original = (
        np.stack(
            [_predictions(t, tuple(file(i.id) for i in images), device) for t in _targets(run)]
        )
        for file in (run.adversarial_file, clean.clean_file)
    )
    if run.manifest()["settings"]["attack"]["objective"]["targeted"]:
        return adversarial == np.array([image.target for image in images]), original == labels
    return adversarial != labels, original == labels


def _pooled(runs: Runs, clean: RunFolder, device: torch.device) -> NDArray:
    """(2, seeds × targets, images)"""
    return np.concatenate([outcomes(run, clean, device) for run in runs], 1)


def rates(runs: Runs, clean: RunFolder, device: torch.device) -> dict[str, Any]:
    (fooled, correct), manifest = _pooled(runs, clean, device), runs[0].manifest()
    mean, interval = mean_rate(fooled, correct)
    sums = (each.sum(1).reshape(len(runs), -1).sum(0) for each in (fooled & correct, correct))
    counts = zip(_targets(runs[0]), *(each.tolist() for each in sums), strict=True)
    return {
        "path": manifest["precision"],
        "images": manifest["images"],
        "gradients": manifest["gradients_per_image"],
        "mean": round(mean, 4),
        "interval": [round(bound, 4) for bound in interval],
        "targets": {name: [hits, total] for name, hits, total in counts},
    }


def compare(runs: Runs, exact: Runs, clean: RunFolder, device: torch.device) -> dict[str, Any]:
    """The paired difference in mean success, and a one-sided sign-flip test for a loss."""
    (fooled, correct), (reference, _) = (_pooled(each, clean, device) for each in (runs, exact))
    weights = correct / correct.sum(1, keepdims=True) / len(correct)
    by_image = ((fooled.astype(int) - reference) * weights).sum(0)
    generator, shape = np.random.default_rng(0), (10_000, len(by_image))
    resampled = generator.choice(by_image, shape).sum(1)
    flipped = generator.choice([-1, 1], shape) @ by_image
    return rates(runs, clean, device) | {
        "difference": round(float(by_image.sum()), 4),
        "difference_interval": np.quantile(resampled, [0.025, 0.975]).round(4).tolist(),
        "p_loss": round(float((flipped <= by_image.sum() + 1e-12).mean()), 3),
    }
