"""Time per gradient of a whole LPAA call, beside the peers, for one model."""

from typing import Any

import timm
import torch
from torch import nn

import lpaa
from benchmarks import peers
from benchmarks.limit import fastest_possible, integer_kernels
from benchmarks.timing import model_clock, seconds
from lpaa.data.dataset import Dataset
from lpaa.models.classifier import Classifier

MODELS = {
    "ResNet-50": "resnet50.tv_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNeXt-50": "resnext50_32x4d.a1h_in1k",
    "DenseNet-121": "densenet121.tv_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "Swin-T": "swin_tiny_patch4_window7_224.ms_in1k",
    "ViT-B": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
OTHER_MODELS = {
    "VGG-16": "vgg16.tv_in1k",
    "Inception-v3": "inception_v3.tv_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
}
"""Common surrogates that have no aim of their own."""
ALL_MODELS = MODELS | OTHER_MODELS
_SHORTENED = {"steps": 1, "gmi_steps": 1, "lpapi_steps": 1}
_ROUNDS = 7


def load(name: str, device: torch.device, random_weights: bool) -> nn.Module:
    if not random_weights:
        return lpaa.load_model(name, device)
    torch.manual_seed(0)
    network = timm.create_model(name)
    model = Classifier(network, name=name, size=(224, 224), mean=[0.5] * 3, std=[0.25] * 3)
    return model.eval().requires_grad_(False).to(device)


def measure(name: str, data: Dataset, device: torch.device, random_weights: bool) -> dict[str, Any]:
    model, on_gpu = load(name, device, random_weights), device.type == "cuda"
    images, labels = data[:4].images().to(device), data[:4].labels.to(device)
    attack = lpaa.LPAA() if on_gpu else lpaa.LPAA(**_SHORTENED)
    precision = attack.run(model, images, labels).precision

    # In turns, so that a slow spell of the machine falls on both.
    rounds, gradients = [], len(images) * attack.cost
    with model_clock(device) as in_model:
        for _ in range(_ROUNDS):
            own = seconds(lambda: attack(model, images, labels)) / gradients
            rounds.append((own, peers.plain_loop(model, images, labels)))
        outside = 1 - in_model() / gradients / sum(own for own, _ in rounds)
    rounds.sort(key=lambda pair: pair[1] / pair[0])
    times = {
        "lpaa": rounds[_ROUNDS // 2][0],
        "plain": rounds[_ROUNDS // 2][1],
        "torchattack": peers.torchattack_mifgsm(model, images, labels),
        "limit": fastest_possible(model, images[0], precision),
    }
    if on_gpu:
        times["autocast"] = peers.plain_loop(model, images, labels, autocast=True)
    else:
        times["integer_kernels"] = integer_kernels(model, images[0])
    return {
        "path": precision,
        "random_weights": random_weights,
        "ratios": [round(plain / own, 2) for own, plain in rounds],
        "outside_model": round(outside, 3),
        "ms": {key: round(1000 * value, 4) for key, value in times.items()},
    }
