"""From predictions to success rates. docs/scores.md says what each means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lpaa.bench.statistics import Interval, Marks, mean_rate

Classes = NDArray[np.int64]


@dataclass(frozen=True)
class Outcome:
    """What one target made of each image of one adversarial set."""

    scored: Marks
    """Whether the image has been attacked and scored at all."""
    correct: Marks
    """Right when clean. Without labels, every image."""
    fooled: Marks
    """Without labels, the same as `changed`."""
    changed: Marks

    @classmethod
    def of(
        cls, clean: Classes, adversarial: Classes, labels: Classes | None, wanted: Classes | None
    ) -> Self:
        """A prediction of -1 has not been made yet."""
        scored, truth = (clean >= 0) & (adversarial >= 0), clean if labels is None else labels
        fooled = adversarial != truth if wanted is None else adversarial == wanted
        return cls(
            scored, scored & (clean == truth), scored & fooled, scored & (adversarial != clean)
        )


def rate(outcomes: Sequence[Outcome], hit: str, among: str) -> tuple[float | None, Interval | None]:
    """The mean of the outcomes' shares of `hit` images. None if one has no images to count."""
    if not outcomes or not all(getattr(each, among).any() for each in outcomes):
        return None, None
    hits, counted = (np.stack([getattr(each, name) for each in outcomes]) for name in (hit, among))
    return mean_rate(hits, counted)


def rates(outcomes: Sequence[Outcome], *, labelled: bool) -> dict[str, Any]:
    """Over one target's seeds, or over several targets. Counts are sums."""
    judged = outcomes if labelled else []
    success, interval = rate(judged, "fooled", "correct")
    success_all, interval_all = rate(judged, "fooled", "scored")
    changed, interval_changed = rate(outcomes, "changed", "scored")
    counts = {
        "fooled": sum(int((each.fooled & each.correct).sum()) for each in judged),
        "clean_correct": sum(int(each.correct.sum()) for each in judged),
        "fooled_all": sum(int(each.fooled.sum()) for each in judged),
    }
    return {
        "clean_accuracy": rate(judged, "correct", "scored")[0],
        "success": success,
        "interval": interval,
        "success_all": success_all,
        "interval_all": interval_all,
        "prediction_changed": changed,
        "interval_changed": interval_changed,
        **(counts if labelled else dict.fromkeys(counts)),
        "changed": sum(int(each.changed.sum()) for each in outcomes),
        "scored": sum(int(each.scored.sum()) for each in outcomes),
        "images": min((int(each.scored.sum()) for each in outcomes), default=0),
    }
