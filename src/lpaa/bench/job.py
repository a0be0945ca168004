"""One attack from one surrogate or ensemble, into one run folder."""

import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

import lpaa
from lpaa.attacks.attack import Attack
from lpaa.attacks.pool import Pool
from lpaa.bench.predict import logits_for, read_ahead
from lpaa.bench.settings import check_same_settings, run_settings
from lpaa.data.dataset import Dataset
from lpaa.data.files import file_hash, write_atomically
from lpaa.data.images import Reader, encode_png, image_size, to_levels
from lpaa.data.run_folder import RunFolder, SavedChunk, SavedImage
from lpaa.engine.engine import Engine
from lpaa.engine.paths import rows_to_fill_cores
from lpaa.errors import InputError
from lpaa.models.identity import require_same_answers
from lpaa.models.inspected import Inspected

_POOL_SIZE = 100


def run_engine(
    attack: Attack,
    surrogates: Sequence[Inspected],
    read: Reader,
    shape: torch.Size,
    planned: int,
    **options: Any,
) -> Engine:
    """The engine for a run of `planned` images, which says what set-up is worth its time."""
    # A model without a size needs a set-up for each shape, which one image must repay.
    shares_set_up = read.size or all(surrogate.size for surrogate in surrogates)
    # Not by the count of images, so that a trial of a few rounds as the whole run would.
    core_rows = rows_to_fill_cores(attack.estimator.cost(attack)) if read.size else 1
    return Engine(
        [surrogate.model for surrogate in surrogates], attack.objective, shape,
        workload=attack.cost * (planned if shares_set_up else 1),
        core_rows=core_rows,
        **options,
    )  # fmt: skip


