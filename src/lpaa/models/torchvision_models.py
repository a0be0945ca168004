"""Models of torchvision, with the preprocessing of their weights."""

from functools import partial
from pathlib import Path
from typing import Any

from lpaa.errors import InputError
from lpaa.models.fine_tuned import checkpoint_of, fine_tuned
from lpaa.models.hubs import did_you_mean, downloaded
from lpaa.models.loaded import Loaded
from lpaa.models.specs import Spec


def torchvision_name(spec: Spec) -> str:
    return f"torchvision:{spec.reference.partition('.')[0]}.{_torchvision_weights(spec).name}"


def _torchvision_weights(spec: Spec) -> Any:
    from torchvision import models

    name, _, tag = spec.reference.partition(".")
    known = models.list_models(models)
    if name not in known:
        hint = did_you_mean(name, known, "torchvision:resnet50")
        raise InputError(f"torchvision has no classifier named {name!r}. {hint}")
    choices = models.get_model_weights(name).__members__
    if (tag := tag.upper() or "DEFAULT") not in choices:
        raise InputError(f"torchvision's {name} has the weights {', '.join(choices)}; got {tag}.")
    return choices[tag]


def from_torchvision(spec: Spec) -> Loaded:
    from torch.hub import get_dir
    from torchvision.models import get_model

    name, weights = spec.reference.partition(".")[0], _torchvision_weights(spec)
    if spec.checkpoint:
        saved, build = checkpoint_of(spec).weights, partial(get_model, name)
        if name in ("googlenet", "inception_v3") and not any("aux" in k.lower() for k in saved):
            build = partial(build, aux_logits=False)
        network, files = fine_tuned(build, saved, spec), []
        if hasattr(network, "transform_input") and spec.mean is None:
            raise InputError(
                f"A checkpoint of {name} does not show its transform_input. Add mean=0.5,std=0.5 "
                "if it began from pretrained weights, and else the values it was trained with."
            )
    else:
        network = downloaded(spec, lambda: get_model(name, weights=weights))
        files = [Path(get_dir(), "checkpoints", weights.url.rpartition("/")[2])]
    steps = weights.transforms()
    return Loaded(network, (steps.crop_size[0],) * 2, steps.mean, steps.std, files, published=True)
