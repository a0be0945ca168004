"""Success rates of a run folder's saved files on models of the user's choice."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import nn

from lpaa.bench.predict import logits_for, predict
from lpaa.bench.progress import progress_bar
from lpaa.bench.statistics import mean_rate, wilson
from lpaa.data.images import read_image
from lpaa.data.run_folder import RunFolder, SavedImage, gradients_per_image
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier, name_of, weights_hash
from lpaa.models.loading import Models, load_model, resolve_device, resolve_models

log = logging.getLogger("lpaa")


@dataclass(frozen=True)
class Outcome:
    """What one target made of each image."""

    about: dict[str, Any]
    correct: NDArray[np.bool_]
    """Right when clean."""
    fooled: NDArray[np.bool_]


def score(
    folder: str | Path, targets: Models, *, device: str = "auto", progress: bool = False
) -> pd.DataFrame:
    """Score a run folder on each target, in float32. One row per target; rates are fractions.

    `success` counts the images that the target gets right when clean, `success_all` all images.
    The frame's `attrs` describe the run, and hold the means over the black-box targets.
    """
    summary = summarise(folder, targets, device=device, progress=progress)
    table = pd.DataFrame(summary.pop("targets"))
    table["gradients_per_image"] = summary["gradients_per_image"]
    table.attrs.update(summary)
    return table


def summarise(
    folder: str | Path, targets: Models, *, device: str = "auto", progress: bool = False
) -> dict[str, Any]:
    """The scores as plain values, which is what `lpaa score --json` prints."""
    run = RunFolder(folder)
    manifest = run.manifest()
    if manifest is None:
        raise InputError(f"{run.path} is not a run folder. Give the --out of an `lpaa attack`.")
    chunks = run.chunks()
    images = [image for chunk in chunks for image in chunk.images]
    if not images:
        raise InputError(f"{run.path} has no finished images yet. Run its attack again to go on.")
    models, on = resolve_models(targets, "target"), resolve_device(device)
    max_change = max(_change(run, image.id) for image in images)
    if len(images) < manifest["images_planned"]:
        log.warning(
            "The attack has finished %d of %d images.", len(images), manifest["images_planned"]
        )

    outcomes = []
    for each in models:  # one in memory at a time
        model = load_model(each, on) if isinstance(each, str) else each
        outcomes.append(_outcome(model, run, manifest, images, progress))
    settings = manifest["settings"]
    return {
        "attack": settings["attack"]["name"],
        "eps": settings["attack"]["eps"],
        "targeted": settings["attack"]["objective"]["targeted"],
        "surrogates": [surrogate["name"] for surrogate in settings["surrogates"]],
        "images": len(images),
        "images_planned": manifest["images_planned"],
        "gradients_per_image": gradients_per_image(chunks),
        "max_change": max_change,
        **_means([outcome for outcome in outcomes if not outcome.about["white_box"]]),
        "targets": [_rates(outcome) for outcome in outcomes],
    }


def _change(run: RunFolder, id_: str) -> int:
    clean, adversarial = read_image(run.clean_file(id_)), read_image(run.adversarial_file(id_))
    if clean.shape != adversarial.shape:
        raise InputError(f"{run.adversarial_file(id_)} and its clean image differ in size.")
    return int((adversarial.short() - clean.short()).abs().max())


def _outcome(
    model: nn.Module,
    run: RunFolder,
    manifest: dict[str, Any],
    images: Sequence[SavedImage],
    progress: bool,
) -> Outcome:
    name, settings, weights = name_of(model), manifest["settings"], weights_hash(model)
    classes = logits_for(model, read_image(run.clean_file(images[0].id))[None]).shape[1]
    if classes != manifest["classes"]:
        raise InputError(
            f"{name} has {classes} classes, but this run's labels are for {manifest['classes']}. "
            "Choose a target with the surrogate's classes."
        )
    with progress_bar(name, 2 * len(images), show=progress) as advance:
        clean, adversarial = (
            predict(model, [file(image.id) for image in images], advance=advance).numpy()
            for file in (run.clean_file, run.adversarial_file)
        )
    labels = np.array([image.label for image in images])
    if settings["attack"]["objective"]["targeted"]:
        fooled = adversarial == np.array([image.target for image in images])
    else:
        fooled = adversarial != labels
    resized = isinstance(model, Classifier) and list(model.size) != settings["size"]
    about = {
        "model": name,
        "defense": None,
        "white_box": any(weights == each["weights_sha256"] for each in settings["surrogates"]),
        "weights_sha256": weights,
        "resized_to": list(model.size) if resized else None,  # type: ignore[arg-type]
    }
    return Outcome(about, clean == labels, fooled)


def _rates(outcome: Outcome) -> dict[str, Any]:
    images, correct = len(outcome.correct), int(outcome.correct.sum())
    fooled, fooled_all = int((outcome.fooled & outcome.correct).sum()), int(outcome.fooled.sum())
    return {
        "model": outcome.about["model"],
        "clean_accuracy": correct / images,
        "success": fooled / correct if correct else None,
        "interval": wilson(fooled, correct) if correct else None,
        "success_all": fooled_all / images,
        "interval_all": wilson(fooled_all, images),
        "fooled": fooled,
        "clean_correct": correct,
        "fooled_all": fooled_all,
        "images": images,
    } | outcome.about


def _means(black_box: list[Outcome]) -> dict[str, Any]:
    mean = interval = mean_all = interval_all = None
    if black_box:
        fooled = np.stack([outcome.fooled for outcome in black_box])
        correct = np.stack([outcome.correct for outcome in black_box])
        mean_all, interval_all = mean_rate(fooled, np.ones_like(correct))
        if correct.any(1).all():
            mean, interval = mean_rate(fooled, correct)
    return {
        "mean_black_box": mean,
        "mean_interval": interval,
        "mean_black_box_all": mean_all,
        "mean_interval_all": interval_all,
    }
