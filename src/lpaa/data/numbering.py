"""From the labels as they are written to a model's classes. Often there are several ways."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lpaa.data.tables import read_text
from lpaa.errors import InputError

Classes = str | Path | Sequence[str] | Mapping[str, int]
"""`sorted`, a file, the names in the model's order, or each name's number."""

WORDNET_ID = re.compile(r"n[0-9]{8}")


@dataclass(frozen=True)
class Numbering:
    rule: str
    classes: Mapping[str, int]
    """By written label."""
    count: int | None = None
    """It can be right only for a model with this many classes."""
    base: int | None = None
    """The number of the first class, if labels are numbers."""

    def may_fit(self, classes: int) -> bool:
        """Numbers are let through, so that the row of one that is too large can be named."""
        is_in_range = self.base is not None or max(self.classes.values()) < classes
        return is_in_range and self.count in (None, classes)

    def __str__(self) -> str:
        if self.base is not None:
            return self.rule
        shown = [f"{name}={number}" for name, number in list(self.classes.items())[:12]]
        return f"{self.rule} ({', '.join(shown)}{', …' * (len(self.classes) > 12)})"


def from_base(base: int, names: Iterable[str]) -> Numbering:
    classes = {name: int(name) - base for name in names}
    return Numbering(f"counted from {base}", classes, base=base)


def of_numbers(names: Collection[str], bases: Sequence[int]) -> list[Numbering]:
    """A label of 0 proves that they count from 0."""
    lowest = min(map(int, names))
    return [from_base(base, names) for base in bases if base <= lowest]


def of_names(names: Collection[str]) -> list[Numbering]:
    """For class folders, and for labels in words. The likeliest comes first."""
    ordered = in_text_order(names)
    if all(map(WORDNET_ID.fullmatch, names)) and (known := imagenet_ids()).keys() >= set(names):
        classes = {name: known[name] for name in sorted(names)}
        return [Numbering("looked up among ImageNet's", classes, count=1000), ordered]
    if all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        return [ordered, *of_numbers(names, (0, 1))]
    return [ordered]


def with_numbers(names: Collection[str], numbers: Mapping[str, int]) -> list[Numbering]:
    """For labels in words, which may have numbers beside them. Those of all classes come first."""
    given = [
        Numbering("numbered as in that file", {name: n - base for name, n in numbers.items()})
        for base in (0, 1)
        if numbers and base <= min(numbers.values())
    ]
    whole = [way for way in given if max(way.classes.values()) < len({*numbers.values()})]
    return whole + of_names(names) + [way for way in given if way not in whole]


def in_text_order(names: Collection[str]) -> Numbering:
    """As torchvision's ImageFolder numbers them."""
    classes = {name: number for number, name in enumerate(sorted(names))}
    return Numbering("numbered in text order", classes, count=len(classes))


def by_models_names(names: Collection[str], known: Sequence[str]) -> Numbering | None:
    """If each name is that of exactly one class. A class may have several, between commas."""
    pairs = {(_plain(s), n) for n, text in enumerate(known) for s in [text, *text.split(",")]}
    uses, numbers = Counter(name for name, _ in pairs), dict(pairs)
    if any(uses[_plain(name)] != 1 for name in names):
        return None
    return Numbering("matched with the model's", {n: numbers[_plain(n)] for n in sorted(names)})


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def stated(classes: Classes, names: Collection[str]) -> Numbering:
    if classes == "sorted":
        return in_text_order(names)
    given: Any = _read_classes(Path(classes)) if isinstance(classes, str | Path) else classes
    if not isinstance(given, Mapping):
        for name, uses in Counter(given).items():
            if uses > 1 and name in names:
                raise InputError(f"The list of classes has {name!r} twice. Keep one.")
        given = {name: number for number, name in enumerate(given)}
    for name in sorted(names):
        if type(given.get(name)) is not int or given[name] < 0:
            raise InputError(f"The classes given have no number for {name!r}. Add it.")
    return Numbering("numbered as stated", {name: given[name] for name in sorted(names)})


def _read_classes(path: Path) -> Any:
    text = read_text(path.expanduser())
    if path.suffix.lower() != ".json":
        names = [line.strip() for line in text.strip().split("\n")]
        if "" in names:
            raise InputError(f"{path} has an empty line, which may or may not be a class. Drop it.")
        return names
    try:
        given = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(given, dict) and all(isinstance(name, str) for name in given.values()):
        return {name: int(number) for number, name in given.items() if number.isdecimal()}
    if not (isinstance(given, dict) or (isinstance(given, list) and {*map(type, given)} == {str})):
        raise InputError(f"{path} must hold a list of names, or an object of names and numbers.")
    return given


@cache
def imagenet_ids() -> dict[str, int]:
    return {id_: number for number, id_ in enumerate(_timms("imagenet_synsets.txt"))}


@cache
def imagenet_names() -> list[str]:
    lemmas = dict(line.split("\t") for line in _timms("imagenet_synset_to_lemma.txt"))
    return [lemmas[id_] for id_ in imagenet_ids()]


def _timms(name: str) -> list[str]:
    """One of timm's lists, without the seconds that its import takes."""
    package = Path(str(find_spec("timm").origin)).parent  # type: ignore[union-attr]
    return (package / "data" / "_info" / name).read_text(encoding="utf-8").splitlines()
