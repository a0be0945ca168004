"""Pretrained models by name, and the device that they go on."""

from collections.abc import Sequence
from difflib import get_close_matches

import timm
import torch
from torch import nn

from lpaa.errors import InputError, first_line
from lpaa.models.classifier import Classifier

Models = str | nn.Module | Sequence[str | nn.Module]


def load_model(name: str, device: str | torch.device = "cpu") -> Classifier:
    """Load a timm model, frozen and in eval mode, with its own normalisation and input size.

    The weights are downloaded on first use. `device="auto"` takes a GPU if there is one.
    """
    name, device = resolve_name(name), resolve_device(device)
    # Building a network draws its initial weights from the global generator.
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        try:
            network = timm.create_model(name, pretrained=True)
        except Exception as error:  # each hub client has errors of its own
            raise InputError(
                f"Could not load the weights of {name}: {first_line(error)}. "
                "The first use of a model needs a connection to huggingface.co."
            ) from error
        config = timm.data.resolve_model_data_config(network)
        if not network.num_classes:
            raise InputError(f"{name} has no classifier head. Choose weights that end in 'in1k'.")
        size = config["input_size"][1], config["input_size"][2]
        model = Classifier(network, name=name, size=size, mean=config["mean"], std=config["std"])
        return model.eval().requires_grad_(False).to(device)


def resolve_models(models: Models, role: str) -> list[str | nn.Module]:
    """Check every name before any is loaded. A model that is given twice counts once."""
    given = [models] if isinstance(models, str | nn.Module) else list(models)
    if not given:
        raise InputError(f"Name a {role}, such as --{role} resnet18.a1_in1k.")
    if not all(isinstance(each, str | nn.Module) for each in given):
        raise InputError(
            f"A {role} must be a model's name or a torch.nn.Module; got {given!r:.60}."
        )
    return list(dict.fromkeys(resolve_name(m) if isinstance(m, str) else m for m in given))


def resolve_name(name: str) -> str:
    """The full name, with the tag that says which weights it means."""
    known = timm.list_pretrained()
    if name in known:
        return name
    if "." not in name and timm.is_model_pretrained(name):
        config = timm.get_pretrained_cfg(name)
        if config and config.tag and f"{name}.{config.tag}" in known:
            return f"{name}.{config.tag}"
    close = get_close_matches(name, known, n=3, cutoff=0.5)
    hint = f"Did you mean {', '.join(close)}?" if close else "An example is resnet50.tv_in1k."
    raise InputError(f"timm has no pretrained model named {name!r}. {hint}")


def resolve_device(device: str | torch.device) -> torch.device:
    present = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        present.append(torch.device("mps", 0))
    present.append(torch.device("cpu"))
    if device == "auto":
        return present[0]
    for candidate in present:
        if str(device) in (str(candidate), candidate.type):
            return candidate
    raise InputError(
        f"This machine has no device {str(device)!r}. It has: {', '.join(map(str, present))}."
    )
