"""Success rates of saved adversarial images on models of the user's choice."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lpaa.bench import accuracy, saved
from lpaa.bench.predict import predict, read_ahead
from lpaa.bench.progress import progress_bar
from lpaa.bench.rates import Outcome, rates
from lpaa.bench.saved import SavedSet
from lpaa.data.dataset import Dataset
from lpaa.data.images import image_size
from lpaa.data.layouts import load_data
from lpaa.data.run_folder import RunFolder
from lpaa.defenses import Defense
from lpaa.defenses.registry import Defenses, resolve_defenses
from lpaa.errors import InputError
from lpaa.models.devices import on_device, resolve_device
from lpaa.models.identity import is_same_network
from lpaa.models.inspected import Inspected, require_same_classes
from lpaa.models.loading import Models, load_models

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("lpaa")


def score(folder: str | Path, targets: Models = (), **options: Any) -> "pd.DataFrame":
    """Score saved images in float32. One row per target and defence; rates are fractions.

    `success` counts the images that the target gets right when clean, `success_all` all images.
    The frame's `attrs` describe the run, and hold the means over the black-box targets.

    Args:
        folder: A run folder or, with `clean`, images that another tool made.
        targets: Names or models.
        defenses: Names or `Defense`s, each of which goes in front of each target.
        clean: The data that the images were made from.
        surrogates, targeted, fit: For another tool's folder, how it was made.
        force: Go on although a target's clean accuracy, or a changed label, points to a mistake.
        device, progress: Where named models run, and whether to show progress.
    """
    import pandas as pd

    summary = summarise(folder, targets, **options)
    table = pd.DataFrame(summary.pop("targets"))
    table["gradients_per_image"] = summary["gradients_per_image"]
    table.attrs.update(summary)
    return table


def summarise(
    folder: str | Path,
    targets: Models,
    *,
    defenses: Defenses = None,
    clean: Dataset | str | Path | None = None,
    surrogates: Models = (),
    targeted: bool = False,
    fit: str | None = None,
    force: bool = False,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """The scores as plain values, which is what `lpaa score --json` prints."""
    on = resolve_device(device)
    images = _open(Path(folder).expanduser(), clean, surrogates, targeted, fit, on)
    count, about = len(images.data), images.about
    pairs = _pairs(targets, resolve_defenses(defenses), _first_size(images), on)
    for model in pairs:
        classes = images.classes or model.classes
        if images.data.is_labelled:
            require_same_classes(
                model.name, model.classes, classes, "this run's surrogate or first target"
            )
        with _in_use(model.model, on):
            data = accuracy.settled(images.data, model, images.read_clean, force=force)
        images = replace(images, data=data, classes=classes)
    if not force:
        images.require_recorded_labels()
    largest, lengths, sizes = zip(
        *read_ahead(lambda p: _change(images, p), images.files), strict=True
    )
    if count < about["images_planned"]:
        log.warning("The attack has finished %d of %d images.", count, about["images_planned"])

    rows: list[dict[str, Any]] = []
    outcomes, labelled = [], images.data.is_labelled
    for model, guards in pairs.items():
        with _in_use(model.model, on), model.tuned_for(2 * count * len(guards)):
            for guard in guards:
                outcomes.append(_outcome(model, guard, images, progress))
                row = {"model": model.name, "defense": guard and guard.label}
                rows.append(
                    row | rates(outcomes[-1:], labelled=labelled) | _about(model, images, sizes)
                )

    def means(*defenses: str | None) -> dict[str, Any]:
        chosen = [row["defense"] in defenses and not row["white_box"] for row in rows]
        return _means([o for o, keep in zip(outcomes, chosen, strict=True) if keep], labelled)

    labels = dict.fromkeys(row["defense"] for row in rows)
    base = images.data.numbering.base if labelled else None
    return {
        "labels": images.data.summary(),
        "label_base": base,
        **about,
        "surrogates": [surrogate["name"] for surrogate in images.surrogates],
        "images": count,
        "labelled": labelled,
        "size": list(sizes[0]) if len(set(sizes)) == 1 else "native",
        "fit": images.fit,
        "max_change": max(largest),
        "max_l2": max(lengths),
        **means(*labels),
        "defenses": [{"defense": label} | means(label) for label in labels],
        "targets": rows,
    }


def _open(
    folder: Path,
    clean: Dataset | str | Path | None,
    surrogates: Models,
    targeted: bool,
    fit: str | None,
    on: torch.device,
) -> SavedSet:
    run = RunFolder(folder)
    data = load_data(clean) if isinstance(clean, str | Path) else clean
    if manifest := run.manifest():
        if surrogates or targeted or fit:
            raise InputError(
                f"{folder} is a run folder, which records its surrogates, aim and fit. "
                "Leave out --surrogate, --targeted and --fit."
            )
        return saved.from_run(run, manifest, data)
    if data is None:
        raise InputError(
            f"{folder} is not a run folder. Give the --out of an `lpaa attack` or, for another "
            "tool's images, name their originals with --clean DATA."
        )
    images = saved.from_other_tool(folder, data, targeted=targeted, fit=fit)
    if not surrogates:
        log.warning("No --surrogate is named, so every target counts as black-box.")
        return images
    models = load_models(surrogates, "surrogate", "cpu")
    size = _first_size(images)
    return replace(images, surrogates=[_inspected(each, size, on).identity for each in models])


def _in_use(model: nn.Module, on: torch.device) -> AbstractContextManager[None]:
    return on_device(model, on if getattr(model, "is_named", False) else None)


def _inspected(model: nn.Module, size: tuple[int, int], on: torch.device) -> Inspected:
    with _in_use(model, on):
        return Inspected(model, size)


def _first_size(images: SavedSet) -> tuple[int, int]:
    return image_size(next(iter(images.files.values())))


def _pairs(
    targets: Models, guards: Sequence[Defense | None], size: tuple[int, int], on: torch.device
) -> dict[Inspected, list[Defense | None]]:
    """Each model with the defences to score it behind. All are loaded before any long work."""
    in_front = [guard for guard in guards if not (guard and guard.own_classifier)]
    models = load_models(targets, "target", "cpu") if in_front or targets else []
    pairs = {_inspected(model, size, on): in_front or [None] for model in models}
    for guard in guards:
        if guard and guard.own_classifier:
            pairs[_inspected(guard.own_classifier, size, on)] = [guard]
    return pairs


def _change(images: SavedSet, path: Path) -> tuple[int, float, torch.Size]:
    """The largest in 8-bit levels, the L2 length in [0, 1] units, and the image's size."""
    change = images.change(path).numpy()
    length = float((change * change).sum(dtype=float)) ** 0.5 / 255
    return int(abs(change).max()), length, torch.Size(change.shape[1:])


