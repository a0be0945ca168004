"""Read the labels as a model does, and name the cause if it gets too few clean images right.

Labels that are off by one, or a second normalisation, make any attack look perfect.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lpaa.bench.predict import predict
from lpaa.bench.statistics import Marks, binomial_tail
from lpaa.data.dataset import Dataset
from lpaa.data.numbering import Numbering, by_models_names, imagenet_names
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier
from lpaa.models.inspected import Inspected
from lpaa.models.specs import IMAGENET

log = logging.getLogger("lpaa")
Read = Callable[[Path], Tensor]

FEWEST_TO_REFUSE = 20
_MOST_TRIED = 48
_NORMALISATIONS = {
    "no mean or std": ([0.0], [1.0]),
    "mean=imagenet,std=imagenet": (IMAGENET["mean"], IMAGENET["std"]),
    "mean=0.5,std=0.5": ([0.5], [0.5]),
    "mean=0,std=1/255": ([0.0], [1 / 255]),
}


def settled(data: Dataset, model: Inspected, read: Read, *, force: bool = False) -> Dataset:
    """The data set with one numbering, which has been checked on this model."""
    if not data.is_labelled:
        return data
    usual, *others = _candidates(data, model)
    # A glance is enough if it goes well. Preprocessing that the user gave needs a longer one.
    glance = _Trial(data, model, read, 8 if model.is_published else 16)
    right = glance.right(usual).sum()
    if right >= (0.75 if model.is_published else 1) * len(glance.data) > 1 and all(
        glance.right(other).sum() < right for other in others
    ):
        return _in_range(data.numbered(usual), model)

    trial = _Trial(data, model, read, _MOST_TRIED)
    best = max([usual, *others], key=lambda each: trial.right(each).sum())
    # With 1,001 outputs it is likelier that the model is off by one than the labels.
    if trial.is_surely_better(trial.right(best), trial.right(usual)) and model.classes != 1001:
        log.info(
            "With classes %s, %s gets %d of %d clean images right, against %d. Using that.",
            best.rule, model.name, trial.right(best).sum(), len(trial.data),
            trial.right(usual).sum(),
        )  # fmt: skip
        usual = best
    data = _in_range(data.numbered(usual), model)
    cause, is_sure = trial.cause_of_mistakes(usual)
    if cause:
        count = f"{trial.right(usual).sum()} of {len(trial.data)}"
        message = f"{model.name} gets only {count} clean images right. {cause}"
        if (is_sure or len(data) >= FEWEST_TO_REFUSE) and not force:
            raise InputError(f"{message} To go on as it is, pass --force.")
        log.warning("%s", message)
    return data


def is_near_chance(accuracy: float, classes: int) -> bool:
    return accuracy <= 1 / classes + 0.15 * (1 - 1 / classes)


def class_names(model: Inspected) -> list[str] | None:
    names = getattr(model.model, "class_names", None)
    if names and len(names) == model.classes:
        return list(names)
    return imagenet_names() if model.classes == 1000 and model.is_published else None


def _candidates(data: Dataset, model: Inspected) -> list[Numbering]:
    if data.stated:
        return list(data.numberings)
    ways = [way for way in data.numberings if way.count in (None, model.classes)]
    names, known = data.numberings[0].classes, class_names(model)
    if known and data.numberings[0].base is None and (matched := by_models_names(names, known)):
        ways.insert(0, matched)
    if not ways:
        listed = ", ".join(list(names)[:5]) + ", …" * (len(names) > 5)
        raise InputError(
            f"{data.source} has {len(names)} classes ({listed}), and {model.name} has "
            f"{model.classes}. Say which is which with --classes FILE, a list of the model's "
            "classes with one name per line. Or pass --labels none."
        )
    distinct: list[Numbering] = []
    for way in ways:
        distinct += [way] * all(way.classes != each.classes for each in distinct)
    return distinct


def _in_range(data: Dataset, model: Inspected) -> Dataset:
    way = data.numbering
    for item in data:
        for name in filter(None, (item.label, item.target)):
            if way.classes[name] >= model.classes:
                first = way.base or 0
                raise InputError(
                    f"{data.place_of(item)}: class {name} is out of range. {model.name} has "
                    f"{model.classes} classes, numbered {first} to {model.classes - 1 + first} "
                    f"here.{' If the labels count from 1, pass --label-base 1.' * (way.base == 0)}"
                )
    return data


class _Trial:
    """A model's answers on a random few of the images. Those in use come first."""

    def __init__(self, data: Dataset, model: Inspected, read: Read, count: int) -> None:
        items = list(data.shuffled()[:count])
        chosen = {item.id for item in items}
        if len(items) < min(count, FEWEST_TO_REFUSE):
            spare = (item for item in data.all_items[: 4 * count] if item.id not in chosen)
            items += islice((i for i in spare if _is_readable(i.path, read)), count - len(items))
        self.data, self._model, self._read = replace(data, items=tuple(items)), model, read

    @cached_property
    def predicted(self) -> NDArray[np.int64]:
        return self._predicted_by(self._model)

    def _predicted_by(self, model: Inspected) -> NDArray[np.int64]:
        return predict(model, [item.path for item in self.data], self._read).classes

    def right(self, way: Numbering, shift: int = 0) -> Marks:
        return self.predicted == self.data.numbered(way).labels.numpy() + shift

    def is_surely_better(self, first: Marks, second: Marks) -> bool:
        """Far above both chance and `second`."""
        wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
        luck = binomial_tail(int(first.sum()), len(first), 1 / self._model.classes)
        is_sure = luck < 1e-4 and first.mean() >= 0.5
        return bool(is_sure and wins >= max(3 * losses + 2, len(first) / 8))

    def cause_of_mistakes(self, way: Numbering) -> tuple[str | None, bool]:
        """A cause with its cure, and whether it is certain however few the images are."""
        right, model = self.right(way), self._model
        if self.is_surely_better(higher := self.right(way, 1), right):
            return (
                f"Its answer is one higher on {higher.sum()}. If it has a background class first, "
                f"name it as {model.name},background=true."
                + " If the labels count from 0, pass --label-base 0."
                * (way.base == 1),
                not self.data.stated,
            )
        if self.is_surely_better(lower := self.right(way, -1), right):
            return f"Its answer is one lower on {lower.sum()}: the labels count from 1.", False
        if cause := self._better_normalisation(way):
            return cause, False
        if is_near_chance(float(right.mean()), model.classes):
            cause = "Check that the labels are in its class order, and its normalisation."
            if len(set(self.predicted.tolist())) == 1 < len({item.label for item in self.data}):
                cause = f"It gives every image class {self.predicted[0]}. Check its weights, and "
                cause += "its normalisation: lpaa hands it images in [0, 1]."
            return cause, False
        return None, False

    def _better_normalisation(self, way: Numbering) -> str | None:
        right, model = self.right(way), self._model.model
        if self._model.is_published or (~right).sum() < 7:
            return None
        own = model if isinstance(model, Classifier) else None
        labels, found = self.data.numbered(way).labels.numpy(), {}
        for text, (mean, std) in _NORMALISATIONS.items():
            if len(mean) in (1, self._model.shape[0]):
                other = Classifier(
                    own.network if own else model, name=text, size=self._model.size, mean=mean,
                    std=std, bgr=bool(own and own.bgr), background=bool(own and own.background),
                )  # fmt: skip
                try:
                    inspected = Inspected(other, self._model.shape[1:], quiet=True)
                    found[text] = self._predicted_by(inspected) == labels
                except InputError:  # it may check its input's range, or overflow
                    continue
        text, best = max(found.items(), key=lambda each: each[1].sum(), default=("", right))
        wins, losses = int((best & ~right).sum()), int((right & ~best).sum())
        if binomial_tail(wins, wins + losses, 0.5) < 0.01 and self.is_surely_better(best, right):
            return f"With {text} after its name it gets {best.sum()}, so state its normalisation."
        return None


def _is_readable(path: Path, read: Read) -> bool:
    try:
        read(path)
    except InputError:
        return False
    return True
