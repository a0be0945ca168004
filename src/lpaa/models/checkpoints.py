"""Weight files, read without running code from them."""

import argparse
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lpaa.errors import InputError, first_line

log = logging.getLogger("lpaa")

Weights = dict[str, Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_SCALAR = np.float64(0).__reduce__()[0]
# Training scripts save their options and scores beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    type(Path()),
    np.dtype,
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),  # as NumPy 1 named it
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def read_checkpoint(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle fails in many ways
        raise InputError(
            f"{path} is not a checkpoint of plain tensors ({type(error).__name__}). It is damaged, "
            "or holds objects whose code lpaa will not run. Save model.state_dict() instead."
        ) from error
    if _is_state_dict(saved):
        return dict(saved)
    inner = [k for k, v in saved.items() if _is_state_dict(v)] if isinstance(saved, Mapping) else []
    averaged = [key for key in inner if re.search("(^|_)ema", str(key).lower())]
    inner = [key for key in _USUAL_KEYS if key in inner][:1] or inner
    if len(inner) != 1:
        found = f"several state dicts: {', '.join(map(str, inner))}" if inner else "no state dict"
        raise InputError(f"{path} holds {found}. Save model.state_dict() alone.")
    if averaged and averaged != inner:
        log.warning(
            "%s holds %s and %s. Using %s. For the other, save it alone.",
            path, inner[0], averaged[0], inner[0],
        )  # fmt: skip
    return dict(saved[inner[0]])


def _is_state_dict(saved: object) -> bool:
    if not (isinstance(saved, Mapping) and saved):
        return False
    return all(isinstance(k, str) and isinstance(t, Tensor) for k, t in saved.items())


def below(weights: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}


def unwrapped(weights: Weights, keys: Collection[str]) -> Weights:
    """Without the prefix that DataParallel, `torch.compile` or Lightning put before `keys`."""
    prefixes = Counter(
        key[:at]
        for key in weights
        for at in range(len(key))
        if (at == 0 or key[at - 1] == ".") and key[at:] in keys
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    # What lies outside the prefix stays, to be refused: it may be preprocessing or a head.
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items()}


def trained(build: Callable[[], nn.Module], weights: Weights, path: Path) -> nn.Module:
    """The network with every one of its weights from the file, or an error."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        network = build()
        try:
            missing, unknown = network.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            detail = first_line(RuntimeError(str(error).partition("\n")[2]))
            raise InputError(f"{path} is for another network: {detail}.") from None
    for keys, fault in ((missing, "lacks"), (unknown, "has an unknown")):
        for key in keys:
            if not key.endswith(("num_batches_tracked", "n_averaged")):
                raise InputError(f"{path} is for another network: it {fault} {key}.")
    return network.eval().requires_grad_(False)
