"""Small transformations that several methods draw from.

Each takes (N, C, H, W) points, their draw, and one float64 setting per point on the host.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lpaa.attacks.step import Draw, on_device
from lpaa.attacks.views import geometry
from lpaa.attacks.views.geometry import Taps, bilinear_taps, per_point, pixels, resample
from lpaa.attacks.views.kernels import separable

Family = Callable[[Tensor, Draw, Tensor], Tensor]
Operator = tuple[Family, float]


def apply_each(points: Tensor, draw: Draw, operators: Sequence[Operator]) -> Tensor:
    """Give each point its own operator, with one call per family."""
    families = {family for family, _ in operators}
    if len(families) == 1:
        return families.pop()(points, draw, _settings(operators))
    return torch.stack(apply_to_rows(points.unbind(), draw, operators))


def apply_to_rows(
    rows: Sequence[Tensor], draw: Draw, operators: Sequence[Operator]
) -> list[Tensor]:
    """The same for points that stand apart, which a chain of operators need not copy together."""
    members: dict[Family, list[int]] = {}
    for position, (family, _) in enumerate(operators):
        if family is not identity:
            members.setdefault(family, []).append(position)
    changed, settings = list(rows), _settings(operators)
    for family, positions in members.items():
        group = [rows[position] for position in positions]
        points = torch.stack(group) if len(group) > 1 else group[0][None]
        results = family(points, draw[np.array(positions)], settings[positions])
        # Unbinding copies in the backward pass.
        each = results.unbind() if len(group) > 1 else [results.squeeze(0)]
        for position, result in zip(positions, each, strict=True):
            changed[position] = result
    return changed


def _settings(operators: Sequence[Operator]) -> Tensor:
    return torch.tensor([setting for _, setting in operators], dtype=torch.float64, device="cpu")


def identity(points: Tensor, draw: Draw, _: Tensor) -> Tensor:
    return points


def scale(points: Tensor, draw: Draw, factor: Tensor) -> Tensor:
    return points * per_point(factor, points)


def flip_rows(points: Tensor, draw: Draw, _: Tensor) -> Tensor:
    return points.flip(2)


def flip_columns(points: Tensor, draw: Draw, _: Tensor) -> Tensor:
    return points.flip(3)


def roll_rows(points: Tensor, draw: Draw, _: Tensor) -> Tensor:
    return points.gather(2, _rolled(points, draw, 2)[:, None, :, None].expand_as(points))


def roll_columns(points: Tensor, draw: Draw, _: Tensor) -> Tensor:
    return points.gather(3, _rolled(points, draw, 3)[:, None, None, :].expand_as(points))


def _rolled(points: Tensor, draw: Draw, axis: int) -> Tensor:
    side = points.shape[axis]
    return on_device((np.arange(side) - draw.keys.integers(side)[:, None]) % side, points)


def rotate_nearest(points: Tensor, draw: Draw, degrees: Tensor) -> Tensor:
    return geometry.rotate_nearest(points, degrees)


def rotate_within(points: Tensor, draw: Draw, degrees: Tensor) -> Tensor:
    return geometry.rotate(points, degrees * draw.keys.on_host().symmetric())


def resize_pad(points: Tensor, draw: Draw, ratio: Tensor) -> Tensor:
    """Enlarge a little, pad with black at a random offset, and resize back.

    With R = floor(ratio * S) on a side S, the enlarged side r is uniform in [S, R - 1] and the
    offset in [0, R - r - 1]. One draw sets r on both axes, so an oblong keeps its proportions.
    """
    _, size, top, left = draw.keys.on_host().uniform(4).unbind(1)

    def along(side: int, place: Tensor) -> Taps:
        padded = (ratio * side).floor()
        enlarged = side + (size * (padded - side)).floor()
        lengths = torch.stack([padded, enlarged, (place * (padded - enlarged)).floor()])
        padded, enlarged, offset = on_device(lengths, points)[..., None, None]
        canvas_at, canvas_weights = bilinear_taps(pixels(side, points), padded[:, 0], side)
        enlarged_at = canvas_at - offset
        inside = (enlarged_at >= 0) & (enlarged_at < enlarged)
        source_at, source_weights = bilinear_taps(enlarged_at, side, enlarged)
        return source_at, source_weights * (canvas_weights * inside)[..., None]

    return resample(points, along(points.shape[2], top), along(points.shape[3], left))


def mix_in(points: Tensor, draw: Draw, strength: Tensor, scales: int) -> Tensor:
    """(point + strength * partner) / 2**i. The copy's number says which partner, and which i."""
    assert draw.step.chunk.partners is not None
    rank, halvings = np.divmod(draw.copy, scales)
    partners = draw.step.chunk.partners.draw(draw.shared_keys, draw.image, rank)
    mixed = partners.mul_(per_point(strength, points)) + points
    return scale(mixed, draw, torch.from_numpy(0.5**halvings))


def jitter_spectrum(points: Tensor, draw: Draw, spread: Tensor, sigma: float = 16 / 255) -> Tensor:
    """IDCT(DCT(point + noise) * M), with Gaussian noise and M uniform on 1 ± spread."""
    shape = points.shape[1:]
    rows, columns = (geometry.cosines(side, points.dtype, points.device) for side in shape[1:])
    noisy = points.add(draw.keys.at("noise").normal(*shape), alpha=sigma)
    factors = draw.keys.at("factors").symmetric(*shape).mul_(per_point(spread, points)).add_(1)
    return separable(factors.mul_(separable(noisy, rows, columns)), rows.T, columns.T)
