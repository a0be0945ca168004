"""Attack the bundled photos on one model, and ask others what they see."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from lpaa.attacks.recipes import LPAA, MIFGSM, Sprint
from lpaa.bench.predict import logits_for
from lpaa.bench.runner import run_attack
from lpaa.data.images import read_image
from lpaa.data.layouts import load_data
from lpaa.data.numbering import imagenet_names
from lpaa.data.run_folder import RunFolder, gradients_per_image
from lpaa.demo.picture import CLEAN, Verdict, Verdicts, draw
from lpaa.models.loading import load_model

log = logging.getLogger("lpaa")

PHOTOS = Path(__file__).parent / "photos"
SURROGATE = "resnet18.tv_in1k"
TARGETS = ("resnet50.tv_in1k", "convnext_tiny.fb_in1k", "swin_tiny_patch4_window7_224.ms_in1k")


@dataclass(frozen=True)
class Demo:
    surrogate: str
    attacks: dict[str, float | None]
    """Gradients per image, by attack."""
    verdicts: Verdicts
    picture: Path


def run_demo(out: Path) -> Demo:
    data = load_data(PHOTOS)
    attacks = {"MI-FGSM": MIFGSM(), "LPAA": LPAA(), "Sprint": Sprint()}
    runs = {name: RunFolder(out / attack.name) for name, attack in attacks.items()}
    for run in runs.values():
        run.check_usable()
    log.info("Loading four models. The first run downloads 380 MB of weights.")
    models = {name: load_model(name, "auto") for name in (SURROGATE, *TARGETS)}

    pixels = {CLEAN: torch.stack([read_image(item.path) for item in data])}
    for name, run in runs.items():
        run_attack(attacks[name], models[SURROGATE], data, run.path, progress=True)
        pixels[name] = torch.stack([read_image(run.adversarial_file(id_)) for id_ in data.ids])
    verdicts = {
        name: {column: _verdicts(model, images, data.labels) for column, images in pixels.items()}
        for name, model in models.items()
    }
    picture = out / "demo.png"
    draw(pixels, verdicts, SURROGATE, attacks["LPAA"].eps, picture)
    costs = {name: gradients_per_image(run.chunks()) for name, run in runs.items()}
    return Demo(SURROGATE, costs, verdicts, picture)


def _verdicts(model: nn.Module, pixels: Tensor, labels: Tensor) -> list[Verdict]:
    confidences, classes = logits_for(model, pixels).softmax(1).max(1)
    names = imagenet_names()
    return [
        Verdict(names[seen].split(",")[0], float(confidence), bool(seen == label))
        for seen, confidence, label in zip(classes, confidences, labels, strict=True)
    ]
