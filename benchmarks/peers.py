"""What lpaa is timed against. Each function returns seconds per image-gradient."""

import copy

import torch
import torch.nn.functional as F
import torchattack
from torch import Tensor, nn

from benchmarks.timing import seconds


def _batch(images: Tensor, labels: Tensor, size: int) -> tuple[Tensor, Tensor]:
    rows = torch.arange(size) % len(images)
    return images[rows].contiguous(), labels[rows]


def _sizes(images: Tensor) -> tuple[int, ...]:
    return (16, 64, 256) if images.is_cuda else (16,)


def plain_loop(model: nn.Module, images: Tensor, labels: Tensor, autocast: bool = False) -> float:
    """Frozen weights, eager, the default layout. On a GPU, at the best of three batch sizes."""

    def timed(points: Tensor, labels: Tensor) -> float:
        def gradients() -> None:
            for _ in range(repeats):
                with torch.autocast(points.device.type, torch.bfloat16, enabled=autocast):
                    loss = F.cross_entropy(model(points.requires_grad_()), labels)
                torch.autograd.grad(loss, points)

        repeats = 2 if points.is_cuda else 1
        return min(seconds(gradients) for _ in range(2)) / repeats / len(points)

    return min(timed(*_batch(images, labels, size)) for size in _sizes(images))


def torchattack_mifgsm(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """With trainable weights, as timm and torchattack load them."""
    steps = 3 if images.is_cuda else 1
    trainable = copy.deepcopy(model).requires_grad_()
    attack = torchattack.MIFGSM(trainable, device=images.device, eps=16 / 255, steps=steps)

    def timed(points: Tensor, labels: Tensor) -> float:
        return min(seconds(lambda: attack(points, labels)) for _ in range(2)) / steps / len(points)

    return min(timed(*_batch(images, labels, size)) for size in _sizes(images))
