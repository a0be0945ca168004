"""What tells one model from another: for reusing results, and for the white-box cell."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dis import get_instructions
from typing import Any

import numpy as np
from torch import Tensor, nn

from lpaa.engine.callers_model import networks_in, tensors_hash
from lpaa.engine.library_code import functions_in, is_users_function
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier, name_of
from lpaa.models.exported import Exported
from lpaa.user_code import source_hash

_NO_WEIGHTS = hashlib.sha256().hexdigest()
_FINGERPRINT_CLASSES = 16


def describe(model: nn.Module) -> dict[str, Any]:
    """Its name, and all that decides its logits."""
    network = model.network if isinstance(model, Classifier) else model
    description: dict[str, Any] = {
        "name": name_of(model),
        "weights_sha256": tensors_hash(*_weights_of(network)),
    }
    if isinstance(model, Classifier):
        mean, std = ([round(v, 6) for v in t.flatten().tolist()] for t in (model.mean, model.std))
        description |= {"size": model.size and list(model.size), "mean": mean, "std": std}
        description |= {key: True for key in ("bgr", "background") if getattr(model, key)}
    if not (isinstance(model, Classifier) and model.published):
        description["code_sha256"] = _code_hash(network, getattr(model, "source_sha256", None))
    return description


def _weights_of(network: nn.Module) -> list[object]:
    """Also of networks in a plain list. A wrapper's mean and std alone tell no network apart."""
    weights = [each for part in networks_in(network) for each in part.state_dict().values()]
    is_wrapper = not [*network.parameters()] and all(
        isinstance(each, Tensor) and each.numel() <= 4 for each in weights
    )
    return [] if is_wrapper else weights


def _code_hash(network: nn.Module, file_hash: str | None) -> str:
    """Of the layers, their plain settings, and the source of those that the user wrote."""
    kinds = {type(module) for module in network.modules()}
    facts: list[object] = [file_hash, sorted(filter(None, map(source_hash, kinds)))]
    for module in network.modules():
        settings = {k: v for k, v in vars(module).items() if k != "training" and k[0] != "_"}
        unsaved = [module._buffers[name] for name in sorted(module._non_persistent_buffers_set)]
        facts += [type(module).__name__, tensors_hash(*unsaved, *settings.values())]
        facts += [(name, value) for name, value in settings.items() if _is_plain(value)]
        facts += module.nodes if isinstance(module, Exported) else []
    facts += map(_function_facts, filter(is_users_function, functions_in(network)))
    if not _weights_of(network):
        facts += [tensors_hash(each) for each in network.buffers()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _function_facts(function: Any) -> object:
    """Its text, and the plain values that it holds. Lists and counters change as it runs."""
    values, text = [*(function.__defaults__ or ())], function.__qualname__
    written = {step.argval for step in get_instructions(function) if step.opname == "STORE_DEREF"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # never assigned
            values += [] if name in written else [cell.cell_contents]
    with suppress(OSError):  # typed at a prompt
        text = inspect.getsource(function.__code__)
    return text, [each for each in values if _is_plain(each) and not isinstance(each, list)]


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str)


def fingerprint(logits: Tensor) -> list[float]:
    """A model's first few answers to the probe image, which a copy in any format repeats."""
    first = logits[0, :_FINGERPRINT_CLASSES].cpu().double()
    return [float(f"{value:.6g}") for value in (first - first.mean()).nan_to_num().tolist()]


def is_same_network(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Of two descriptions, each with its `fingerprint` if that is known."""
    if first["weights_sha256"] == second["weights_sha256"] != _NO_WEIGHTS:
        return True
    one, other = (each.get("fingerprint", []) for each in (first, second))
    # Two classes give one number, which other models would come near by chance.
    return any(one) and _are_near(one, other, 1e-2 if len(one) >= 8 else 1e-4)


def require_same_answers(name: str, earlier: Sequence[float], now: Sequence[float]) -> None:
    """The last guard against a stale result: a model can depend on what no hash sees."""
    if earlier and now and not _are_near(earlier, now, 1e-2):
        raise InputError(
            f"{name} now gives other logits than it did for the results in this folder, though "
            "its weights and code look the same. Give --out a new folder."
        )


def _are_near(one: Sequence[float], other: Sequence[float], tolerance: float) -> bool:
    if len(one) != len(other):
        return False
    return bool(np.abs(np.subtract(one, other)).max() <= tolerance * np.abs(one).max() + 1e-6)
