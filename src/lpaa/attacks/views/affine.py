"""Sprint's view: a random affine map."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lpaa.attacks.step import Draw, on_device
from lpaa.attacks.views import View
from lpaa.attacks.views.geometry import pixels
from lpaa.attacks.views.kernels import bilinear
from lpaa.errors import require_number, require_switch


@dataclass(frozen=True, kw_only=True)
class Affine(View):
    """Turn by up to ±`degrees`, scale by 1/`zoom` to `zoom`, shift by up to ±`shift` of a side,
    and with `mirror`, flip half of the points. The borders are reflected."""

    degrees: float = 20.0
    zoom: float = 1.45
    shift: float = 0.12
    mirror: bool = True

    def __post_init__(self) -> None:
        require_number("degrees", self.degrees, most=180)
        require_number("zoom", self.zoom, least=1, most=8)
        require_number("shift", self.shift, most=1)
        require_switch("mirror", self.mirror)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        turn, zoom, right, down, side = draw.keys.on_host().symmetric(5).unbind(1)
        angle, scale = (turn * self.degrees).deg2rad(), self.zoom**zoom
        cos, sin = angle.cos() * scale, angle.sin() * scale
        flip = side.sign() if self.mirror else torch.ones_like(side)
        height, width = points.shape[2:]
        # Each side runs from -1 to 1, so a turn of an oblong image needs their ratio.
        rows = (
            (cos * flip, -sin * height / width, 2 * self.shift * right),
            (sin * flip * width / height, cos, 2 * self.shift * down),
        )
        maps = on_device(torch.stack([torch.stack(row, 1) for row in rows], 1), points)
        across, downward, start = maps[..., None, None].unbind(2)
        y, x = ((2 * pixels(side, points) + 1) / side - 1 for side in (height, width))
        grid = (across * x + (downward * y[:, None] + start)).permute(0, 2, 3, 1)
        return bilinear(points, grid, "reflection")
