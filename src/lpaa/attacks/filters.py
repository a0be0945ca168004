"""Filters change the estimator's direction before the rule takes it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lpaa.attacks.part import Part
from lpaa.attacks.views.geometry import Taps, resample
from lpaa.errors import InputError, require_count


class Filter(Part, ABC):
    @abstractmethod
    def __call__(self, direction: Tensor) -> Tensor:
        """Change (B, C, H, W) directions, each on its own."""


@dataclass(frozen=True, kw_only=True)
class GaussianBlur(Filter):
    """TIM: a zero-padded Gaussian that spans ±3 standard deviations in `kernel` pixels."""

    kernel: int = 15

    def __post_init__(self) -> None:
        require_count("kernel", self.kernel, least=3)
        if self.kernel % 2 == 0:
            raise InputError(f"kernel must be odd, so that it has a centre; got {self.kernel}.")

    def __call__(self, direction: Tensor) -> Tensor:
        height, width = direction.shape[-2:]
        return resample(direction, self._taps(height, direction), self._taps(width, direction))

    def _taps(self, side: int, like: Tensor) -> Taps:
        reach = self.kernel // 2
        offsets = torch.arange(-reach, reach + 1, device=like.device)
        weights = (offsets.to(like.dtype) * 3 / reach).square().div(-2).softmax(0)
        at = torch.arange(side, device=like.device)[None, :, None] + offsets
        inside = at.clamp(0, side - 1)
        return inside, weights * (inside == at)
