"""Which files a grid's images are, and the keys of their content."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lpaa.bench.grid.store import Store
from lpaa.data.files import key_of
from lpaa.data.images import Reader
from lpaa.data.run_folder import RunFolder, SavedImage

Grid = Mapping[str, Any]
"""The content of `grid.json`."""
ImageSet = Mapping[str, Any]
"""One of its `sets`."""


def _key(*texts: str) -> str:
    """With the id, since it keys a defence's random draws."""
    return hashlib.sha256("\0".join(texts).encode(errors="surrogateescape")).hexdigest()[:16]


def clean_keys(grid: Grid, image_set: ImageSet) -> list[str]:
    reading = key_of(image_set["reading"])
    return [_key(image["id"], image["sha256"], reading) for image in grid["images"]]


def reader_of(image_set: ImageSet) -> Reader:
    reading = image_set["reading"]
    return Reader(reading["size"] and tuple(reading["size"]), reading["fit"], reading["channels"])


def run_of(store: Store, image_set: ImageSet) -> RunFolder:
    return RunFolder(store.path / image_set["run"])


def finished_ids(run: RunFolder, grid: Grid, *, tidy: bool = False) -> set[str]:
    """A run may hold more images than the grid asks for. They stay."""
    planned = {image["id"]: image for image in grid["images"]}

    def is_current(saved: SavedImage) -> bool:
        image = planned.get(saved.id)
        return image is None or saved.matches(image["sha256"], image["label"], image["target"])

    return run.finished(planned, is_current, tidy=tidy).keys() & planned


def adversarial_files(store: Store, grid: Grid, image_set: ImageSet) -> dict[int, tuple[str, str]]:
    """By the image's position, the file and key of each that exists."""
    if "files" in image_set:
        found = {id_: file for id_, file in image_set["files"].items() if Path(file).is_file()}
    else:
        run = run_of(store, image_set)
        found = {id_: str(run.adversarial_file(id_)) for id_ in finished_ids(run, grid)}
    channels = str(image_set["reading"]["channels"])
    return {
        position: (file, _key(image["id"], store.memo.file_hash(file), channels))
        for position, image in enumerate(grid["images"])
        if (file := found.get(image["id"]))
    }
