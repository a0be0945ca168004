"""Small models and data, and the formulas of the papers written out plainly."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from lpaa.attacks.budget import LInf
from lpaa.attacks.keys import Keys
from lpaa.attacks.loop import Chunk, State
from lpaa.attacks.objectives import Objective
from lpaa.attacks.step import Step
from lpaa.engine.engine import Engine
from lpaa.models.classifier import Classifier

EPS, ALPHA, CLASSES = 16 / 255, 1.6 / 255, 5
GPUS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "mps")]


@contextmanager
def seeded(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found and not os.environ.get("LPAA_ALL_TOOLS"):
        pytest.skip(f"no {names[0]}")
    return found


def with_random_statistics(model):
    """Fresh batch norm is the identity, which would hide a wrong fold."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_var, module.weight.data):
                tensor.uniform_(0.5, 1.5)
            for tensor in (module.running_mean, module.bias.data):
                tensor.normal_(0, 0.1)
    return model.eval()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


class Touches:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return open, ("touched", "w")


def small_net(seed=0, dtype=torch.float64):
    with seeded(seed):
        net = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            nn.Tanh(),
            nn.Conv2d(6, 6, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(24, CLASSES),
        )
        return with_random_statistics(net).to(dtype)


def small_transformer():
    with seeded(0):
        net = VisionTransformer(
            12, 2, num_classes=CLASSES, embed_dim=16, depth=2, num_heads=2, dynamic_img_size=True,
            weight_init="skip", global_pool="avg",
        )  # fmt: skip
        for name in ("cls_token", "pos_embed"):
            getattr(net, name).data.normal_(0, 0.3)
    return net.double().eval()


def small_batch(count=3, shape=(3, 12, 12), seed=0, dtype=torch.float64):
    """Some pixels are exactly 0 or 1, where clipping matters."""
    with seeded(seed):
        images = (torch.rand(count, *shape, dtype=dtype) * 1.2 - 0.1).clamp(0, 1)
        return images, torch.randint(CLASSES, (count,))


def engine_for(model, **options):
    options = {"workload": 0, "precision": "fused"} | options
    return Engine(model, Objective(), torch.Size((3, 12, 12)), **options)


def small_classifier(seed=0):
    net = small_net(seed, torch.float32)
    return Classifier(net, name=f"small{seed}", size=(16, 16), mean=[0.5] * 3, std=[0.1] * 3).eval()


def write_data(folder, count=6):
    """Images that `small_classifier()` gets right, in the TransferAttack layout."""
    (folder / "images").mkdir(parents=True)
    pixels = (small_batch(count, (3, 16, 16), dtype=torch.float32)[0] * 255).byte()
    labels = small_classifier()(pixels / 255).argmax(1).tolist()
    lines = ["filename,label,targeted_label"]
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / "images" / f"p{number}.png")
        lines.append(f"p{number}.png,{label},{(label + 1) % CLASSES}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder


def files_in(folder, pattern="**/*"):
    files = (file for file in folder.glob(pattern) if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def gradient(model, points, labels, view=lambda points: points):
    points = points.detach().requires_grad_()
    loss = F.cross_entropy(model(view(points)), labels, reduction="sum")
    return torch.autograd.grad(loss, points)[0]


def unit(gradients):
    return gradients / gradients.abs().mean((1, 2, 3), keepdim=True)


def project(images, delta, eps=EPS):
    return (images + delta.clamp(-eps, eps)).clamp(0, 1) - images


def momentum_steps(images, direction, steps=10, alpha=ALPHA, delta=0, momentum=0, decay=1):
    """`direction(step, delta, momentum)` is a method's own formula. Return delta and momentum."""
    delta, momentum = delta + torch.zeros_like(images), momentum + torch.zeros_like(images)
    for step in range(steps):
        momentum = decay * momentum + unit(direction(step, delta, momentum))
        delta = project(images, delta + alpha * momentum.sign())
    return delta, momentum


def sample_keys(images, sampler, step, sample, phase="attack"):
    """The keys of one sample of each image, in a call with the default seed and ids."""
    keys = Keys.for_images(0, range(len(images)), images).at(phase, step).at(sampler)
    return keys.each(torch.tensor([sample]).numpy())


def first_step(attack, model, images, labels, delta=0):
    """The step that a part would be handed, at this perturbation."""
    engine = Engine(model, attack.objective, images.shape[1:], workload=0, batch_size=10_000)
    keys = Keys.for_images(0, range(len(images)), images)
    state = State(LInf(attack.eps), delta + 0 * images, 0 * images, 0 * images)
    return Step(attack, Chunk(images, labels, keys, engine), state, state.delta, keys)


COLOURS = """
import torch
from torch import nn


class Colours(nn.Module):
    # Class k is the colour whose red, green and blue are the bits of k.
    def __init__(self, classes=8, seed=0):
        super().__init__()
        bits = torch.tensor([[k & 1, k >> 1 & 1, k >> 2 & 1] for k in range(classes)])
        noise = torch.randn(classes, 3, generator=torch.Generator().manual_seed(seed))
        self.centres = nn.Parameter(0.45 + 0.1 * bits + 0.004 * noise)

    def forward(self, images):
        return -300 * (images.mean((2, 3))[:, None] - self.centres).square().sum(2)


def first():
    return Colours()


def second():
    return Colours(seed=1)


def third():
    return Colours(seed=2)
"""


def colours(classes=8, seed=0):
    names = {}
    exec(COLOURS, names)
    return names["Colours"](classes, seed)


def write_colour(file, label, size=(12, 12), seed=0):
    """An image that `colours()` takes for this class."""
    bits = np.array([label & 1, label >> 1 & 1, label >> 2 & 1])
    noise = np.random.default_rng([seed, label]).normal(0, 4, (*size, 3))
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((115 + 25 * bits + noise).round().astype(np.uint8)).save(file, "PNG")


def write_colours(folder, count=24, offset=0):
    """In the TransferAttack layout, with `offset` added to the labels."""
    lines = ["filename,label,targeted_label"]
    for number in range(count):
        write_colour(folder / f"images/p{number:02}.png", number % 8, seed=number)
        lines.append(f"p{number:02}.png,{number % 8 + offset},{(number + 1) % 8 + offset}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder
