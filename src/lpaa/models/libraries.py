"""Models of timm, torchvision and Hugging Face, with the preprocessing of their weights."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from lpaa.engine.state import without_collections
from lpaa.errors import InputError, first_line, needs_extra
from lpaa.models.checkpoints import Checkpoint, read_checkpoint
from lpaa.models.loaded import Loaded
from lpaa.models.specs import Spec
from lpaa.models.weights import Weights, require_all_fit, trained, unwrapped


def timm_name(spec: Spec) -> str:
    """The full name, with the tag that says which weights it means."""
    with without_collections():  # they take a tenth of an import's time, and find nothing
        import timm

    name, known = spec.reference, timm.list_pretrained()
    if name in known or (spec.checkpoint and name in timm.list_models()):
        return name
    if "." not in name and timm.is_model_pretrained(name):
        config = timm.get_pretrained_cfg(name)
        if config and config.tag and f"{name}.{config.tag}" in known:
            return f"{name}.{config.tag}"
    suffix = Path(name).suffix.lower()
    if suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors"):
        hint = f"Weights need their network: resnet18,checkpoint={name}, or file.py:function."
    elif suffix == ".py":
        hint = f"Name the function that builds the model: {name}:function."
    elif "/" in name:
        hint = f"For a Hugging Face model, write hf:{name}."
    else:
        hint = _did_you_mean(name, known, "resnet50.tv_in1k")
    raise InputError(f"timm has no pretrained model named {name!r}. {hint}")


def from_timm(spec: Spec) -> Loaded:
    import timm

    usual = timm.get_pretrained_cfg(name := spec.reference)
    is_resized = spec.size and usual and usual.fixed_input_size
    layers: dict[str, Any] = {"img_size": spec.size} if is_resized else {}
    if spec.checkpoint:
        weights, options = _checkpoint(spec)
        trained_as = str(options.get("model"))
        if trained_as.partition(".")[0] == name.partition(".")[0]:
            name = trained_as if "." not in name and trained_as in timm.list_pretrained() else name
            spec, layers = _with_timms_preprocessing(spec, options), layers | _timms_layers(options)
        network = _fine_tuned(partial(timm.create_model, name, **layers), weights, spec)
    else:
        network = _downloaded(spec, partial(timm.create_model, name, pretrained=True, **layers))
    if not network.num_classes:
        raise InputError(
            f"{spec.source} has no classifier head. Choose weights that end in 'in1k'."
        )
    config = timm.data.resolve_model_data_config(network)
    repository: Any = getattr(network, "pretrained_cfg", {}).get("hf_hub_id")
    files = _hub_files(repository) if repository and not spec.checkpoint else ()
    return Loaded(
        network,
        spec.size or tuple(config["input_size"][1:]),
        spec.mean or config["mean"],
        spec.std or config["std"],
        files,
        published=True,
    )


def _timms_layers(options: Mapping[str, Any]) -> dict[str, Any]:
    """`create_model`'s own arguments are left out: they could name other files, or addresses."""
    import timm

    given = {"global_pool": options.get("gp"), "bn_eps": options.get("bn_eps")}
    given |= options.get("model_kwargs") or {}
    return {k: v for k, v in given.items() if k not in signature(timm.create_model).parameters}


def _with_timms_preprocessing(spec: Spec, options: Mapping[str, Any]) -> Spec:
    size = (options.get("input_size") or ())[1:] or options.get("img_size")
    used = Spec.parse("", size=size, mean=options.get("mean"), std=options.get("std"))
    return replace(
        spec, size=spec.size or used.size, mean=spec.mean or used.mean, std=spec.std or used.std
    )


def torchvision_name(spec: Spec) -> str:
    return f"torchvision:{spec.reference.partition('.')[0]}.{_torchvision_weights(spec).name}"


def _torchvision_weights(spec: Spec) -> Any:
    from torchvision import models

    name, _, tag = spec.reference.partition(".")
    known = models.list_models(models)
    if name not in known:
        hint = _did_you_mean(name, known, "torchvision:resnet50")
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
        saved, build = _checkpoint(spec).weights, partial(get_model, name)
        if name in ("googlenet", "inception_v3") and not any("aux" in k.lower() for k in saved):
            build = partial(build, aux_logits=False)
        network, files = _fine_tuned(build, saved, spec), []
        if hasattr(network, "transform_input") and spec.mean is None:
            raise InputError(
                f"A checkpoint of {name} does not show its transform_input. Add mean=0.5,std=0.5 "
                "if it began from pretrained weights, and else the values it was trained with."
            )
    else:
        network = _downloaded(spec, lambda: get_model(name, weights=weights))
        files = [Path(get_dir(), "checkpoints", weights.url.rpartition("/")[2])]
    steps = weights.transforms()
    return Loaded(network, (steps.crop_size[0],) * 2, steps.mean, steps.std, files, published=True)


