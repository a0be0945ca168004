"""The views that are one operator each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpaa.attacks.step import Draw, on_device
from lpaa.attacks.views import View, geometry, operators
from lpaa.errors import require_count, require_number


def _for_each(points: Tensor, setting: float) -> Tensor:
    return torch.full((len(points),), setting, dtype=torch.float64, device="cpu")


@dataclass(frozen=True, kw_only=True)
class ResizePad(View):
    """DIM: with this `probability`, enlarge, pad with black to `ratio`, and resize back."""

    probability: float = 0.5
    ratio: float = 1.1

    def __post_init__(self) -> None:
        require_number("probability", self.probability, most=1)
        require_number("ratio", self.ratio, least=1, most=4)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        chosen = (draw.keys.on_host().uniform() < self.probability).tolist()
        families = [operators.resize_pad if each else operators.identity for each in chosen]
        return operators.apply_each(points, draw, [(each, self.ratio) for each in families])


@dataclass(frozen=True, kw_only=True)
class Scales(View):
    """SIM: point / 2**i, for i below `scales`."""

    scales: int = 5

    def __post_init__(self) -> None:
        require_count("scales", self.scales)
        object.__setattr__(self, "copies", self.scales)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        return operators.scale(points, draw, torch.from_numpy(0.5**draw.copy))


@dataclass(frozen=True, kw_only=True)
class MixIn(View):
    """Admix: (point + strength * partner) / 2**i, for partners from the attack's pool."""

    partners: int = 3
    strength: float = 0.2
    scales: int = 5

    def __post_init__(self) -> None:
        require_count("partners", self.partners)
        require_number("strength", self.strength)
        require_count("scales", self.scales)
        object.__setattr__(self, "copies", self.partners * self.scales)

    def partners_needed(self) -> int:
        return self.partners

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        return operators.mix_in(points, draw, _for_each(points, self.strength), self.scales)


@dataclass(frozen=True, kw_only=True)
class Translations(View):
    """ANDA: a `grid` × `grid` of shifts, up to `reach` of half the side, filled with black."""

    grid: int = 5
    reach: float = 0.3

    def __post_init__(self) -> None:
        require_count("grid", self.grid, least=2)
        require_number("reach", self.reach, most=1)
        object.__setattr__(self, "copies", self.grid**2)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        shifts = np.linspace(-self.reach, self.reach, self.grid)
        y, x = (
            geometry.pixels(side, points) + on_device(shifts[index, None] * side / 2, points)
            for side, index in zip(points.shape[2:], np.divmod(draw.copy, self.grid), strict=True)
        )
        return geometry.sample(points, y[:, :, None], x[:, None, :])


@dataclass(frozen=True, kw_only=True)
class Spectrum(View):
    """SSM: add noise of deviation `sigma`, and scale each DCT coefficient by 1 ± `spread`.

    The gradient is taken at the result, and not passed back through the transform.
    """

    copies: int = 20
    sigma: float = 16 / 255
    spread: float = 0.5

    def __post_init__(self) -> None:
        require_count("copies", self.copies)
        require_number("sigma", self.sigma, most=1)
        require_number("spread", self.spread)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        spread = _for_each(points, self.spread)
        jittered = operators.jitter_spectrum(points.detach(), draw, spread, self.sigma)
        return _InPlaceOf.apply(points, jittered)


class _InPlaceOf(torch.autograd.Function):
    """The second tensor, whose gradient goes to the first as it is."""

    @staticmethod
    def forward(context: Any, points: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
