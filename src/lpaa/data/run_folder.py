"""The run folder: what an attack saves, and all that a score reads. See docs/run-folder.md."""

import csv
import io
import os
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lpaa.data import files
from lpaa.errors import InputError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedImage:
    id: str
    label: int
    """In a run without labels, the surrogate's prediction."""
    target: int | None
    source_sha256: str

    def matches(self, sha256: str, label: int | None, target: int | None) -> bool:
        is_same_label = label in (None, self.label)
        return (sha256, target) == (self.source_sha256, self.target) and is_same_label


@dataclass(frozen=True)
class SavedChunk:
    """The record of a finished chunk. An image counts as done only once it is in one."""

    images: list[SavedImage]
    gradients: int
    seconds: float
    precision: str
    device: str

    def only(self, images: list[SavedImage]) -> "SavedChunk":
        share = len(images) / len(self.images)
        gradients, seconds = round(share * self.gradients), round(share * self.seconds, 3)
        return replace(self, images=images, gradients=gradients, seconds=seconds)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def adversarial_file(self, id_: str) -> Path:
        return self.path / f"images/{id_}.png"

    def clean_file(self, id_: str) -> Path:
        return self.path / f"clean/{id_}.png"

    def manifest(self) -> dict[str, Any] | None:
        file = self.path / "manifest.json"
        if not file.is_file():
            return None
        manifest = files.read_json(file)
        if not isinstance(manifest, dict) or "lpaa" not in manifest.get("versions", ()):
            return None
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"A newer lpaa wrote {self.path}. Upgrade lpaa to open it.")
        return manifest

    def chunks(self) -> list[SavedChunk]:
        return list(self._chunks_by_file().values())

    def _chunks_by_file(self) -> dict[Path, SavedChunk]:
        chunks = {}
        for file in sorted((self.path / "chunks").glob("[0-9]*.json")):
            record = files.read_json(file)
            try:
                images = [SavedImage(**image) for image in record["images"]]
                chunks[file] = SavedChunk(**record | {"images": images})
            except (KeyError, TypeError):
                raise InputError(f"{file} is damaged. Delete it, and attack again.") from None
        return chunks

    def missing_files(self, image: SavedImage) -> list[Path]:
        # As text: making a Path for each of a grid's files takes longer than looking for it.
        saved = (f"{self.path}/{kind}/{image.id}.png" for kind in ("images", "clean"))
        return [Path(file) for file in saved if not _has_content(file)]

    def finished(
        self,
        planned: Container[str],
        is_current: Callable[[SavedImage], bool],
        *,
        tidy: bool = True,
    ) -> dict[str, SavedImage]:
        """By id. A chunk with a lost or outdated image is made again whole, so that runs repeat.

        `tidy` drops its record, but for the images that are not `planned`.
        """
        chunks = self._chunks_by_file()
        outdated = {
            file
            for file, chunk in chunks.items()
            for image in chunk.images
            if not is_current(image) or self.missing_files(image)
        }
        for file in outdated:
            chunk = chunks.pop(file)
            kept = [i for i in chunk.images if i.id not in planned and not self.missing_files(i)]
            if tidy and kept:
                files.write_json(file, asdict(chunk.only(kept)))
            elif tidy:
                file.unlink(missing_ok=True)
        return images_of(chunks.values())

    def check_usable(self, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are the images that will be read."""
        files.require_own_folder(self.path, self.manifest() is not None, "an lpaa run")
        files.require_outside(self.path, inputs, "this run's inputs")

    def locked(self, *, wait: bool = False) -> AbstractContextManager[None]:
        refusal = f"Another attack is writing to {self.path}. Wait for it, or choose another --out."
        return files.locked(self.path / ".lock", None if wait else refusal)

    def save_chunk(self, chunk: SavedChunk, position: int) -> None:
        """`position` is that of its first image in the data set, which keeps records in order."""
        name = f"{position:07d}-{files.key_of([image.id for image in chunk.images])[:8]}.json"
        files.write_json(self.path / "chunks" / name, asdict(chunk))

    def save_summary(self, manifest: dict[str, Any]) -> None:
        """Write the manifest and the label file, merged from the finished chunks."""
        chunks = self.chunks()
        images = images_of(chunks).values()
        totals = {
            "images": len(images),
            "gradients_per_image": gradients_per_image(chunks),
            "seconds": round(sum(chunk.seconds for chunk in chunks), 3),
            "precision": paths_taken(chunks),
        }
        files.write_json(
            self.path / "manifest.json", manifest | totals | {"format_version": FORMAT_VERSION}
        )
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["filename", "label", "targeted_label"])
        writer.writerows(
            [_as_text(f"{image.id}.png"), image.label, image.target] for image in images
        )
        content = table.getvalue().encode(errors="surrogateescape")
        files.write_atomically(self.path / "labels.csv", content)


def images_of(chunks: Iterable[SavedChunk]) -> dict[str, SavedImage]:
    return {image.id: image for chunk in chunks for image in chunk.images}


def gradients_per_image(chunks: list[SavedChunk]) -> float | None:
    images = sum(len(chunk.images) for chunk in chunks)
    if not images:
        return None
    mean = sum(chunk.gradients for chunk in chunks) / images
    return int(mean) if mean.is_integer() else mean


def paths_taken(chunks: Iterable[SavedChunk]) -> str | None:
    return "+".join(dict.fromkeys(chunk.precision for chunk in chunks)) or None


def _has_content(file: str) -> bool:
    try:
        return os.path.getsize(file) > 0  # noqa: PTH202
    except (FileNotFoundError, NotADirectoryError):
        return False


def _as_text(filename: str) -> str:
    """The same path, in a form that a spreadsheet will not run as a formula."""
    return f"./{filename}" if filename[0] in "=+-@\t\r " else filename
