"""95% intervals. The image is the unit: it is what gets counted and resampled."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


def wilson(successes: float, trials: float) -> Interval:
    """Wilson's score interval, which stays honest near 0% and 100%."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return (
        0.0 if successes == 0 else centre - half,
        1.0 if successes == trials else centre + half,
    )


def mean_rate(fooled: NDArray[np.bool_], counted: NDArray[np.bool_]) -> tuple[float, Interval]:
    """The mean over targets of each one's rate, from (targets, images) outcomes.

    Targets fail on the same hard images, so their rates are not independent. Resampling images
    gives the mean's variance, and Wilson's interval is taken at the number of independent trials
    that has that variance (Korn and Graubard, 1998).
    """
    hits = fooled & counted
    mean = float((hits.sum(1) / counted.sum(1)).mean())
    images = fooled.shape[1]
    generator = np.random.default_rng(0)
    resampled = []
    for _ in range(_RESAMPLES):
        repeats = np.bincount(generator.integers(images, size=images), minlength=images)
        if (totals := counted @ repeats).all():
            resampled.append((hits @ repeats / totals).mean())
    variance = float(np.var(resampled))
    fewest, most = float(counted.sum(1).min()), float(counted.sum())
    trials = np.clip(mean * (1 - mean) / variance, fewest, most) if variance > 1e-12 else fewest
    return mean, wilson(mean * float(trials), float(trials))
