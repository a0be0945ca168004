"""A view of your own. Run it with: lpaa attack DATA --out DIR --attack examples/cutout.py:Cutout"""

from dataclasses import dataclass

import torch
from torch import Tensor

import lpaa


@dataclass(frozen=True)
class Cutout(lpaa.View):
    """Black out a random box, of `box` times the image's height and width."""

    box: float = 0.3  # a setting: --set box=0.5
    copies: int = 4

    def __call__(self, points: Tensor, draw: lpaa.Draw) -> Tensor:
        corner = draw.keys.uniform(2) * (1 - self.box)  # (N, 2), one per point
        inside = []
        for side, start in zip(points.shape[2:], corner.T[..., None], strict=True):
            at = torch.arange(side, device=points.device) / side
            inside.append((start <= at) & (at < start + self.box))
        return points * ~(inside[0][:, None, :, None] & inside[1][:, None, None, :])
