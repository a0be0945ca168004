"""Weight files, read without running code from them."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from lpaa.errors import InputError
from lpaa.models.unpickling import unpickled
from lpaa.models.weights import Weights, below

log = logging.getLogger("lpaa")

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_DEEPEST = 3


class Checkpoint(NamedTuple):
    weights: Weights
    timm_options: Mapping[str, Any]
    """Those that timm's training script was given, if it wrote the file."""


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """`key` is the dotted way to the weights, through dicts and then into their names."""
    saved = _unpacked(path)
    found = dict(_state_dicts(saved))
    if not found:
        raise InputError(
            f"{path} holds no state dict, or has it in an object whose code lpaa will not run. "
            "Save model.state_dict() instead."
        )
    weights = _below_key(found, key, path) if key else _usual_among(found, path)
    is_timms = "arch" in saved and hasattr(options := saved.get("args"), "gp")
    return Checkpoint(weights, vars(options) if is_timms else {})


def _unpacked(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        return load_file(path) if path.suffix.lower() == ".safetensors" else unpickled(path)
    except Exception as error:  # a damaged pickle fails in many ways
        raise InputError(
            f"{path} is not a checkpoint of plain tensors ({type(error).__name__}). It is damaged, "
            "or lpaa cannot read it without running its code. Save model.state_dict() alone, "
            "with torch.save's default pickle_protocol."
        ) from error


def _state_dicts(saved: Any, way: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    if not (isinstance(saved, Mapping) and saved):
        return
    if all(isinstance(k, str) and isinstance(t, Tensor) for k, t in saved.items()):
        yield ".".join(way), dict(saved)
    elif len(way) < _DEEPEST:
        for key in (key for key in saved if isinstance(key, str)):
            yield from _state_dicts(saved[key], (*way, key))


def _below_key(found: dict[str, Weights], key: str, path: Path) -> Weights:
    every = {
        f"{way}.{name}".removeprefix("."): tensor
        for way, weights in found.items()
        for name, tensor in weights.items()
    }
    if not (weights := below(every, f"{key}.")):
        example = next(iter(every))
        raise InputError(f"{path} has no weights under key={key}. Its first is {example}.")
    return weights


def _usual_among(found: dict[str, Weights], path: Path) -> Weights:
    outermost = [way for way in found if "." not in way]
    if not any(2 * len(found[way]) > max(map(len, found.values())) for way in outermost):
        outermost = list(found)
    usual = [way for key in _USUAL_KEYS for way in outermost if way.rpartition(".")[2] == key]
    chosen, *rivals = usual[:1] or outermost
    if rivals:
        raise InputError(
            f"{path} holds several state dicts: {', '.join(outermost)}. Choose one, as in "
            f"key={chosen}."
        )
    # Averaged weights may come without the buffers.
    others = [way for way in found if way != chosen and 2 * len(found[way]) > len(found[chosen])]
    if others:
        log.warning(
            "%s holds %s and %s. Using %s. For the other, add key=%s.",
            path, chosen, others[0], chosen, others[0],
        )  # fmt: skip
    return found[chosen]
