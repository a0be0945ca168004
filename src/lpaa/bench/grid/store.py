"""The folder of a grid, and what is kept in it. See docs/bench.md."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import lpaa
from lpaa.data import files
from lpaa.data.run_folder import RunFolder
from lpaa.errors import InputError

FORMAT_VERSION = 1
QUALITY = "quality"
"""The ledger of how visible each perturbation is."""

# A file written twice within one tick of its file system's clock would keep its stamp.
_SETTLED_NANOSECONDS = 2 * 10**9


class Store:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self._ledgers: dict[str, Ledger] = {}

    def check_usable(self, *, for_audit: bool = False) -> None:
        grid = self.grid()
        files.require_own_folder(self.path, grid is not None, "an lpaa bench")
        if grid and ("audit" in grid) != for_audit:
            kind = "a bench" if for_audit else "an audit"
            raise InputError(f"{self.path} holds {kind}. Give --out a new folder.")

    def fingerprint(self, key: str) -> list[float]:
        """What the model of this key gave when its first results were stored."""
        file = self.path / "models" / f"{key}.json"
        return files.read_json(file) if file.is_file() else []

    def grid(self) -> dict[str, Any] | None:
        if not (file := self.path / "grid.json").is_file():
            return None
        grid = files.read_json(file)
        if not isinstance(grid, dict) or "lpaa" not in grid.get("versions", ()):
            return None
        if grid["format_version"] > FORMAT_VERSION:
            raise InputError(f"A newer lpaa wrote {self.path}. Upgrade lpaa to open it.")
        return grid

    def save_grid(self, grid: dict[str, Any]) -> None:
        files.write_json(self.path / "grid.json", {"format_version": FORMAT_VERSION} | grid, None)

    def save_fingerprints(self, fingerprints: Mapping[str, list[float]]) -> None:
        for key, fingerprint in fingerprints.items():
            if not self.fingerprint(key):
                files.write_json(self.path / "models" / f"{key}.json", fingerprint, None)

    def run(self, name: str, key: str) -> RunFolder:
        """The key alone names a run. The rest is for people."""
        earlier = min(self.path.glob(f"runs/*-{key}"), default=None)
        return RunFolder(earlier or self.path / "runs" / f"{name}-{key}")

    def ledger(self, key: str) -> "Ledger":
        return self._ledgers.setdefault(key, Ledger(self.path / "scores" / key))

    def locked(self, name: str, refusal: str | None = None) -> AbstractContextManager[None]:
        return files.locked(self.path / ".locks" / name, refusal)

    @cached_property
    def memo(self) -> "Memo":
        return Memo(self.path / ".memo.json")


class Ledger:
    """One target's answers, by the key of an image's content. Each work unit adds one file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: dict[str, list[Any]] = {}
        self._read: set[Path] = set()

    def rows(self) -> Mapping[str, list[Any]]:
        for file in sorted(set(self._folder.glob("[!.]*.json")) - self._read):
            self._rows.update(files.read_json(file))
            self._read.add(file)
        return self._rows

    def file_for(self, keys: Sequence[str]) -> Path:
        return self._folder / f"{files.key_of(keys)}.json"

    def add(self, keys: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        files.write_json(self.file_for(keys), dict(zip(keys, rows, strict=True)), None)


class Memo:
    """What was learnt from files, for as long as they stay the same. Losing it costs only time."""

    def __init__(self, file: Path) -> None:
        self._file, self._has_news = file, False
        try:
            self._known: dict[str, list[Any]] = files.read_json(file)
        except (InputError, OSError):
            self._known = {}

    def recall(self, key: str) -> Any:
        value, stamps = self._known.get(key, (None, {}))
        return value if all(_stamp(path) == stamp for path, stamp in stamps.items()) else None

    def note(self, key: str, value: Any, sources: Sequence[str | Path] = ()) -> None:
        stamps = {os.path.abspath(path): _stamp(path) for path in sources}  # noqa: PTH100
        settled = time.time_ns() - _SETTLED_NANOSECONDS
        if all(stamp and stamp[1] < settled for stamp in stamps.values()):
            self._known[key], self._has_news = [value, stamps], True

    def once(self, check: Callable[[], Any], *facts: Any) -> Any:
        """The result of a check that has passed on the same facts, or else of running it."""
        if (found := self.recall(key := files.key_of(lpaa.__version__, *facts))) is None:
            self.note(key, found := [check()])
        return found[0]

    def file_hash(self, path: str) -> str:
        path = os.path.abspath(path)  # noqa: PTH100
        if (digest := self.recall(path)) is None:
            self.note(path, digest := files.file_hash(path), [path])
        return digest

    def save(self) -> None:
        if self._has_news:
            files.write_json(self._file, self._known, None)
            self._has_news = False


def _stamp(path: str | Path) -> list[int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116, which is slow for many files
    except OSError:
        return None
    # No program can set the change time back, as `cp -p` does the modification time.
    return [status.st_size, max(status.st_ctime_ns, status.st_mtime_ns), status.st_ino]
