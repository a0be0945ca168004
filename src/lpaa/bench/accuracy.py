"""Read the labels as a model does, and name the cause if it gets too few clean images right.

Labels that are off by one, or a second normalisation, make any attack look perfect.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lpaa.bench.predict import predict
from lpaa.bench.statistics import Marks, binomial_tail
from lpaa.data.dataset import Dataset, Item
from lpaa.data.numbering import Numbering, by_models_names, imagenet_names
from lpaa.errors import InputError
from lpaa.models.classifier import Classifier
from lpaa.models.inspected import Inspected
from lpaa.models.specs import IMAGENET

log = logging.getLogger("lpaa")
Read = Callable[[Path], Tensor]

FEWEST_TO_REFUSE = 20
_MOST_TRIED = 48
_REORDER = "Models must share one order of classes: reorder its outputs in a file.py:function."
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
    way, *others = _candidates(data, model)
    trial = (
        None if _is_right_at_a_glance(data, model, read, way, others) else _Trial(data, model, read)
    )
    if trial and others:
        way = _best_reading(_Trial(data, model, read, rivals=[way, *others]), way, others)
    if data.is_settled and way.classes != (earlier := data.numbering).classes:
        name = next(name for name in way.classes if way.classes[name] != earlier.classes[name])
        _refuse_unless(
            force,
            f"{model.name} has {name!r} as class {way.classes[name]}, and an earlier model has it "
            f"as {earlier.classes[name]}. {_REORDER}",
        )
        return data
    data = _in_range(data.numbered(way), model)
    cause, is_sure = trial.cause_of_mistakes(way) if trial else (None, False)
    if trial and cause:
        count = f"{trial.right(way).sum()} of {len(trial.data)}"
        _refuse_unless(
            force or not (is_sure or len(data) >= FEWEST_TO_REFUSE),
            f"{model.name} gets only {count} clean images right. {cause}",
        )
    return data


def _refuse_unless(is_allowed: bool, message: str) -> None:
    if not is_allowed:
        raise InputError(f"{message} To go on as it is, pass --force.")
    log.warning("%s", message)


def _is_right_at_a_glance(
    data: Dataset, model: Inspected, read: Read, way: Numbering, others: list[Numbering]
) -> bool:
    """A longer look is needed if the user chose the preprocessing, or may have trained the head."""
    is_known = model.is_published and model.classes == 1000
    glance = _Trial(data, model, read, 8 if is_known else 16)
    right = glance.right(way).sum()
    is_good = right >= (0.75 if is_known else 1) * len(glance.data) > 1
    return bool(is_good) and all(glance.right(other).sum() < right for other in others)


def _best_reading(trial: "_Trial", usual: Numbering, others: list[Numbering]) -> Numbering:
    best = max([usual, *others], key=lambda each: trial.right(each).sum())
    right, before, model = trial.right(best), trial.right(usual), trial.model
    # With 1,001 outputs it is likelier that the model is off by one than the labels.
    if not trial.is_surely_better(right, before) or model.classes == 1001:
        return usual
    log.info(
        "With classes %s, %s gets %d of %d clean images right, against %d. Using that.",
        best.rule, model.name, right.sum(), len(trial.data), before.sum(),
    )  # fmt: skip
    return best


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
    ways = [way for way in data.numberings if way.may_fit(model.classes)]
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
    """A model's answers on a random few of the images.

    Those in use come first, after any of the source's on which the `rivals` disagree.
    """

    def __init__(
        self, data: Dataset, model: Inspected, read: Read, count: int = _MOST_TRIED,
        rivals: Sequence[Numbering] = (),
    ) -> None:  # fmt: skip
        telling = islice((i for i in _disputed(data, rivals) if _is_readable(i.path, read)), count)
        items = list(dict.fromkeys([*telling, *data.shuffled()[:count]]))[:count]
        chosen = {item.id for item in items}
        if len(items) < min(count, FEWEST_TO_REFUSE):
            spare = (item for item in data.all_items[: 4 * count] if item.id not in chosen)
            items += islice((i for i in spare if _is_readable(i.path, read)), count - len(items))
        self.data, self.model, self._read = replace(data, items=tuple(items)), model, read

    @cached_property
    def predicted(self) -> NDArray[np.int64]:
        return self._predicted_by(self.model)

    def _predicted_by(self, model: Inspected) -> NDArray[np.int64]:
        return predict(model, [item.path for item in self.data], self._read).classes

    def right(self, way: Numbering, shift: int = 0) -> Marks:
        return self.predicted == self.data.numbered(way).labels.numpy() + shift

    def is_surely_better(self, first: Marks, second: Marks) -> bool:
        """Far above both chance and `second`."""
        wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
        luck = binomial_tail(int(first.sum()), len(first), 1 / self.model.classes)
        is_sure = luck < 1e-4 and first.mean() >= 0.5
        return bool(is_sure and wins >= max(3 * losses + 2, len(first) / 8))

    def cause_of_mistakes(self, way: Numbering) -> tuple[str | None, bool]:
        """A cause with its cure, and whether it is certain however few the images are."""
        right, model = self.right(way), self.model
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
        if cause := self._other_order(way):
            return cause, False
        is_poor = is_near_chance(float(right.mean()), model.classes)
        is_stuck = len(set(self.predicted.tolist())) == 1 < len({item.label for item in self.data})
        # Where one class is commonest, a model that always names it is well above chance.
        if is_stuck and (is_poor or (~right).sum() >= 6):
            cause = f"It gives every image class {self.predicted[0]}. Check its weights, that it "
            cause += "returns logits, and its normalisation: lpaa hands it images in [0, 1]."
            return cause, False
        if is_poor:
            return "Check that the labels are in its class order, and its normalisation.", False
        return None, False

    def _other_order(self, way: Numbering) -> str | None:
        """A weak model merges classes. Only a mistake makes it swap them."""
        labels = self.data.numbered(way).labels.numpy()
        answers = {}
        for label in np.unique(labels).tolist():
            ((commonest, times),) = Counter(self.predicted[labels == label].tolist()).most_common(1)
            answers[label] = commonest if times >= max(3, 0.6 * (labels == label).sum()) else label
        moved = {label: answer for label, answer in answers.items() if answer != label}
        swapped = [label for label, answer in moved.items() if answer in moved]
        reordered = self.predicted == np.array([answers[label] for label in labels.tolist()])
        is_one_to_one = len(set(moved.values())) == len(moved)
        if not (swapped and is_one_to_one and self.is_surely_better(reordered, self.right(way))):
            return None
        name = next(name for name, number in way.classes.items() if number == swapped[0])
        shown = f" ({name})" * (not name.isdecimal())
        cure = _REORDER if self.data.is_settled else "Give its order with --classes FILE."
        return (
            f"With its classes in another order it gets {reordered.sum()}: it takes class "
            f"{swapped[0]}{shown} for class {moved[swapped[0]]}. {cure}"
        )

    def _better_normalisation(self, way: Numbering) -> str | None:
        right, model = self.right(way), self.model.model
        if self.model.is_published or (~right).sum() < 7:
            return None
        own = model if isinstance(model, Classifier) else None
        labels, found = self.data.numbered(way).labels.numpy(), {}
        for text, (mean, std) in _NORMALISATIONS.items():
            if len(mean) in (1, self.model.shape[0]):
                other = Classifier(
                    own.network if own else model, name=text, size=self.model.size, mean=mean,
                    std=std, bgr=bool(own and own.bgr), background=bool(own and own.background),
                )  # fmt: skip
                try:
                    inspected = Inspected(other, self.model.shape[1:], quiet=True)
                    found[text] = self._predicted_by(inspected) == labels
                except InputError:  # it may check its input's range, or overflow
                    continue
        text, best = max(found.items(), key=lambda each: each[1].sum(), default=("", right))
        wins, losses = int((best & ~right).sum()), int((right & ~best).sum())
        if binomial_tail(wins, wins + losses, 0.5) < 0.01 and self.is_surely_better(best, right):
            return f"With {text} after its name it gets {best.sum()}, so state its normalisation."
        return None


def _disputed(data: Dataset, ways: Sequence[Numbering]) -> Iterable[Item]:
    labels = {item.label or "" for item in data.all_items} if ways else ()
    names = {name for name in labels if len({way.classes[name] for way in ways}) > 1}
    return replace(data, items=tuple(i for i in data.all_items if i.label in names)).shuffled()


def _is_readable(path: Path, read: Read) -> bool:
    try:
        read(path)
    except InputError:
        return False
    return True
