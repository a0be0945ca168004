"""The image files below a folder, and which of them a label file's name means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lpaa.errors import InputError

# HEIC cannot be read. It is listed so that such a file is named, and not passed over.
SUFFIXES = frozenset(
    "png jpg jpeg jpe jfif bmp gif tif tiff webp avif ppm pgm pbm heic heif".split()  # noqa: SIM905
)
_OUR_MARKS = (".lock", ".locks")


def is_image(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and suffix.lower() in SUFFIXES


def id_of(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def same_file_key(name: str) -> str:
    """Equal for names that some file system would not tell apart."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).casefold()


def subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if _is_users_folder(entry))


def _is_users_folder(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or entry.name in ("__MACOSX", "__pycache__", "@eaDir"):
        return False
    # Our own results may lie among a user's images, and must not become inputs.
    return entry.is_dir() and not any(Path(entry.path, mark).exists() for mark in _OUR_MARKS)


def holds_results(folder: Path) -> bool:
    return any(any(folder.rglob(mark)) for mark in _OUR_MARKS)


def image_files(folder: Path) -> list[str]:
    """Sorted paths below the folder, with forward slashes."""

    def walk(place: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(place)) in above:  # a link that leads in a circle
            return
        with os.scandir(place) as entries:
            for entry in entries:
                if _is_users_folder(entry):
                    yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
                elif is_image(entry.name) and entry.name[0] != "." and not entry.is_dir():
                    yield prefix + entry.name

    return sorted(walk(str(folder), "", ()))


class Listing:
    def __init__(self, folder: Path) -> None:
        self.files = image_files(folder)
        self._exact = set(self.files)

    def find(self, name: str) -> str | None:
        """The file may have another extension or letter case, or more or fewer folders."""
        if name in self._exact:
            return name
        key = same_file_key(id_of(name))
        namesakes = self._by_stem.get(key.rpartition("/")[2], ())
        found = [file for id_, file in namesakes if id_ == key] or [
            file for id_, file in namesakes if id_.endswith(f"/{key}") or key.endswith(f"/{id_}")
        ]
        if len(found) > 1:
            raise InputError(f"{name!r} may be {found[0]} or {found[1]}. Write its whole name")
        return found[0] if found else None

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, str]]]:
        by_stem = defaultdict(list)
        for file in self.files:
            key = same_file_key(id_of(file))
            by_stem[key.rpartition("/")[2]].append((key, file))
        return by_stem
