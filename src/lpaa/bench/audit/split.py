"""Which of a user's images teach the surrogates, and which are attacked."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest

from lpaa.bench.trial import FEWEST_TO_REFUSE
from lpaa.data.dataset import Dataset, Item
from lpaa.errors import InputError

_FEWEST_PER_CLASS = 10
_MOST_TO_FIT_PER_CLASS, _MOST_TO_FIT = 50, 1000


def _by_class(data: Dataset) -> dict[str, list[Item]]:
    classes = defaultdict(list)
    for item in data.shuffled():
        classes[str(item.label)].append(item)
    return classes


def in_turns(data: Dataset) -> Dataset:
    """One image of each class, then a second, and so on, so that any first few are balanced."""
    turns = chain.from_iterable(zip_longest(*_by_class(data).values()))
    items = tuple(filter(None, turns))
    return replace(data, items=items, all_items=items)


def split(data: Dataset) -> tuple[Dataset, Dataset]:
    """The images to fit heads on, and the others."""
    classes = _by_class(data)
    if len(classes) < 2:
        raise InputError(f"{data.source} has images of one class. An audit needs two or more.")
    needed = max(_FEWEST_PER_CLASS, math.ceil(2 * FEWEST_TO_REFUSE / len(classes)))
    short = [
        f"{name} has {len(items)}" for name, items in sorted(classes.items()) if len(items) < needed
    ]
    if short:
        raise InputError(
            f"An audit needs {needed} images of each class, half to fit the surrogates and half to "
            f"attack, and {', '.join(short[:5])}{', among others' * (len(short) > 5)}. "
            "Add images, leave those classes out, or bring a --surrogate."
        )
    most = max(needed // 2, min(_MOST_TO_FIT_PER_CLASS, _MOST_TO_FIT // len(classes)))
    fitted = {item.id for items in classes.values() for item in items[: min(len(items) // 2, most)]}
    return data.only(fitted), in_turns(data.only(set(data.ids) - fitted))