def from_hugging_face(spec: Spec) -> Loaded:
    with needs_extra("hf"):
        import transformers

    folder = Path(spec.reference).expanduser()
    place = str(folder) if folder.is_dir() else spec.reference

    def load(kind: Any, **options: Any) -> Any:
        return _downloaded(
            spec, lambda: kind.from_pretrained(place, trust_remote_code=False, **options)
        )

    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForImageClassification
    if spec.checkpoint:
        build = partial(kind.from_config, load(transformers.AutoConfig), trust_remote_code=False)
        network = _hugging_face_checkpoint(_downloaded(spec, build), spec)
    else:
        network, report = load(kind, output_loading_info=True, dtype="float32")
        if missing := [k for k in report["missing_keys"] if not k.endswith("num_batches_tracked")]:
            raise InputError(
                f"{spec.source} has no weights for {min(missing)}, which would be random. "
                "Choose a model that was trained to classify images."
            )
    files = list(folder.iterdir()) if folder.is_dir() else _hub_files(place)
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    known: Any = {
        "class_names": names,
        "background": names[0] == "background" and len(names) == 1001,
    }
    if spec.size and spec.mean and spec.std:
        return Loaded(network, files=files, **known)
    return Loaded(
        network,
        files=files,
        published=True,
        **known,
        **_measured(load(transformers.AutoImageProcessor)),
    )


def _hugging_face_checkpoint(network: Any, spec: Spec) -> Any:
    """Transformers itself must read it, since it renames the keys that its files have."""
    weights = unwrapped(_checkpoint(spec).weights, network.state_dict())
    network, report = type(network).from_pretrained(
        None, config=network.config, state_dict=weights, dtype="float32",
        output_loading_info=True, ignore_mismatched_sizes=True,
    )  # fmt: skip
    lacking = [*report["missing_keys"], *(f"a fitting {k}" for k, *_ in report["mismatched_keys"])]
    require_all_fit(sorted(lacking), sorted(report["unexpected_keys"]), _path(spec))
    return network


def _measured(processor: Any) -> dict[str, Any]:
    """What a processor does to plain colours. Each kind has settings of its own to say it."""
    colours = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double().numpy()
    height, width = pixels.shape[-2:]
    black, white, red = pixels[..., height // 2, width // 2]
    std = 1 / (white - black)
    return {
        "size": (height, width),
        "mean": np.round(-black * std, 6).tolist(),
        "std": np.round(std, 6).tolist(),
        "bgr": bool((red - black).argmax() == 2),
    }


def with_checkpoint(network: nn.Module, spec: Spec) -> nn.Module:
    weights = unwrapped(_checkpoint(spec).weights, network.state_dict())
    return trained(lambda: network, weights, _path(spec))


def _path(spec: Spec) -> Path:
    return Path(str(spec.checkpoint)).expanduser()


def _checkpoint(spec: Spec) -> Checkpoint:
    return read_checkpoint(_path(spec), spec.key)


def _fine_tuned(build: Callable[..., nn.Module], weights: Weights, spec: Spec) -> nn.Module:
    """Built with as many classes and channels as the checkpoint has."""
    path, network = _path(spec), build()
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


def _downloaded(spec: Spec, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # each hub client has errors of its own
        raise InputError(
            f"Could not load {spec.source}: {first_line(error)}. Check the name. The first use "
            "of a model needs a connection; without one, give its file as checkpoint=."
        ) from error


def _hub_files(repository: str) -> list[Path]:
    """The cached files, and the pointer that moves when a newer revision is fetched."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    pointer = folder / "refs" / "main"
    if not pointer.is_file():
        return []
    return [pointer, *(folder / "snapshots" / pointer.read_text().strip()).iterdir()]


def _did_you_mean(name: str, known: Iterable[str], example: str) -> str:
    close = get_close_matches(name, known, n=3, cutoff=0.5)
    return f"Did you mean {', '.join(close)}?" if close else f"An example is {example}."
