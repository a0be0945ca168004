"""Puts a file's weights into a network: all of them, or none."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.errors import InputError, first_line

Weights = dict[str, Tensor]

_WRAPPERS = re.compile(r"(?<=\.)(module|_orig_mod)\.")
# Those of batch norm, averaging and the profiler thop.
_COUNTERS = r"(.*\.)?(num_batches_tracked|n_averaged|total_ops|total_params)"
_CLASS_WEIGHTS = r"\w*(criterion|loss)\w*\.(pos_)?weight"


def below(weights: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}


def unwrapped(weights: Weights, keys: Collection[str]) -> Weights:
    """Without what DataParallel, `torch.compile` or Lightning put before or inside `keys`."""
    prefixes = Counter(
        key[:at]
        for key in weights
        for at in range(len(key))
        if (at == 0 or key[at - 1] == ".") and key[at:] in keys
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""

    def renamed(key: str) -> str:
        # What lies outside the prefix stays, to be refused: it may be preprocessing or a head.
        key = key.removeprefix(prefix)
        bare = _WRAPPERS.sub("", key)
        return bare if bare in keys and key not in keys and prefix + bare not in weights else key

    return {renamed(key): tensor for key, tensor in weights.items()}


def trained(build: Callable[[], nn.Module], weights: Weights, path: Path) -> nn.Module:
    """The network with every one of its weights from the file, or an error."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        network = build()
        own: Any = network.state_dict()
        given: Any = OrderedDict(weights)
        if own.keys() <= given.keys():  # so no module need take them for an older version's
            given._metadata = getattr(own, "_metadata", None)
        try:
            missing, unknown = network.load_state_dict(given, strict=False)
        except (RuntimeError, ValueError) as error:
            detail = first_line(RuntimeError(str(error).partition("\n")[2] or error))
            raise InputError(f"{path} is for another network: {detail}.") from None
    require_all_fit(missing, unknown, path)
    return network.eval().requires_grad_(False)


def require_all_fit(missing: Iterable[str], unknown: Iterable[str], path: Path) -> None:
    for keys, fault, harmless in (
        (missing, "lacks", _COUNTERS),
        (unknown, "has an unknown", f"{_COUNTERS}|{_CLASS_WEIGHTS}"),
    ):
        for key in keys:
            if not re.fullmatch(harmless, key):
                raise InputError(f"{path} is for another network: it {fault} {key}.")
