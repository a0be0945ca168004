"""The views of OPS and MuMoDIG, which draw among small operators."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpaa.attacks.step import Draw
from lpaa.attacks.views import View, operators
from lpaa.attacks.views.operators import Operator, apply_each, apply_to_rows
from lpaa.errors import require_count, require_number

_IDENTITY: Operator = (operators.identity, 0)
_FLIPS_AND_ROLLS: list[Operator] = [
    (operators.flip_rows, 0),
    (operators.flip_columns, 0),
    (operators.roll_rows, 0),
    (operators.roll_columns, 0),
]
OPS_OPERATORS: list[Operator] = [
    _IDENTITY,
    *_FLIPS_AND_ROLLS,
    *((operators.rotate_nearest, angle) for angle in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
    *((operators.scale, 1 / divisor) for divisor in range(2, 9)),
    *((operators.resize_pad, tenths / 10) for tenths in range(11, 30, 2)),
]
_CHAIN_LENGTHS = np.repeat([2, 3, 4], len(OPS_OPERATORS))


@dataclass(frozen=True, kw_only=True)
class OperatorChains(View):
    """OPS: `copies` of a probe's 93 random chains, 31 each of two, three and four operators."""

    copies: int = 20

    def __post_init__(self) -> None:
        require_count("copies", self.copies, most=len(_CHAIN_LENGTHS))

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        order = draw.shared_keys.permutation(len(_CHAIN_LENGTHS))
        lengths = _CHAIN_LENGTHS[order[np.arange(len(order)), draw.copy]]
        rows = list(points.unbind())
        for link in range(lengths.max()):
            choices = draw.keys.at("operator", link).integers(len(OPS_OPERATORS))
            chosen = [OPS_OPERATORS[choice] for choice in np.where(link < lengths, choices, 0)]
            rows = apply_to_rows(rows, draw.at(link), chosen)
        return torch.stack(rows)


_MUMODIG_OPERATORS: list[Operator] = [
    *_FLIPS_AND_ROLLS,
    (operators.rotate_within, 45),
    *[(operators.resize_pad, 245 / 224)] * 5,
]


@dataclass(frozen=True, kw_only=True)
class IntegratedPaths(View):
    """MuMoDIG: the point and `copies` - 1 transforms u of it, each probed on a path from below.

    The baseline b quantises u to two levels, and the probe is b + position * (u - b). The
    gradient comes back through the transform, and is then weighted by u - b as it stands.
    """

    copies: int = 7
    position: float = 0.65

    def __post_init__(self) -> None:
        require_count("copies", self.copies)
        require_number("position", self.position, least=0.01, most=1)

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        choices = draw.keys.at("operator").integers(len(_MUMODIG_OPERATORS))
        chosen = [
            _MUMODIG_OPERATORS[choice] if copy else _IDENTITY
            for choice, copy in zip(choices, draw.copy, strict=True)
        ]
        points = points.view_as(points)  # a tensor of our own to hook
        viewed = apply_each(points, draw, chosen)
        end = viewed.detach()
        lowest, highest = end.amin((2, 3), keepdim=True), end.amax((2, 3), keepdim=True)
        threshold = lowest.lerp(highest, draw.keys.at("threshold").uniform(end.shape[1], 1, 1))
        baseline = torch.where(end < threshold, lowest, threshold)
        weight = end - baseline
        points.register_hook(lambda gradient: gradient * weight)
        return baseline.lerp(viewed, self.position)
