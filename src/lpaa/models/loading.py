"""Every form of MODEL, as a classifier of [0, 1] images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lpaa.data.files import key_of
from lpaa.engine.callers_model import networks_in, tensors_of
from lpaa.engine.halves import halves_among
from lpaa.engine.switches import switch_to_eval
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier, name_of
from lpaa.models.devices import move, resolve_device
from lpaa.models.exported import from_pt2
from lpaa.models.fine_tuned import with_checkpoint
from lpaa.models.hugging_face import from_hugging_face
from lpaa.models.loaded import Loaded
from lpaa.models.onnx import from_onnx
from lpaa.models.specs import Spec
from lpaa.models.timm_models import from_timm, timm_name
from lpaa.models.torchvision_models import from_torchvision, torchvision_name
from lpaa.user_code import run_file

Model = str | Path | nn.Module
Models = Model | Sequence[Model]


def load_model(
    model: Model | Spec, device: str | torch.device = "cpu", **stated: Any
) -> Classifier:
    """Load a model, frozen and in eval mode, with its own normalisation and input size.

    Args:
        model: A timm name, `torchvision:NAME`, `hf:REPO`, `file.py:function`, or a `.pt2` or
            `.onnx` file. A module of your own is only wrapped, and stays as and where it is.
        device: `auto` takes a GPU if there is one.
        stated: `checkpoint`, `key`, `size`, `mean`, `std`, `bgr`, `background` and `name`. They
            may also follow the name, as on the command line: `net.onnx,mean=0.5,std=0.5`.
    """
    if isinstance(model, nn.Module):
        if stated.keys() & {"checkpoint", "key"}:
            raise InputError("checkpoint= is for a named model. Load it into your module yourself.")
        return _classifier(_own(model), replace(Spec.parse("", **stated), source=name_of(model)))
    spec = resolve(model if isinstance(model, Spec) else Spec.parse(str(model), **stated))
    device = resolve_device(device)
    # Building a network draws its initial weights from the global generator.
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        loaded = _SOURCES[spec.kind](spec)
        # Scores are taken in float32, and a function may return a model of any precision.
        for network in networks_in(loaded.network):
            if network is loaded.network or halves_among(tensors_of(network)):
                nn.Module.float(network)
            nn.Module.requires_grad_(network, False)
        classifier = _classifier(loaded, spec)
        move(classifier, device)
        switch_to_eval(classifier)
        return classifier


def resolve(spec: Spec) -> Spec:
    """Check all that is quick to check, and name the weights in full."""
    if spec.checkpoint and spec.kind in ("pt2", "onnx"):
        raise InputError(f"{spec.source} holds its own weights. Leave checkpoint= out.")
    if spec.key and not spec.checkpoint:
        raise InputError(f"key={spec.key} names weights within a file. Give checkpoint= too.")
    files = {"function": spec.source.rpartition(":")[0], "pt2": spec.source, "onnx": spec.source}
    for file in (files.get(spec.kind), spec.checkpoint):
        if file and not Path(file).expanduser().is_file():
            raise InputError(f"There is no file {file}.")
    if spec.kind == "timm":
        return replace(spec, source=timm_name(spec))
    if spec.kind == "torchvision":
        full_name = torchvision_name(spec)
        return spec if spec.checkpoint else replace(spec, source=full_name)
    return spec


def load_models(models: Models, role: str, device: str | torch.device) -> list[nn.Module]:
    """Check every name before any is loaded. A model that is given twice counts once."""
    given = [models] if isinstance(models, Model) else list(models)
    if not given:
        raise InputError(f"Name a {role}, such as --{role} resnet18.a1_in1k.")
    if not all(isinstance(each, Model) for each in given):
        raise InputError(
            f"A {role} must be a model's name or a torch.nn.Module; got {given!r:.60}."
        )
    checked = [m if isinstance(m, nn.Module) else resolve(Spec.parse(str(m))) for m in given]
    return [_named(m, device) if isinstance(m, Spec) else m for m in dict.fromkeys(checked)]


def _named(spec: Spec, device: str | torch.device) -> Classifier:
    model = load_model(spec, device)
    model.is_named = True
    return model


def _classifier(loaded: Loaded, spec: Spec) -> Classifier:
    def chosen(name: str, otherwise: Any = None) -> Any:
        values = getattr(spec, name), getattr(loaded, name), otherwise
        return next((value for value in values if value is not None), None)

    mean, std = chosen("mean", [0.0]), chosen("std", [1.0])
    if len({len(mean), len(std)} - {1}) > 1:
        raise InputError(f"{spec.source} has {len(mean)} values of mean, and {len(std)} of std.")
    if loaded.takes_bytes:
        if any(mean) or not all(round(1 / each, 1) in (1, 255) for each in std):
            raise InputError(
                f"{spec.source} takes bytes, which it must normalise itself. "
                "Leave mean= and std= out."
            )
        std = loaded.std or [1.0]
    classifier = Classifier(
        loaded.network,
        name=spec.name or str(spec),
        size=chosen("size"),
        mean=mean,
        std=std,
        bgr=chosen("bgr"),
        background=chosen("background"),
    )
    if loaded.class_names:
        classifier.class_names = loaded.class_names[classifier.background :]
    is_changed = spec.mean or spec.std or spec.checkpoint or spec.bgr
    classifier.published = loaded.published and not is_changed
    classifier.source_sha256, classifier.halves = loaded.source_sha256, loaded.halves
    checkpoint = [Path(spec.checkpoint).expanduser()] if spec.checkpoint else []
    # A function may read any file.
    classifier.files = () if spec.kind == "function" else (*loaded.files, *checkpoint)
    return classifier


def _own(model: nn.Module) -> Loaded:
    """A model from `load_model` is unwrapped, so that nothing is normalised twice."""
    if not isinstance(model, Classifier):
        return Loaded(model)
    mean, std = (values.flatten().tolist() for values in (model.mean, model.std))
    names = model.class_names and [*["background"] * model.background, *model.class_names]
    return Loaded(
        model.network, model.size, mean, std, bgr=model.bgr, background=model.background,
        class_names=names, source_sha256=model.source_sha256, halves=model.halves,
    )  # fmt: skip


def _from_function(spec: Spec) -> Loaded:
    def built(found: Any) -> Any:
        return found if isinstance(found, nn.Module) else found()

    model, sha256 = run_file(spec.source, built)
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec.source} must return a torch.nn.Module; got {model!r:.60}.")
    loaded = _own(model)
    if spec.checkpoint:
        with_checkpoint(loaded.network, spec)
    # Two functions of one file may differ in what no hash of their models sees.
    source_sha256 = key_of(sha256, spec.source.rpartition(":")[2])
    halves = loaded.halves | halves_among(tensors_of(loaded.network))
    return replace(loaded, source_sha256=source_sha256, halves=halves)


_SOURCES: dict[str, Callable[[Spec], Loaded]] = {
    "timm": from_timm,
    "torchvision": from_torchvision,
    "hf": from_hugging_face,
    "function": _from_function,
    "pt2": from_pt2,
    "onnx": from_onnx,
}
