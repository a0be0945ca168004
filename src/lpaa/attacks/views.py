"""Views transform a probe before the surrogate sees it. The gradient flows through them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lpaa.attacks.step import Draw
from lpaa.errors import require_number


class View(ABC):
    copies: int = 1
    """Views of each probe. Counts multiply along a chain of views."""

    @abstractmethod
    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        """Transform (N, C, H, W) points, each by its own draw, keeping their shape."""


@dataclass(frozen=True, kw_only=True)
class ResizePad(View):
    """DIM's view: enlarge a little, pad with black at a random offset, and resize back.

    With R = floor(ratio * S) on a side S, the enlarged side r is uniform in [S, R - 1] and the
    offset in [0, R - r - 1]. Resizing is bilinear, without antialiasing. One draw sets r on both
    axes, so an oblong image keeps its proportions.
    """

    probability: float = 0.5
    ratio: float = 1.1

    def __post_init__(self) -> None:
        require_number("probability", self.probability, most=1)
        require_number("ratio", self.ratio, least=1, most=4)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        chance, size, top, left = draw.keys.on_host().uniform(4).unbind(1)
        (chosen,) = torch.where(chance < self.probability)
        vertical = self._matrices(points, points.shape[2], size[chosen], top[chosen])
        horizontal = self._matrices(points, points.shape[3], size[chosen], left[chosen])
        chosen = chosen.to(points.device, non_blocking=True)
        viewed = vertical[:, None] @ points.index_select(0, chosen) @ horizontal[:, None].mT
        return points.index_copy(0, chosen, viewed)

    def _matrices(self, like: Tensor, side: int, size: Tensor, place: Tensor) -> Tensor:
        """The three operations along one axis are linear: one (side, side) matrix per point."""
        padded = int(self.ratio * side)
        enlarged = side + (size * (padded - side)).floor()
        offset = (place * (padded - enlarged)).floor()
        geometry = torch.stack([enlarged, offset]).to(like.dtype)
        enlarged, offset = geometry.to(like.device, non_blocking=True)[..., None, None]

        pixels = torch.arange(side, dtype=like.dtype, device=like.device)
        canvas_at, canvas_weights = _bilinear_taps(pixels, padded, side)
        enlarged_at = canvas_at - offset
        inside = (enlarged_at >= 0) & (enlarged_at < enlarged)
        source_at, source_weights = _bilinear_taps(enlarged_at, side, enlarged)
        weights = source_weights * (canvas_weights * inside)[..., None]
        matrices = like.new_zeros(len(size), side, side)
        # One tap at a time: taps can coincide, and a GPU adds coinciding ones in any order.
        taps = zip(source_at.long().flatten(2).unbind(2), weights.flatten(2).unbind(2), strict=True)
        for at, weight in taps:
            matrices.scatter_add_(2, at[..., None], weight[..., None])
        return matrices


def _bilinear_taps(pixels: Tensor, old: int, new: int | Tensor) -> tuple[Tensor, Tensor]:
    """The two old pixels that each new pixel reads, and their weights, on a new last axis."""
    position = ((pixels + 0.5) * old / new - 0.5).clamp(0, old - 1)
    before = position.floor()
    after = (before + 1).clamp(max=old - 1)
    share = position - before
    return torch.stack([before, after], -1), torch.stack([1 - share, share], -1)
