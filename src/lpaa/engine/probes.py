"""Fixed test images. No choice of path may depend on which images happened to come first."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


@lru_cache(maxsize=4)
def probe_images(shape: tuple[int, ...]) -> Tensor:
    """Four images with detail at every scale, as photographs have. Do not write to them."""
    channels, height, width = shape
    generator = torch.Generator().manual_seed(0)
    images = torch.full((4, *shape), 0.5, dtype=torch.float32, device="cpu")
    for octave in range(max(height, width).bit_length()):
        coarse = (4, channels, -(-height // 2**octave), -(-width // 2**octave))
        noise = torch.randn(coarse, generator=generator, dtype=torch.float32, device="cpu")
        images += 0.08 * F.interpolate(noise, (height, width), mode="bilinear")
    return images.clamp_(0, 1)
