"""Attack a data set into a run folder."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from lpaa.attacks.attack import Attack
from lpaa.bench import accuracy, preflight
from lpaa.bench.job import Job, pool_of, pool_sample
from lpaa.bench.progress import progress_bar
from lpaa.bench.settings import CURE
from lpaa.data.dataset import Dataset
from lpaa.data.files import file_hash
from lpaa.data.images import FITS
from lpaa.data.layouts import load_data
from lpaa.data.run_folder import RunFolder, SavedImage
from lpaa.engine.paths import PRECISIONS
from lpaa.errors import InputError, require_choice
from lpaa.models.devices import resolve_device
from lpaa.models.loading import Models, load_models

log = logging.getLogger("lpaa")


def run_attack(
    attack: Attack,
    surrogate: Models,
    data: Dataset | str | Path,
    out: str | Path,
    *,
    size: preflight.Size = None,
    fit: str = "crop",
    only_correct: bool = False,
    force: bool = False,
    precision: str = "auto",
    batch_size: int | None = None,
    device: str = "auto",
    progress: bool = False,
) -> Path:
    """Do what `lpaa attack` does, and return the run folder. Called again, it goes on.

    `surrogate` is a name, a model, or a list of them. Models that are named go on `device`.
    """
    run = RunFolder(out)
    data = data if isinstance(data, Dataset) else load_data(data)
    require_choice("fit", fit, FITS)
    require_choice("precision", precision, PRECISIONS)
    preflight.check_attack(attack, data)
    preflight.check_present(data)
    run.check_usable(item.path for item in data)
    preflight.check_readable(item.path for item in data)

    models = load_models(surrogate, "surrogate", resolve_device(device))
    surrogates, read = preflight.surrogates_for(models, data, size, fit)
    for each in surrogates:
        data = accuracy.settled(data, each, read, force=force)
    if attack.partners_needed and attack.pool is None:
        attack = replace(attack, pool=pool_of(pool_sample(data), read))
    if only_correct:
        data = preflight.correctly_classified(data, surrogates, read, progress=progress)
    job = Job(
        attack, surrogates, read, run, planned=len(data), precision=precision, batch_size=batch_size
    )
    if attack.cost:
        preflight.check_gradients(job.engine, data, read)
    shape = read(data.items[0].path).shape
    attack.check_pool(data.labels if data.is_labelled else None, data.ids, shape)
    if attack.norm == "l2" and (levels := 255 * attack.eps / math.sqrt(shape.numel())) < 0.25:
        message = "An L2 budget is a whole image's length: %g is %.2g levels per element."
        log.warning(message, attack.eps, levels)

    with run.locked():
        job.open(data, only_correct=only_correct)
        remaining = _unfinished(run, data)
        run.save_summary(job.manifest)
        if len(remaining) < len(data):
            log.info("%d of %d images are done already.", len(data) - len(remaining), len(data))
        cost = attack.cost * len(models)
        log.info(
            "%s: %d images at %s, %d gradients each, on %s in %s. %s.",
            attack.name, len(remaining), "{}×{}".format(*read.size) if read.size else "their sizes",
            cost, job.engine.device, job.engine.precision, data.summary(),
        )  # fmt: skip
        positions, total = {id_: at for at, id_ in enumerate(data.ids)}, len(remaining) * cost
        try:
            with progress_bar(attack.name, total, show=progress and total > 0) as advance:
                job.attack_images(remaining, positions, advance)
        finally:
            run.save_summary(job.manifest)
    return run.path


def _unfinished(run: RunFolder, data: Dataset) -> Dataset:
    """The images still to do. Those that are done must be among `data`, and unchanged."""
    items = {item.id: item for item in data}

    def is_current(saved: SavedImage) -> bool:
        if (item := items.get(saved.id)) is None:
            raise InputError(f"{run.path} holds {saved.id}, which this run leaves out. {CURE}")
        if not saved.matches(file_hash(item.file), *data.classes_of(item)):
            raise InputError(
                f"{item.path} or its label has changed since it was attacked into {run.path}. "
                "Give --out a new folder."
            )
        return True

    return data.only(items.keys() - run.finished(items, is_current))