def _outcome(
    model: Inspected, defense: Defense | None, images: SavedSet, progress: bool
) -> Outcome:
    data, files = images.data, images.files
    title = f"{model.name} behind {defense.name}" if defense else model.name
    with progress_bar(title, 2 * len(data), show=progress) as advance:
        clean = predict(model, list(files), images.read_clean, advance, defense, data.ids)
        adversarial = predict(
            model, list(files.values()), images.read_adversarial, advance, defense, data.ids
        )
    labels = data.labels.numpy() if data.is_labelled else None
    wanted = data.targets.numpy() if images.about["targeted"] else None
    return Outcome.of(clean.classes, adversarial.classes, labels, wanted)


def _about(model: Inspected, images: SavedSet, sizes: Sequence[torch.Size]) -> dict[str, Any]:
    description = model.description
    return {
        "white_box": any(is_same_network(model.identity, each) for each in images.surrogates),
        "weights_sha256": description["weights_sha256"],
        "mean": description.get("mean"),
        "std": description.get("std"),
        "resized_to": list(model.size) if model.size and set(sizes) != {model.size} else None,
    }


def _means(black_box: list[Outcome], labelled: bool) -> dict[str, Any]:
    found = rates(black_box, labelled=labelled)
    return {
        "mean_black_box": found["success"],
        "mean_interval": found["interval"],
        "mean_black_box_all": found["success_all"],
        "mean_interval_all": found["interval_all"],
        "mean_prediction_changed": found["prediction_changed"],
        "mean_interval_changed": found["interval_changed"],
    }
