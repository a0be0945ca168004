"""95% intervals and paired tests. The image is the unit: targets fail on the same hard images."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
Marks = NDArray[np.bool_]

_Z = NormalDist().inv_cdf(0.975)
_FLIPS = 20_000
_MOST_TO_FLIP = 100


class Difference(NamedTuple):
    mean: float
    interval: Interval
    p: float
    """Two-sided."""


def wilson(successes: float, trials: float) -> Interval:
    """Wilson's score interval, which stays honest near 0% and 100%."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return (
        0.0 if successes == 0 else centre - half,
        1.0 if successes == trials else centre + half,
    )


def _mean_and_variance(values: NDArray[np.float64], counted: Marks) -> tuple[float, float]:
    """Of the mean over rows of each row's mean. The variance is what resampling images tends to."""
    weights = counted / counted.sum(1, keepdims=True)
    means = (values * weights).sum(1, keepdims=True)
    by_image = ((values - means) * weights).mean(0)
    return float(means.mean()), float(by_image @ by_image)


def mean_rate(fooled: Marks, counted: Marks) -> tuple[float, Interval]:
    """The mean over targets or seeds of each one's rate, from (rows, images) outcomes.

    Wilson's interval is taken at the number of independent trials that has the mean's variance
    (Korn and Graubard, 1998).
    """
    mean = float(((fooled & counted).sum(1) / counted.sum(1)).mean())
    variance = _mean_and_variance(fooled.astype(float), counted)[1]
    fewest, most = float(counted.sum(1).min()), float(counted.sum())
    trials = min(max(mean * (1 - mean) / variance, fewest), most) if variance > 1e-12 else fewest
    return mean, wilson(mean * trials, trials)


def paired_difference(first: Marks, second: Marks, counted: Marks) -> Difference:
    """`first`'s mean rate less `second`'s, with a test that flips each image's sign."""
    changes = first.astype(float) - second
    mean, variance = _mean_and_variance(changes, counted)
    by_image = (changes * counted / counted.sum(1, keepdims=True)).mean(0)
    by_image = by_image[np.abs(by_image) > 1e-12]
    if len(by_image) > _MOST_TO_FLIP:
        continuous = max(abs(mean) - np.abs(by_image).min(), 0)
        p = 2 * NormalDist().cdf(-continuous / math.sqrt(by_image @ by_image))
    else:
        signs = np.random.default_rng(0).integers(2, size=(_FLIPS, len(by_image)), dtype=np.int8)
        as_far = np.abs((2 * signs - 1) @ by_image) >= abs(mean) - 1e-12
        p = (int(as_far.sum()) + 1) / (_FLIPS + 1)
    # As if one more image were won, and one lost, or a few that differ would seem to settle it.
    half = _Z * math.sqrt(variance + 2 / counted.any(0).sum() ** 2)
    return Difference(mean, (max(mean - half, -1), min(mean + half, 1)), p)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them is the level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)[order.argsort()].tolist()


def binomial_tail(successes: int, trials: int, chance: float) -> float:
    """The probability of this many or more."""
    outcomes = range(successes, trials + 1)
    return sum(math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in outcomes)
