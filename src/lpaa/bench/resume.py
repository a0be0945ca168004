"""Whether an attack may go on in a folder that already holds a run."""

import hashlib
from collections.abc import Iterator
from typing import Any

from lpaa.data.dataset import Dataset, Item
from lpaa.data.run_folder import RunFolder, SavedImage
from lpaa.errors import InputError

_CURE = "Give --out a new folder, or repeat the earlier command to go on."


def record_of(item: Item) -> SavedImage:
    digest = hashlib.sha256(item.path.read_bytes()).hexdigest()
    return SavedImage(item.id, item.label, item.target, digest)


def check_same_settings(run: RunFolder, earlier: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, was, now in _differences(earlier, wanted):
        raise InputError(
            f"{run.path} holds a run with other settings: {name} was {was}, and is now {now}. "
            f"{_CURE}"
        )


def _differences(was: Any, now: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was | now:
            yield from _differences(was.get(name), now.get(name), f"{path}.{name}".lstrip("."))
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for position, pair in enumerate(zip(was, now, strict=True)):
            yield from _differences(*pair, f"{path}[{position}]")
    elif was != now:
        yield path, was, now


def unfinished(run: RunFolder, data: Dataset) -> Dataset:
    """The images still to do. Those that are done must be among `data`, and unchanged."""
    items = {item.id: item for item in data}
    for chunk in run.chunks():
        for saved in chunk.images:
            item = items.pop(saved.id, None)
            if item is None:
                raise InputError(f"{run.path} holds {saved.id}, which this run leaves out. {_CURE}")
            if record_of(item) != saved:
                raise InputError(
                    f"{item.path} or its label has changed since it was attacked into {run.path}. "
                    "Give --out a new folder."
                )
    return data.only(set(items) | run.reopen_incomplete_chunks())
