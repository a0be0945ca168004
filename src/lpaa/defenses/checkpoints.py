"""Authors' checkpoint files, read without running code from them."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from lpaa.errors import InputError, first_line

Weights = dict[str, Tensor]


def read_checkpoint(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        # Training scripts save their options beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle fails in many ways
        raise InputError(
            f"{path} is not a checkpoint of plain tensors ({type(error).__name__}). "
            "Download it again."
        ) from error
    saved = saved.get("state_dict", saved) if isinstance(saved, Mapping) else None
    if not isinstance(saved, Mapping) or not all(isinstance(t, Tensor) for t in saved.values()):
        raise InputError(f"{path} holds no state dict.")
    return dict(saved)


def below(weights: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}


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
            if not key.endswith("num_batches_tracked"):
                raise InputError(f"{path} is for another network: it {fault} {key}.")
    return network.eval().requires_grad_(False)
