"""How visible a perturbation is."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MEASURES = ("max_change", "mean_change", "mean_square", "ssim")


def measured(clean: Tensor, adversarial: Tensor) -> list[float]:
    """The `MEASURES` of two uint8 (C, H, W) images, in 8-bit levels."""
    change = abs(adversarial.numpy().astype("i4") - clean.numpy())
    means = change.mean(), (change * change).mean(), ssim(clean, adversarial)
    return [int(change.max()), *(round(float(each), 4) for each in means)]


def psnr(mean_square: float) -> float:
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def ssim(first: Tensor, second: Tensor) -> float:
    """Wang et al. (2004): a Gaussian window of 11 pixels and deviation 1.5, per channel."""
    # Centred, so that a variance is not the difference of two large numbers.
    x, y = first.float() - 128, second.float() - 128
    maps = torch.cat([x, y, x * x + y * y, x * y])[None].contiguous(
        memory_format=torch.channels_last
    )
    for axis in (2, 3):
        side = min(11, maps.shape[axis])
        window = ((torch.arange(side, device="cpu") - (side - 1) / 2).square() / -4.5).softmax(0)
        kernel = window.view(1, 1, -1, 1).movedim(2, axis).repeat(maps.shape[1], 1, 1, 1)
        maps = F.conv2d(maps, kernel, groups=maps.shape[1])
    x, y, squares, products = maps[0].contiguous().chunk(4)
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    structure = (2 * (products - x * y) + c2) / (squares - x * x - y * y + c2)
    x, y = x + 128, y + 128
    return float((structure * (2 * x * y + c1) / (x * x + y * y + c1)).mean())
