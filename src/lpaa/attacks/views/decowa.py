"""DeCoWA's view: a smooth warp, eased by one step against the loss."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.attacks.step import Draw
from lpaa.attacks.views import View
from lpaa.attacks.views.kernels import bilinear
from lpaa.errors import require_count, require_number


@dataclass(frozen=True, kw_only=True)
class Warp(View):
    """Move the centre of a 3 × 3 thin-plate spline by xi, uniform on ±1.

    Before the view is used, xi takes one step of `warp_rate` down the loss's gradient.
    """

    copies: int = 20
    warp_rate: float = 0.01
    own_gradients = 1

    def __post_init__(self) -> None:
        require_count("copies", self.copies)
        require_number("warp_rate", self.warp_rate)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        grid, influence = _spline(points.shape[2:], points.dtype, points.device)

        def warp(images: Tensor, xi: Tensor) -> Tensor:
            moved = torch.addcmul(grid, influence, xi[:, :, None, None]).permute(0, 2, 3, 1)
            return bilinear(images, moved)

        xi = draw.keys.symmetric(2)
        slope = draw.step.evaluate(xi, draw.image, lambda xi: warp(points.detach(), xi)).gradient
        return warp(points, xi - self.warp_rate * slope)


@lru_cache(maxsize=4)
def _spline(size: torch.Size, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The (2, H, W) regular grid, x first, and how far each pixel follows the centre.

    A spline is linear in its targets and keeps an unmoved grid as it is, so one fit serves all xi.
    """

    def lattice(height: int, width: int) -> Tensor:
        y, x = (
            torch.linspace(-1, 1, side, dtype=torch.float64, device="cpu")
            for side in (height, width)
        )
        return torch.cartesian_prod(y, x).flip(1)

    def features(at: Tensor) -> Tensor:
        squares = (at[:, None] - controls).square().sum(2)
        return torch.cat([squares * (squares + 1e-9).log(), torch.ones_like(at[:, :1]), at], 1)

    controls, grid = lattice(3, 3), lattice(*size)
    fitted = features(controls)
    system = torch.cat([fitted, F.pad(fitted[:, 9:].T, (0, 3))])
    influence = features(grid) @ torch.linalg.inv(system)[:, 4]
    return grid.T.reshape(2, *size).to(device, dtype), influence.view(size).to(device, dtype)
