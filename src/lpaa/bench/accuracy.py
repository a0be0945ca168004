"""Read the labels as a model does, and refuse it if it gets too few clean images right.

Labels that are off by one, or a second normalisation, make any attack look perfect.
"""

import logging
from collections.abc import Sequence

from lpaa.bench.mistakes import REORDER, cause_of_mistakes
from lpaa.bench.trial import FEWEST_TO_REFUSE, Read, Trial
from lpaa.data.dataset import Dataset
from lpaa.data.numbering import Numbering, by_models_names, imagenet_names
from lpaa.errors import InputError
from lpaa.models.inspected import Inspected

log = logging.getLogger("lpaa")


def settled(data: Dataset, model: Inspected, read: Read, *, force: bool = False) -> Dataset:
    """The data set with one numbering, which has been checked on this model."""
    if not data.is_labelled:
        return data
    way, *others = _candidates(data, model)
    is_plain = _is_right_at_a_glance(data, model, read, way, others)
    trial = None if is_plain else Trial(data, model, read)
    if trial and others:
        better = _better_reading(trial, way, others)
        if not better:  # the images in use may be those on which the readings agree
            disputed = Trial(data, model, read, ahead=_disputed(data, [way, *others]))
            better = _better_reading(disputed, way, others)
        way = better or way
    if data.is_settled and way.classes != (earlier := data.numbering).classes:
        name = next(name for name in way.classes if way.classes[name] != earlier.classes[name])
        _refuse_unless(
            force,
            f"{model.name} has {name!r} as class {way.classes[name]}, and an earlier model has it "
            f"as {earlier.classes[name]}. {REORDER}",
        )
        return data
    data = _in_range(data.numbered(way), model)
    cause, is_sure = cause_of_mistakes(trial, way) if trial else (None, False)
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
    glance = Trial(data, model, read, 8 if is_known else 16)
    right = glance.right(way).sum()
    is_good = right >= (0.75 if is_known else 1) * len(glance.data) > 1
    return bool(is_good) and all(glance.right(other).sum() < right for other in others)


def _disputed(data: Dataset, ways: Sequence[Numbering]) -> set[str]:
    labels = {item.label or "" for item in data.all_items}
    return {name for name in labels if len({way.classes[name] for way in ways}) > 1}


def _better_reading(trial: Trial, usual: Numbering, others: list[Numbering]) -> Numbering | None:
    best = max([usual, *others], key=lambda each: trial.right(each).sum())
    right, before, model = trial.right(best), trial.right(usual), trial.model
    # With 1,001 outputs it is likelier that the model is off by one than the labels.
    if not trial.is_surely_better(right, before) or model.classes == 1001:
        return None
    log.info(
        "With classes %s, %s gets %d of %d clean images right, against %d. Using that.",
        best.rule, model.name, right.sum(), len(trial.data), before.sum(),
    )  # fmt: skip
    return best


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
