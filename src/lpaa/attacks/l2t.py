"""L2T: learn, per image, which transformations to chain."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.attacks.estimators import Estimator
from lpaa.attacks.samplers import Point
from lpaa.attacks.step import Draw, Numbers, Step, on_device
from lpaa.attacks.views import operators
from lpaa.attacks.views.bsr import shuffle_strips
from lpaa.attacks.views.geometry import Taps, bilinear_taps, per_point, pixels, resample
from lpaa.attacks.views.operators import Family, apply_each
from lpaa.engine.blocks import Block
from lpaa.errors import InputError, require_count, require_number

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


def drop_elements(points: Tensor, draw: Draw, rate: Tensor) -> Tensor:
    return points * (draw.keys.uniform(*points.shape[1:]) >= per_point(rate, points))


def blank_cell(points: Tensor, draw: Draw, cells: Tensor) -> Tensor:
    """Black out one cell of a `cells` × `cells` grid."""
    chosen = (draw.keys.on_host().uniform(2) * cells[:, None]).floor()
    inside = []
    for side, cell in zip(points.shape[2:], chosen.T, strict=True):
        first, last = (((cell + end) * side / cells).round()[:, None] for end in (0, 1))
        place = torch.arange(side, device="cpu")
        inside.append(on_device((first <= place) & (place < last), points))
    return points * ~(inside[0][:, None, :, None] & inside[1][:, None, None, :])


def crop_centre(points: Tensor, draw: Draw, share: Tensor) -> Tensor:
    def along(side: int) -> Taps:
        length = on_device((share * side + 1e-9).floor().clamp(min=1), points)[:, None]
        at, weights = bilinear_taps(pixels(side, points), length, side)
        return at + ((side - length) // 2)[..., None], weights

    return resample(points, along(points.shape[2]), along(points.shape[3]))


def shift_diagonally(points: Tensor, draw: Draw, distance: Tensor) -> Tensor:
    """By under a pixel, to the nearest: so by one pixel or none."""
    shifted = F.pad(points, (1, -1, 1, -1))
    return points.lerp(shifted, per_point((distance > 0.5).double(), points))


_MOST_PARTNERS = 5
_mix_in = partial(operators.mix_in, scales=3)
_DROPOUT_TENTHS = ("1", "12", "123", "1234", "1234", "12345", "2345", "1345", "1245", "1235")
_FIFTHS = [i / 5 for i in range(1, 6)]

OPERATORS: list[tuple[Family, list[float]]] = [
    (operators.identity, [0]),
    *((operators.rotate_nearest, [a / 2**i for i in range(5)]) for a in range(30, 301, 30)),
    *((operators.scale, [0.5**i for i in range(count)]) for count in range(1, 11)),
    *((operators.resize_pad, [percent / 100]) for percent in range(110, 156, 5)),
    *((shuffle_strips, [float(pieces)] * 10) for pieces in range(3, 13)),
    *((_mix_in, [s] * 3 * c) for s in (0.2, 0.4) for c in range(1, _MOST_PARTNERS + 1)),
    *((drop_elements, [int(tenth) / 10 for tenth in rates]) for rates in _DROPOUT_TENTHS),
    *((blank_cell, [float(cells)] * 5) for cells in range(2, 12)),
    *((operators.jitter_spectrum, [tenths / 10] * 5) for tenths in range(1, 10)),
    *((crop_centre, [t / 10 + (1 - t / 10) * f for f in _FIFTHS]) for t in range(1, 10)),
    *((shift_diagonally, [percent / 100 * f for f in _FIFTHS]) for percent in range(50, 91, 5)),
]
"""A family, and its setting in each of the copies that the operator makes."""
COPIES = np.array([len(settings) for _, settings in OPERATORS])


@dataclass(frozen=True, kw_only=True)
class LearnedChains(Estimator):
    """Draw `chains` pairs of operators by each image's own scores, and weigh the chains equally.

    The scores then climb mean(pi(a) * pi(b) * loss) at `learning_rate`. Operators make different
    numbers of copies, so the cost is random; `cost` is its mean under equal scores.
    """

    chains: int = 3
    learning_rate: float = 0.01

    def __post_init__(self) -> None:
        require_count("chains", self.chains)
        require_number("learning_rate", self.learning_rate)

    def check(self, attack: "Attack") -> None:
        if attack.views or type(attack.sampler) is not Point:
            raise InputError(
                "l2t chooses its own transformations of the current point, and learns from their "
                "losses, so it takes no other view or sampler."
            )

    def partners_needed(self) -> int:
        return _MOST_PARTNERS

    def cost(self, attack: "Attack") -> float:
        return self.chains * float(COPIES.mean()) ** 2

    def __call__(self, step: Step) -> Tensor:
        scores = step.state.memory.setdefault(
            "scores",
            torch.zeros(len(step.delta), len(OPERATORS), dtype=torch.float64, device="cpu"),
        )
        lots = step.keys.at("operators").on_host().uniform(2 * self.chains)
        chosen = torch.searchsorted(scores.softmax(1).cumsum(1), lots, right=True)
        direction, losses = self._evaluate(step, chosen.numpy().reshape(-1, 2))
        with torch.enable_grad():
            variable = scores.clone().requires_grad_()
            chances = variable.softmax(1).gather(1, chosen).view(-1, 2).prod(1)
            (slope,) = torch.autograd.grad(chances @ losses / self.chains, variable)
        scores.add_(slope, alpha=self.learning_rate)
        return direction

    def _evaluate(self, step: Step, pairs: Numbers) -> tuple[Tensor, Tensor]:
        """The direction, and each chain's mean loss, for (images × chains, 2) operators."""
        sizes = COPIES[pairs].prod(1)
        chain = np.arange(len(pairs)).repeat(sizes)
        number = np.concatenate([np.arange(size) for size in sizes])
        points, direction = step.chunk.images + step.delta, torch.zeros_like(step.delta)
        losses = []

        def evaluated(block: Block) -> tuple[slice, Tensor, Tensor]:
            rows = block[1]
            image = chain[rows] // self.chains
            through = partial(self._transform, step, pairs[chain[rows]], chain[rows], number[rows])
            loss, gradient = step.evaluate(points[on_device(image, points)], image, through)
            some = slice(image[0], image[-1] + 1)
            weights = (image == np.r_[some][:, None]) / sizes[chain[rows]] / self.chains
            return some, torch.tensordot(on_device(weights, points), gradient, 1), loss

        def add(outcome: tuple[slice, Tensor, Tensor]) -> None:
            some, gradient, loss = outcome
            direction[some].add_(gradient)
            losses.append(loss)

        step.chunk.engine.fold_blocks(
            evaluated, add, (1, len(chain)), viewed=True, on_threads=step.attack.is_built_in
        )
        totals = np.bincount(chain, torch.cat(losses).cpu().numpy())
        return direction, torch.from_numpy(totals / sizes)

    def _transform(
        self, step: Step, pairs: Numbers, chain: Numbers, number: Numbers, points: Tensor
    ) -> Tensor:
        image, own_chain = np.divmod(chain, self.chains)
        keys = step.keys.at("chains")[image].each(own_chain)
        for link, copy in enumerate(np.divmod(number, COPIES[pairs[:, 1]])):
            shared, keys = keys.at(link), keys.at(link).each(copy)
            chosen = [
                (OPERATORS[operator][0], OPERATORS[operator][1][its_copy])
                for operator, its_copy in zip(pairs[:, link], copy, strict=True)
            ]
            points = apply_each(points, Draw(keys, shared, copy, image, step), chosen)
        return points
