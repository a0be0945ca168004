"""Attack a data set into a run folder, a chunk at a time."""

import json
import logging
import math
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lpaa
from lpaa.attacks.attack import Attack
from lpaa.attacks.pool import Pool
from lpaa.bench import preflight, resume
from lpaa.bench.progress import progress_bar
from lpaa.data.dataset import Dataset, load_data
from lpaa.data.images import FITS, budget_in_levels, read_image, to_levels
from lpaa.data.run_folder import RunFolder, SavedChunk
from lpaa.engine.engine import Engine
from lpaa.engine.paths import PRECISIONS
from lpaa.errors import InputError, require_choice, require_count
from lpaa.models.classifier import Classifier, name_of, weights_hash
from lpaa.models.loading import Models, load_model, resolve_device, resolve_models

log = logging.getLogger("lpaa")

_LARGEST_SIZE = 4096
_POOL_SIZE = 100


def run_attack(
    attack: Attack,
    surrogate: Models,
    data: Dataset | str | Path,
    out: str | Path,
    *,
    size: int | None = None,
    fit: str = "crop",
    only_correct: bool = False,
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
    _check_request(attack, data, size, fit, precision)
    run.check_usable()
    named, on = resolve_models(surrogate, "surrogate"), resolve_device(device)
    models = [load_model(each, on) if isinstance(each, str) else each for each in named]
    shape = _attacked_size(models[0], size)
    if (
        attack.norm == "l2"
        and (levels := 255 * attack.eps / math.sqrt(3 * math.prod(shape))) < 0.25
    ):
        log.warning(
            "An L2 budget is a whole image's length: %g is %.2g levels per element.",
            attack.eps,
            levels,
        )
    read = partial(read_image, size=shape, fit=fit)
    if attack.partners_needed and attack.pool is None:
        attack = replace(attack, pool=_pool_from(data, read))
    settings = {
        "attack": attack.describe(),
        "surrogates": [_describe(model) for model in models],
        "size": shape,
        "fit": fit,
        "only_correct": only_correct,
    }

    workload = len(data) * attack.cost

    def engine_for(precision: str, batch_size: int | None) -> Engine:
        return Engine(
            models,
            attack.objective,
            torch.Size((3, *shape)),
            workload=workload,
            precision=precision,
            batch_size=batch_size,
        )

    engine = engine_for(precision, batch_size)
    preflight.check_classes(data, engine.classes, targeted=attack.targeted)
    preflight.check_numbering(data, models[0], read)
    if only_correct:
        data = preflight.correctly_classified(data, models, read, progress=progress)
    attack.check_pool(data.labels, data.ids, (3, *shape))
    if attack.objective.derivatives or attack.objective.weights:
        engine.try_objective()

    with run.locked():
        manifest = run.manifest()
        if manifest is None or not run.chunks():
            manifest = _new_manifest(settings, data, engine.classes, _pins(engine, precision))
        else:
            pinned, fresh = manifest["engine"], _pins(engine, precision)
            resume.check_same_settings(
                run,
                manifest["settings"] | {"precision": pinned["precision"]},
                json.loads(json.dumps(settings))
                | {"precision": pinned["precision"] if precision == "auto" else engine.precision},
            )
            # What suited a trial of a few images, or another machine, would be slow from here on.
            outdated = any(pinned[key] != fresh[key] for key in ("precision", "device"))
            if outdated and pinned["asked_for"] == precision:
                manifest["engine"] = fresh
            elif engine.precision != "fp64":
                engine = engine_for(pinned["precision"], batch_size or pinned["batch_size"])
        remaining = resume.unfinished(run, data)
        manifest["images_planned"] = len(data)
        run.save_summary(manifest)
        if len(remaining) < len(data):
            log.info("%d of %d images are done already.", len(data) - len(remaining), len(data))
        log.info(
            "%s: %d images at %d×%d, %d gradients each, on %s in %s. %s counts classes from %d.",
            attack.name, len(remaining), *shape, attack.cost * len(models), engine.device,
            engine.precision, data.label_file.name, data.label_base,
        )  # fmt: skip
        size = manifest["engine"]["chunk_size"]
        chunks = [remaining[first : first + size] for first in range(0, len(remaining), size)]
        total = len(remaining) * attack.cost * len(models)
        try:
            with progress_bar(attack.name, total, show=progress and total > 0) as advance:
                engine.on_gradients = advance
                _attack_chunks(attack, engine, chunks, read, run)
        finally:
            run.save_summary(manifest)
    return run.path


def _check_request(
    attack: Attack, data: Dataset, size: int | None, fit: str, precision: str
) -> None:
    if not isinstance(attack, Attack):
        raise InputError(f'Pass an attack, such as lpaa.get_attack("lpaa"); got {attack!r:.60}.')
    require_choice("fit", fit, FITS)
    require_choice("precision", precision, PRECISIONS)
    if size is not None:
        require_count("size", size, most=_LARGEST_SIZE)
    if budget_in_levels(attack.eps) == 0:
        raise InputError(
            f"A budget of {attack.eps * 255:.3g}/255 cannot change an 8-bit file. "
            "Use 1/255 or more."
        )
    if not data:
        raise InputError("The data set has no images.")
    if attack.targeted:
        _ = data.targets
    preflight.check_files(data)


def _pool_from(data: Dataset, read: Callable[[Path], Tensor]) -> Pool:
    """The same images whichever part of the data set is attacked, and whatever the seed."""
    sample = data.whole().sample(_POOL_SIZE)
    try:
        with ThreadPoolExecutor() as files:
            pixels = torch.stack(list(files.map(read, [item.path for item in sample])))
    except InputError as error:
        raise InputError(
            f"This attack mixes in images from all of {data.label_file}. {error}"
        ) from None
    return Pool(pixels / 255, sample.labels, sample.ids)


def _attacked_size(model: nn.Module, size: int | None) -> tuple[int, int]:
    if size is not None:
        return size, size
    if not isinstance(model, Classifier):
        raise InputError(f"{name_of(model)} does not state its input size. Pass size=.")
    return model.size


def _describe(model: nn.Module) -> dict[str, Any]:
    description: dict[str, Any] = {"name": name_of(model), "weights_sha256": weights_hash(model)}
    if isinstance(model, Classifier):
        mean, std = ([round(v, 6) for v in t.flatten().tolist()] for t in (model.mean, model.std))
        description |= {"size": model.size, "mean": mean, "std": std}
    return description


def _pins(engine: Engine, asked_for: str) -> dict[str, Any]:
    return {
        "asked_for": asked_for,
        "precision": engine.precision,
        "device": engine.device.type,
        "batch_size": engine.batch_size,
        "chunk_size": engine.chunk_size,
        "threads": torch.get_num_threads(),
    }


def _new_manifest(
    settings: dict[str, Any], data: Dataset, classes: int, pins: dict[str, Any]
) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "timm", "pillow")}
    return {
        "format_version": None,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": settings,
        "classes": classes,
        "data": {"labels": data.label_file.name, "layout": data.layout, "base": data.label_base},
        "engine": pins,
        "versions": {"lpaa": lpaa.__version__, "python": platform.python_version()} | libraries,
    }


