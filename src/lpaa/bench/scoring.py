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
from lpaa.defenses import Defense
from lpaa.defenses.registry import get_defense
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier, name_of, weights_hash
from lpaa.models.loading import Models, load_model, resolve_device, resolve_models

log = logging.getLogger("lpaa")

Defenses = str | Defense | Sequence[str | Defense | None] | None
"""None or `"none"` is the bare target."""


@dataclass(frozen=True)
class Outcome:
    """What one target made of each image."""

    about: dict[str, Any]
    correct: NDArray[np.bool_]
    """Right when clean."""
    fooled: NDArray[np.bool_]


def score(
    folder: str | Path,
    targets: Models = (),
    *,
    defenses: Defenses = None,
    device: str = "auto",
    progress: bool = False,
) -> pd.DataFrame:
    """Score a run folder in float32. One row per target and defence; rates are fractions.

    `success` counts the images that the target gets right when clean, `success_all` all images.
    The frame's `attrs` describe the run, and hold the means over the black-box targets.
    """
    summary = summarise(folder, targets, defenses=defenses, device=device, progress=progress)
    table = pd.DataFrame(summary.pop("targets"))
    table["gradients_per_image"] = summary["gradients_per_image"]
    table.attrs.update(summary)
    return table


def summarise(
    folder: str | Path, targets: Models, *, defenses: Defenses, device: str, progress: bool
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
    for file in (file for chunk in chunks for file in run.missing_files(chunk)):
        raise InputError(f"{file} is missing. Run its attack again, which remakes it.")
    guards, on = _resolve_defenses(defenses), resolve_device(device)
    in_front = [guard for guard in guards if not (guard and guard.own_classifier)]
    models = resolve_models(targets, "target") if in_front or targets else []
    if models and not in_front:
        in_front = [None]
    largest, lengths = zip(*(_change(run, image.id) for image in images), strict=True)
    if len(images) < manifest["images_planned"]:
        log.warning(
            "The attack has finished %d of %d images.", len(images), manifest["images_planned"]
        )

    outcomes = []
    for each in models:  # one in memory at a time
        model = load_model(each, on) if isinstance(each, str) else each
        outcomes += [_outcome(model, guard, run, manifest, images, progress) for guard in in_front]
    for guard in guards:
        if guard and guard.own_classifier:
            model = guard.own_classifier.to(on)
            outcomes.append(_outcome(model, guard, run, manifest, images, progress))
    settings = manifest["settings"]
    black_box = [outcome for outcome in outcomes if not outcome.about["white_box"]]
    labels = dict.fromkeys(outcome.about["defense"] for outcome in outcomes)
    return {
        "attack": settings["attack"]["name"],
        "eps": settings["attack"]["eps"],
        "norm": settings["attack"]["norm"],
        "targeted": settings["attack"]["objective"]["targeted"],
        "surrogates": [surrogate["name"] for surrogate in settings["surrogates"]],
        "images": len(images),
        "images_planned": manifest["images_planned"],
        "gradients_per_image": gradients_per_image(chunks),
        "max_change": max(largest),
        "max_l2": max(lengths),
        **_means(black_box),
        "defenses": [
            {"defense": label} | _means([o for o in black_box if o.about["defense"] == label])
            for label in labels
        ],
        "targets": [_rates(outcome) for outcome in outcomes],
    }


def _resolve_defenses(defenses: Defenses) -> list[Defense | None]:
    given = [defenses] if isinstance(defenses, str | Defense | None) else list(defenses) or [None]
    if not all(isinstance(each, str | Defense | None) for each in given):
        raise InputError(f"A defence must be a name or an lpaa.Defense; got {given!r:.60}.")
    built = [None if d == "none" else get_defense(d) if isinstance(d, str) else d for d in given]
    return list({guard and guard.label: guard for guard in built}.values())


def _change(run: RunFolder, id_: str) -> tuple[int, float]:
    """The largest in 8-bit levels, and the L2 length in [0, 1] units."""
    clean, adversarial = read_image(run.clean_file(id_)), read_image(run.adversarial_file(id_))
    if clean.shape != adversarial.shape:
        raise InputError(f"{run.adversarial_file(id_)} and its clean image differ in size.")
    change = adversarial.double() - clean
    return int(change.abs().max()), float(change.norm()) / 255


def _outcome(
    model: nn.Module,
    defense: Defense | None,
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
    title, ids = f"{name} behind {defense.name}" if defense else name, [each.id for each in images]
    with progress_bar(title, 2 * len(images), show=progress) as advance:
        clean, adversarial = (
            predict(model, list(map(file, ids)), advance=advance, defense=defense, ids=ids).numpy()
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
        "defense": defense.label if defense else None,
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
        "defense": outcome.about["defense"],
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
