"""A named network, with the weights of its `checkpoint=`."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from lpaa.errors import InputError
from lpaa.models.checkpoints import Checkpoint, read_checkpoint
from lpaa.models.specs import Spec
from lpaa.models.weights import Weights, trained, unwrapped


def with_checkpoint(network: nn.Module, spec: Spec) -> nn.Module:
    weights = unwrapped(checkpoint_of(spec).weights, network.state_dict())
    return trained(lambda: network, weights, checkpoint_path(spec))


def checkpoint_path(spec: Spec) -> Path:
    return Path(str(spec.checkpoint)).expanduser()


def checkpoint_of(spec: Spec) -> Checkpoint:
    return read_checkpoint(checkpoint_path(spec), spec.key)


def fine_tuned(build: Callable[..., nn.Module], weights: Weights, spec: Spec) -> nn.Module:
    """Built with as many classes and channels as the checkpoint has."""
    path, network = checkpoint_path(spec), build()
    own = network.state_dict()
    weights = unwrapped(weights, own)
    changed = {k: t.shape for k, t in weights.items() if k in own and t.shape != own[k].shape}
    sizes = {}
    for key, shape in changed.items():
        if own[key].shape[1:2] == (3,) and len(shape) == 4 and spec.kind == "timm":
            sizes["in_chans"] = shape[1]
            if spec.mean is None or spec.std is None:
                raise InputError(f"{path} is for {shape[1]} channels. State its mean= and std=.")
        elif len(shape) == 1:
            sizes["num_classes"] = shape[0]
    return trained(lambda: build(**sizes) if sizes else network, weights, path)