def _attack_chunks(
    attack: Attack,
    engine: Engine,
    chunks: list[Dataset],
    read: Callable[[Path], Tensor],
    run: RunFolder,
) -> None:
    """While one chunk is attacked, the next is read and the last is saved."""
    with ThreadPoolExecutor() as files, ThreadPoolExecutor(1) as writer:
        saving = None
        work = enumerate(_read_ahead(chunks, read, files), start=run.next_chunk_number())
        for number, (chunk, clean) in work:
            started, gradients = time.perf_counter(), engine.gradients
            labels = chunk.targets if attack.targeted else chunk.labels
            pixels = clean.to(engine.device)
            adversarial = attack.perturb(
                engine, pixels.to(engine.dtype) / 255, labels, chunk.ids, chunk.labels
            )
            levels = to_levels(adversarial, pixels, attack.eps, attack.norm).cpu()
            cost = engine.gradients - gradients, round(time.perf_counter() - started, 3)
            if saving:
                saving.result()
            record = SavedChunk([], *cost, engine.precision, str(engine.device))
            saving = writer.submit(_save, run, number, record, chunk, clean, levels)
        if saving:
            saving.result()


def _read_ahead(
    chunks: list[Dataset], read: Callable[[Path], Tensor], files: Executor
) -> Iterator[tuple[Dataset, Tensor]]:
    def start(position: int) -> Iterable[Tensor]:
        return files.map(read, [item.path for chunk in chunks[position:][:1] for item in chunk])

    coming = start(0)
    for position, chunk in enumerate(chunks):
        ready, coming = coming, start(position + 1)
        yield chunk, torch.stack(list(ready))


def _save(
    run: RunFolder, number: int, record: SavedChunk, chunk: Dataset, clean: Tensor, levels: Tensor
) -> None:
    with ThreadPoolExecutor() as files:
        list(files.map(run.save_image, chunk.ids, clean, levels))
        record.images.extend(files.map(resume.record_of, chunk))
    run.save_chunk(record, number)
