"""All that decides a run's images, and whether two runs agree in it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from lpaa.attacks.attack import Attack
from lpaa.data.dataset import Dataset
from lpaa.data.files import key_of
from lpaa.data.images import Reader
from lpaa.data.run_folder import RunFolder
from lpaa.errors import InputError

CURE = "Give --out a new folder, or repeat the earlier command to go on."


def run_settings(
    attack: Attack,
    surrogates: Sequence[dict[str, Any]],
    read: Reader,
    data: Dataset,
    only_correct: bool = False,
) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "attack": attack.describe(),
        "surrogates": surrogates,
        "size": read.size or "native",
        "fit": read.fit,
        "only_correct": only_correct,
    }
    if read.channels != 3:
        settings["channels"] = read.channels
    if not data.is_labelled:
        settings["unlabelled"] = True
    return json.loads(json.dumps(settings))


def nameless(description: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in description.items() if key != "name"}


def without_names(settings: dict[str, Any]) -> dict[str, Any]:
    """What an attack or a model is called decides nothing."""
    surrogates = list(map(nameless, settings["surrogates"]))
    return settings | {"attack": nameless(settings["attack"]), "surrogates": surrogates}


def run_key(settings: dict[str, Any], precision: str) -> str:
    return key_of(without_names(settings), precision)


def check_same_settings(run: RunFolder, earlier: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, was, now in _differences(without_names(earlier), without_names(wanted)):
        raise InputError(
            f"{run.path} holds a run with other settings: {name} was {was}, and is now {now}. "
            + CURE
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
