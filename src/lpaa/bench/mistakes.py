"""Why a model gets too few clean images right."""

from collections import Counter

import numpy as np

from lpaa.bench.statistics import binomial_tail
from lpaa.bench.trial import Trial
from lpaa.data.numbering import Numbering
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier
from lpaa.models.inspected import Inspected
from lpaa.models.specs import IMAGENET

REORDER = "Models must share one order of classes: reorder its outputs in a file.py:function."
_NORMALISATIONS = {
    "no mean or std": ([0.0], [1.0]),
    "mean=imagenet,std=imagenet": (IMAGENET["mean"], IMAGENET["std"]),
    "mean=0.5,std=0.5": ([0.5], [0.5]),
    "mean=0,std=1/255": ([0.0], [1 / 255]),
}


def is_near_chance(accuracy: float, classes: int) -> bool:
    return accuracy <= 1 / classes + 0.15 * (1 - 1 / classes)


def cause_of_mistakes(trial: Trial, way: Numbering) -> tuple[str | None, bool]:
    """A cause with its cure, and whether it is certain however few the images are."""
    right, model = trial.right(way), trial.model
    if trial.is_surely_better(higher := trial.right(way, 1), right):
        return (
            f"Its answer is one higher on {higher.sum()}. If it has a background class first, "
            f"name it as {model.name},background=true."
            + " If the labels count from 0, pass --label-base 0."
            * (way.base == 1),
            not trial.data.stated,
        )
    if trial.is_surely_better(lower := trial.right(way, -1), right):
        return f"Its answer is one lower on {lower.sum()}: the labels count from 1.", False
    if cause := _better_normalisation(trial, way):
        return cause, False
    if cause := _other_order(trial, way):
        return cause, False
    is_poor = is_near_chance(float(right.mean()), model.classes)
    if _is_stuck(trial, way, least_mistakes=1 if is_poor else 6):
        cause = f"It gives every image class {trial.predicted[0]}. Check its weights, that it "
        cause += "returns logits, and its normalisation: lpaa hands it images in [0, 1]."
        return cause, False
    if is_poor:
        return "Check that the labels are in its class order, and its normalisation.", False
    return None, False


def _is_stuck(trial: Trial, way: Numbering, least_mistakes: int) -> bool:
    """Where one class is commonest, a model that always names it is well above chance."""
    answers = {*trial.predicted.tolist()}
    if len(answers) > 1 or len({item.label for item in trial.data}) == 1:
        return False
    others = {name for name, number in way.classes.items() if number not in answers}
    rarer = Trial(trial.data, trial.model, trial.read, ahead=others)
    mistakes = int((~rarer.right(way)).sum())
    return {*rarer.predicted.tolist()} == answers and mistakes >= least_mistakes


def _other_order(trial: Trial, way: Numbering) -> str | None:
    """A weak model merges classes. Only a mistake makes it swap them."""
    labels = trial.data.numbered(way).labels.numpy()
    answers = {}
    for label in np.unique(labels).tolist():
        ((commonest, times),) = Counter(trial.predicted[labels == label].tolist()).most_common(1)
        answers[label] = commonest if times >= max(3, 0.6 * (labels == label).sum()) else label
    moved = {label: answer for label, answer in answers.items() if answer != label}
    while (cycling := moved.keys() & moved.values()) != moved.keys():
        moved = {label: moved[label] for label in sorted(cycling)}
    reordered = trial.predicted == np.array([moved.get(each, each) for each in labels.tolist()])
    if not (moved and trial.is_surely_better(reordered, trial.right(way))):
        return None
    first = min(moved)
    name = next(name for name, number in way.classes.items() if number == first)
    shown = f" ({name})" * (not name.isdecimal())
    cure = REORDER if trial.data.is_settled else "Give its order with --classes FILE."
    return (
        f"With its classes in another order it gets {reordered.sum()}: it takes class "
        f"{first}{shown} for class {moved[first]}. {cure}"
    )


def _better_normalisation(trial: Trial, way: Numbering) -> str | None:
    right, model = trial.right(way), trial.model.model
    if trial.model.is_published or (~right).sum() < 7:
        return None
    own = model if isinstance(model, Classifier) else None
    labels, found = trial.data.numbered(way).labels.numpy(), {}
    for text, (mean, std) in _NORMALISATIONS.items():
        if len(mean) in (1, trial.model.shape[0]):
            other = Classifier(
                own.network if own else model, name=text, size=trial.model.size, mean=mean,
                std=std, bgr=bool(own and own.bgr), background=bool(own and own.background),
            )  # fmt: skip
            try:
                inspected = Inspected(other, trial.model.shape[1:], quiet=True)
                found[text] = trial.predicted_by(inspected) == labels
            except InputError:  # it may check its input's range, or overflow
                continue
    text, best = max(found.items(), key=lambda each: each[1].sum(), default=("", right))
    wins, losses = int((best & ~right).sum()), int((right & ~best).sum())
    if binomial_tail(wins, wins + losses, 0.5) < 0.01 and trial.is_surely_better(best, right):
        return f"With {text} after its name it gets {best.sum()}, so state its normalisation."
    return None
