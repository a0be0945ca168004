"""Every attack from ResNet-50: its success, and its time per gradient beside torchattack's."""

import copy
import math
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torchattack
from torch import Tensor, nn

import lpaa
from benchmarks import speed, strength
from benchmarks.timing import seconds, share_outside_model
from lpaa.attacks.settings import settings_of
from lpaa.data.dataset import Dataset
from lpaa.engine import paths

_CNN, _VIT = speed.MODELS["ResNet-50"], speed.MODELS["ViT-B"]
_PAIR = (_CNN, speed.MODELS["DenseNet-121"])


class Case(NamedTuple):
    attack: str
    published: float | None = None
    """Mean black-box success in TransferAttack's table."""
    peer: str | None = None
    """Its class in torchattack."""
    surrogates: tuple[str, ...] = (_CNN,)
    settings: tuple[tuple[str, Any], ...] = ()
    images: int = 16


CASES = {case.attack: case for case in (
    Case("mifgsm", 34.3, "MIFGSM"), Case("fgsm", 28.5, "FGSM"), Case("ifgsm", 19.6, "IFGSM"),
    Case("pgd", None, "PGD"), Case("ni", 37.6, "NIFGSM"), Case("gmi", 44.2),
    Case("dim", 50.9, "DIFGSM"), Case("tim", 31.1, "TIFGSM"), Case("sgm", 47.2, "SGM"),
    Case("sim", 48.5, "SINIFGSM"), Case("dim+tim+sim"), Case("mumodig", 73.0, "MuMoDIG"),
    Case("emi", 58.3), Case("admix", 61.1, "Admix"), Case("sia", 81.0), Case("bsr", 84.5, "BSR"),
    Case("ssm", 75.6, "SSA"), Case("mef", 86.7), Case("vmi", 54.6, "VMIFGSM"),
    Case("vni", 57.4, "VNIFGSM"), Case("gra", 71.7, "GRA"), Case("anda", 68.4), Case("lpaa"),
    Case("logit"), Case("pgn", 75.7), Case("decowa", 81.8, "DeCoWA"), Case("l2t", 85.5),
    Case("ops", 96.5),
)}  # fmt: skip
CASES = {
    "mifgsm from ViT-B": Case("mifgsm", None, "MIFGSM", (_VIT,)),
    "pna+patchout from ViT-B": Case("pna+patchout", 58.8, "PNAPatchOut", (_VIT,)),
    "tgr from ViT-B": Case("tgr", 68.8, "TGR", (_VIT,)),
    "mifgsm with DenseNet-121, by logits": Case("mifgsm", surrogates=_PAIR),
    "mifgsm with DenseNet-121, by loss": Case("mifgsm", None, None, _PAIR, (("ensemble", "loss"),)),
    **{f"{n} on 100 images": CASES[n]._replace(images=100) for n in ("mifgsm", "ni", "gmi")},
    **{
        f"{name} from resnet50.a1": CASES[name]._replace(surrogates=("resnet50.a1_in1k",))
        for name in ("mifgsm", "admix", "gra", "pgn")
    },
} | CASES


CASES["sprint"] = Case("sprint")
UNLIKE_WORK = (
    "lpaa", "mifgsm", "vmi", "pgn", "mef", "tim", "dim", "sim", "admix", "ssm", "anda", "decowa",
    "sprint", "bsr", "sia", "mumodig", "ops", "l2t",
)  # fmt: skip
"""One attack for each kind of work outside the model."""
TIMED = [label for label in CASES if " " not in label or label.endswith("ViT-B")]


def success(label: str, data: Dataset, device: torch.device, work: Path) -> dict[str, Any]:
    case = CASES[label]
    attack = lpaa.get_attack(case.attack, **dict(case.settings))
    run = strength.make_run(
        attack, "auto", data[: case.images], device, work / label, case.surrogates
    )
    return strength.rates([run], run, device)


def timing(label: str, data: Dataset, device: torch.device, random_weights: bool) -> dict[str, Any]:
    """Milliseconds per gradient of a shortened call, between calls of MI-FGSM."""
    case = CASES[label]
    model = speed.load(case.surrogates[0], device, random_weights)
    attack = _shortened(case.attack, data[-8:].images())
    reference = lpaa.MIFGSM(steps=attack.cost)  # so that a call's set-up weighs the same in both
    count = 32 if device.type == "cuda" or attack.cost == 1 else 4
    images, labels = data[:count].images().to(device), data[:count].labels.to(device)
    path = lpaa.MIFGSM(steps=32 if images.is_cuda else 8).run(model, images, labels).precision

    def per_gradient(attack: lpaa.Attack) -> float:
        runs = []
        whole = seconds(lambda: runs.append(attack.run(model, images, labels, precision=path)))
        return 1000 * whole / (runs[0].gradients_per_image * count)

    if attack.objective != reference.objective or device.type == "cuda":
        per_gradient(attack)  # builds its programs
    pairs = [(per_gradient(reference), per_gradient(attack)) for _ in range(3)]
    return {
        "ms": round(median(own for _, own in pairs), 3),
        "to_mifgsm": round(median(own / usual for usual, own in pairs), 2),
        "torchattack_ms": case.peer and round(1000 * _peer(case.peer, model, images, labels), 3),
    }


def outside_model(name: str, data: Dataset, model: nn.Module, device: torch.device) -> float:
    """The share of a shortened call on whole chunks that is not the surrogate's."""
    attack = _shortened(name, data[-8:].images())
    if name == "ops":  # its centre and its update would weigh ten times their due
        attack = lpaa.OPS(steps=1)
    chunk = paths.chunk_size(device, torch.Size((3, 224, 224)), core_rows=2)
    images, labels = data[:chunk].images().to(device), data[:chunk].labels.to(device)
    attack(model, images, labels)
    repeats = math.ceil(128 / attack.cost)
    images, labels = images.repeat(repeats, 1, 1, 1), labels.repeat(repeats)
    return share_outside_model(lambda: attack(model, images, labels), device)


def _shortened(name: str, pool: Tensor) -> lpaa.Attack:
    usual = lpaa.get_attack(name)
    fewer = {"ops": {"n": 1}, "l2t": {"chains": 1}, "lpaa": {"n": 5, "gmi_steps": 1}}.get(name, {})
    fewer |= {"pool": pool} if usual.partners_needed else {}
    fewer |= {"lpapi_steps": 1} if "lpapi_steps" in settings_of(usual) else {}
    one_step = lpaa.get_attack(name, steps=1, **fewer)
    return lpaa.get_attack(name, steps=min(usual.steps, max(1, 8 // one_step.cost)), **fewer)


def _peer(name: str, model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Seconds per gradient, counted as the images that the model is given."""
    network, rows = copy.deepcopy(model.network).requires_grad_(), []
    network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    settings: dict[str, Any] = {} if name == "FGSM" else {"steps": 1}
    hooks = {
        "SGM": "resnet50",
        "PNAPatchOut": "vit_base_patch16_224",
        "TGR": "vit_base_patch16_224",
    }
    settings |= {"hook_cfg": hooks[name]} if name in hooks else {}
    # These put all copies of all images in one batch.
    count = len(images) // {"Admix": 4, "BSR": 4}.get(name, 1)
    attack = getattr(torchattack, name)(
        network, lambda x: (x - model.mean) / model.std, images.device, **settings
    )
    times = []
    while sum(rows) < 16 or len(times) < 1 + images.is_cuda:
        before = sum(rows)
        whole = seconds(lambda: attack(images[:count], labels[:count]))
        times.append(whole / (sum(rows) - before))
    return min(times)