class Job:
    """`planned` is how many images the whole run has."""

    def __init__(
        self,
        attack: Attack,
        surrogates: Sequence[Inspected],
        read: Reader,
        run: RunFolder,
        *,
        planned: int,
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.attack, self.surrogates, self.read, self.run = attack, surrogates, read, run
        self._planned, self._asked_for, self._batch_size = planned, precision, batch_size
        self._shape = torch.Size((read.channels, *(read.size or surrogates[0].shape[1:])))
        self.engine = self._engine_for(self._shape, precision, batch_size)

    def _engine_for(self, shape: torch.Size, precision: str, batch_size: int | None) -> Engine:
        run = self.attack, self.surrogates, self.read, shape, self._planned
        return run_engine(*run, precision=precision, batch_size=batch_size)

    def open(self, data: Dataset, *, only_correct: bool = False) -> None:
        """Start the manifest, or take up an earlier one's choices. The caller holds the lock."""
        descriptions = [surrogate.description for surrogate in self.surrogates]
        settings = run_settings(self.attack, descriptions, self.read, data, only_correct)
        manifest, pins = self.run.manifest(), self._pins()
        if manifest is None or not any((self.run.path / "chunks").glob("[0-9]*")):
            manifest = self._new_manifest(settings, data) | {"engine": pins}
        else:
            pinned, asked_for = manifest["engine"], self._asked_for
            check_same_settings(
                self.run,
                manifest["settings"] | {"precision": pinned["precision"]},
                settings | {"precision": (pinned if asked_for == "auto" else pins)["precision"]},
            )
            for surrogate, earlier in zip(
                self.surrogates, manifest.get("fingerprints", ()), strict=False
            ):
                require_same_answers(surrogate.name, earlier, surrogate.fingerprint)
            # What suited a trial of a few images, or another machine, would be slow from here on.
            outdated = any(pinned[key] != pins[key] for key in ("precision", "device"))
            kept = pinned["precision"], self._batch_size or pinned["batch_size"]
            if outdated and pinned["asked_for"] == asked_for:
                manifest["engine"] = pins
            elif pins["precision"] != "fp64" and kept != (pins["precision"], pins["batch_size"]):
                self.engine = self._engine_for(self._shape, *kept)
        self.manifest: dict[str, Any] = manifest | {"images_planned": self._planned}

    def _pins(self) -> dict[str, Any]:
        return {
            "asked_for": self._asked_for,
            "precision": self.engine.precision,
            "device": self.engine.device.type,
            "batch_size": self.engine.batch_size,
            "chunk_size": self.engine.chunk_size,
            "threads": torch.get_num_threads(),
        }

    def _new_manifest(self, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
        return {
            "format_version": None,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "settings": settings,
            "classes": self.engine.classes,
            "fingerprints": [surrogate.fingerprint for surrogate in self.surrogates],
            "data": {
                "labels": data.source.absolute().name,
                "layout": data.layout,
                "base": data.numbering.base if data.is_labelled else None,
                "summary": data.summary(),
            },
            "versions": versions(),
        }

    def attack_images(
        self, data: Dataset, positions: Mapping[str, int], advance: Callable[[int], None] | None
    ) -> None:
        """While one chunk is attacked, the next is read and the last is saved."""
        size = self.manifest["engine"]["chunk_size"]
        chunks = (data[first : first + size] for first in range(0, len(data), size))
        with ThreadPoolExecutor(1) as writer:
            saving = None
            for chunk, clean, hashes in read_ahead(self._read_chunk, chunks, ahead=1):
                record, adversarial = self._attack_chunk(chunk, clean, hashes, advance)
                if saving:
                    saving.result()
                position = positions[chunk.ids[0]]
                saving = writer.submit(self._save, record, position, clean, adversarial)
            if saving:
                saving.result()

    def _read_chunk(self, chunk: Dataset) -> tuple[Dataset, list[Tensor], list[str]]:
        paths = [item.path for item in chunk]
        return chunk, list(read_ahead(self.read, paths)), list(map(file_hash, paths))

    def _attack_chunk(
        self,
        chunk: Dataset,
        clean: list[Tensor],
        hashes: list[str],
        advance: Callable[[int], None] | None,
    ) -> tuple[SavedChunk, list[Tensor]]:
        attack, started, gradients = self.attack, time.perf_counter(), 0
        saved, levels = {}, {}
        for rows, engine in self._by_shape(clean):
            some = replace(chunk, items=tuple(chunk.items[row] for row in rows))
            pixels = torch.stack([clean[row] for row in rows])
            truth = some.labels if some.is_labelled else self._predicted(pixels)
            labels, pixels = some.targets if attack.targeted else truth, pixels.to(engine.device)
            engine.on_gradients, before = advance, engine.gradients
            images = attack.perturb(engine, pixels.to(engine.dtype) / 255, labels, some.ids, truth)
            gradients += engine.gradients - before
            results = to_levels(images, pixels, attack.eps, attack.norm).cpu()
            for row, item, label, result in zip(rows, some, truth.tolist(), results, strict=True):
                target = some.classes_of(item)[1]
                saved[row], levels[row] = SavedImage(item.id, label, target, hashes[row]), result
        seconds, order = round(time.perf_counter() - started, 3), range(len(chunk))
        ran = engine.precision, str(engine.device)
        record = SavedChunk([saved[row] for row in order], gradients, seconds, *ran)
        return record, [levels[row] for row in order]

    def _by_shape(self, images: list[Tensor]) -> Iterator[tuple[list[int], Engine]]:
        for shape in dict.fromkeys(image.shape for image in images):
            rows = [row for row, image in enumerate(images) if image.shape == shape]
            if shape != self._shape:
                precision = self.engine.precision.replace("fp64", "auto")
                self._shape, self.engine = (
                    shape,
                    self._engine_for(shape, precision, self._batch_size),
                )
            yield rows, self.engine

    def _predicted(self, pixels: Tensor) -> Tensor:
        return torch.stack([logits_for(each, pixels) for each in self.surrogates]).sum(0).argmax(1)

    def _save(
        self, record: SavedChunk, position: int, clean: list[Tensor], adversarial: list[Tensor]
    ) -> None:
        def save(row: int) -> None:
            id_ = record.images[row].id
            write_atomically(self.run.clean_file(id_), encode_png(clean[row]))
            write_atomically(self.run.adversarial_file(id_), encode_png(adversarial[row]))

        list(read_ahead(save, range(len(clean))))
        self.run.save_chunk(record, position)


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "timm", "pillow")}
    return {"lpaa": lpaa.__version__, "python": platform.python_version()} | libraries


def pool_sample(data: Dataset) -> Dataset:
    """The same images whichever part of the data set is attacked, and whatever the seed."""
    return data.whole().sample(_POOL_SIZE)


def pool_of(sample: Dataset, read: Reader) -> Pool:
    files = [item.path for item in sample]
    try:
        if read.size is None and len(set(map(image_size, files))) > 1:
            raise InputError("They differ in size, so pass --size N.")
        pixels = torch.stack(list(read_ahead(read, files)))
    except InputError as error:
        raise InputError(
            f"This attack mixes in images from all of {sample.source}. {error}"
        ) from None
    labels = sample.labels if sample.is_labelled else None
    return Pool(pixels / 255, labels, sample.ids)
