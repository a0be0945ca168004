"""Models of timm, with the preprocessing of their weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from lpaa.engine.state import without_collections
from lpaa.errors import InputError
from lpaa.models.checkpoints import read_checkpoint
from lpaa.models.fine_tuned import checkpoint_of, fine_tuned
from lpaa.models.hubs import did_you_mean, downloaded, hub_files
from lpaa.models.loaded import Loaded
from lpaa.models.specs import Spec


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
        hint = did_you_mean(name, known, "resnet50.tv_in1k")
    raise InputError(f"timm has no pretrained model named {name!r}. {hint}")


def from_timm(spec: Spec) -> Loaded:
    import timm

    usual = timm.get_pretrained_cfg(spec.reference)
    is_resized = spec.size and usual and usual.fixed_input_size
    layers = {"img_size": spec.size} if is_resized else {}
    files: list[Path] = []
    if spec.checkpoint:
        network, spec = _from_checkpoint(spec, layers)
    else:
        network, files = _pretrained(spec, usual, layers)
    _require_head(network.num_classes, spec)
    config = timm.data.resolve_model_data_config(network)
    return Loaded(
        network,
        spec.size or tuple(config["input_size"][1:]),
        spec.mean or config["mean"],
        spec.std or config["std"],
        files,
        published=True,
    )


def _pretrained(spec: Spec, usual: Any, layers: dict[str, Any]) -> tuple[Any, list[Path]]:
    import timm
    from timm.models._hub import download_cached_file

    build = partial(timm.create_model, spec.reference, pretrained=True, **layers)
    if usual.hf_hub_id:
        return downloaded(spec, build), hub_files(usual.hf_hub_id)
    # timm cannot read these itself if they are from before PyTorch 1.6, as Xception's are.
    _require_head(usual.num_classes, spec)
    file = Path(downloaded(spec, partial(download_cached_file, usual.url, check_hash=False)))
    overlay = {"state_dict": read_checkpoint(file).weights}
    network = downloaded(spec, partial(build, pretrained_cfg_overlay=overlay))
    del network.pretrained_cfg["state_dict"]  # a second copy of the weights
    return network, [file]


def _require_head(classes: int, spec: Spec) -> None:
    if not classes:
        raise InputError(
            f"{spec.source} has no classifier head. Choose weights that end in 'in1k'."
        )


def _from_checkpoint(spec: Spec, layers: dict[str, Any]) -> tuple[Any, Spec]:
    """The spec gains the preprocessing that timm's training script was given."""
    import timm

    name, (weights, options) = spec.reference, checkpoint_of(spec)
    trained_as = str(options.get("model"))
    if trained_as.partition(".")[0] == name.partition(".")[0]:
        name = trained_as if "." not in name and trained_as in timm.list_pretrained() else name
        spec, layers = _with_timms_preprocessing(spec, options), layers | _timms_layers(options)
    return fine_tuned(partial(timm.create_model, name, **layers), weights, spec), spec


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
