"""Writes that a kill or a full disk cannot leave half done."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lpaa.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    # A name of its own, since several machines may write one file of a shared folder.
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(value, indent=indent) + "\n").encode())


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is damaged ({error}). Restore it from a copy.") from None


def file_hash(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def key_of(*facts: Any) -> str:
    """A short name for plain values."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(file: Path, refusal: str | None = None) -> Iterator[None]:
    """Wait for the lock or, given a `refusal`, raise that. A lock dies with its process."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(file).acquire(blocking=refusal is None)
    except Timeout:
        raise InputError(refusal) from None
    with lock:
        yield


def require_own_folder(path: Path, is_ours: bool, what: str) -> None:
    """Refuse a place that holds anything else."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give --out a new folder.")
    if not is_ours and any(not entry.name.startswith(".") for entry in path.glob("*")):
        raise InputError(f"{path} holds files that are not {what}. Give --out a new folder.")


def require_outside(path: Path, inputs: Iterable[Path], what: str) -> None:
    """Refuse a place whose outputs could overwrite any of these files."""
    if any(
        folder.resolve().is_relative_to(path.resolve()) for folder in {f.parent for f in inputs}
    ):
        raise InputError(f"{path} holds {what}. Give --out a new folder.")
