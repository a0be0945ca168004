"""The run folder: what an attack saves, and all that a score reads. See docs/run-folder.md."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from lpaa.data.files import write_atomically, write_json
from lpaa.data.images import encode_png
from lpaa.errors import InputError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedImage:
    id: str
    label: int
    target: int | None
    source_sha256: str


@dataclass(frozen=True)
class SavedChunk:
    """The record of a finished chunk. An image counts as done only once it is in one."""

    images: list[SavedImage]
    gradients: int
    seconds: float
    precision: str
    device: str


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def adversarial_file(self, id_: str) -> Path:
        return self.path / "images" / f"{id_}.png"

    def clean_file(self, id_: str) -> Path:
        return self.path / "clean" / f"{id_}.png"

    def manifest(self) -> dict[str, Any] | None:
        file = self.path / "manifest.json"
        if not file.is_file():
            return None
        manifest = _read_json(file)
        if not isinstance(manifest, dict) or "lpaa" not in manifest.get("versions", ()):
            return None
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"A newer lpaa wrote {self.path}. Upgrade lpaa to open it.")
        return manifest

    def chunks(self) -> list[SavedChunk]:
        records = map(_read_json, self._chunk_files())
        return [
            SavedChunk(**record | {"images": [SavedImage(**image) for image in record["images"]]})
            for record in records
        ]

    def missing_files(self, chunk: SavedChunk) -> list[Path]:
        places = self.adversarial_file, self.clean_file
        files = (place(image.id) for image in chunk.images for place in places)
        return [file for file in files if not file.is_file()]

    def reopen_incomplete_chunks(self) -> set[str]:
        """Forget each chunk that has lost a file, and return the ids to attack again."""
        ids: set[str] = set()
        for file, chunk in zip(self._chunk_files(), self.chunks(), strict=True):
            if self.missing_files(chunk):
                file.unlink()
                ids.update(image.id for image in chunk.images)
        return ids

    def _chunk_files(self) -> list[Path]:
        return sorted((self.path / "chunks").glob("[0-9]*.json"))

    def check_usable(self) -> None:
        """Refuse a place that holds anything but a run."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a new folder.")
        has_files = any(not entry.name.startswith(".") for entry in self.path.glob("*"))
        if has_files and self.manifest() is None:
            raise InputError(
                f"{self.path} holds files that are not an lpaa run. Give --out a new folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so it dies with its process."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another attack is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        with lock:
            yield

    def save_image(self, id_: str, clean: Tensor, adversarial: Tensor) -> None:
        write_atomically(self.clean_file(id_), encode_png(clean))
        write_atomically(self.adversarial_file(id_), encode_png(adversarial))

    def save_chunk(self, chunk: SavedChunk, number: int) -> None:
        write_json(self.path / "chunks" / f"{number:06d}.json", asdict(chunk))

    def next_chunk_number(self) -> int:
        return 1 + max((int(file.stem) for file in self._chunk_files()), default=-1)

    def save_summary(self, manifest: dict[str, Any]) -> None:
        """Write the manifest and the label file, merged from the finished chunks."""
        chunks = self.chunks()
        images = [image for chunk in chunks for image in chunk.images]
        totals = {
            "images": len(images),
            "gradients_per_image": gradients_per_image(chunks),
            "seconds": round(sum(chunk.seconds for chunk in chunks), 3),
            "precision": "+".join(dict.fromkeys(chunk.precision for chunk in chunks)) or None,
        }
        write_json(
            self.path / "manifest.json", manifest | totals | {"format_version": FORMAT_VERSION}
        )
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["filename", "label", "targeted_label"])
        writer.writerows(
            [_as_text(f"{image.id}.png"), image.label, image.target] for image in images
        )
        write_atomically(self.path / "labels.csv", table.getvalue().encode())


def gradients_per_image(chunks: list[SavedChunk]) -> float | None:
    images = sum(len(chunk.images) for chunk in chunks)
    if not images:
        return None
    mean = sum(chunk.gradients for chunk in chunks) / images
    return int(mean) if mean.is_integer() else mean


def _as_text(filename: str) -> str:
    """The same path, in a form that a spreadsheet will not run as a formula."""
    return f"./{filename}" if filename[0] in "=+-@\t\r" else filename


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is damaged ({error}). Restore it from a copy.") from None
