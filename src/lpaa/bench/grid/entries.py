"""A suite's grid, written out: one entry per adversarial set."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from lpaa.attacks.attack import Attack
from lpaa.attacks.registry import get_attack
from lpaa.bench.grid.suite import Suite
from lpaa.errors import InputError
from lpaa.models.specs import Spec
from lpaa.values import parse_value

MOST_ENTRIES = 10_000


@dataclass(frozen=True)
class Entry:
    label: str
    attack: str
    settings: Mapping[str, Any]
    surrogates: tuple[Spec, ...]
    family: str = ""
    """The label without the swept settings."""
    swept: Mapping[str, Any] = field(default_factory=dict)

    def build(self) -> Attack:
        """Anew in each process, since a part from a user's file cannot be sent to another."""
        try:
            return get_attack(self.attack, **self.settings)
        except InputError as error:
            raise InputError(f"In the attack {self.label}: {error}") from None


def entries_of(suite: Suite) -> list[Entry]:
    for kind in ("attacks", "targets", "defenses", "seeds", "eps", "surrogates"):
        require_distinct(kind, map(str, getattr(suite, kind)))
    for kind in ("settings", "sweeps"):
        for label in sorted(getattr(suite, kind).keys() - set(suite.attacks)):
            raise InputError(f"The suite has {kind} for {label!r}, which is not among its attacks.")
    if not (suite.attacks or suite.folders) or (suite.attacks and not suite.surrogates):
        raise InputError("A suite needs the lists attacks, surrogates and targets.")
    entries: list[Entry] = []
    for members, label in product(suite.surrogates, suite.attacks):
        surrogates = tuple(map(suite.spec, members))
        if not surrogates:
            raise InputError("One of the suite's surrogates is an empty list. Leave it out.")
        for entry in _variants(suite, label, surrogates):
            entries.append(entry)
            if len(entries) > MOST_ENTRIES:
                raise InputError(f"The suite makes over {MOST_ENTRIES:,} sets of images. Split it.")
    return entries


def _variants(suite: Suite, label: str, surrogates: tuple[Spec, ...]) -> Iterator[Entry]:
    own, sweep = (_flat(each.get(label, {})) for each in (suite.settings, suite.sweeps))
    pieces = str(own.pop("attack", label)).split("+")
    folder = suite.start_of(label)
    name = "+".join(str(folder / piece.strip()) if ".py:" in piece else piece for piece in pieces)
    for setting, values in sweep.items():
        if not isinstance(values, list) or not values or setting in own:
            raise InputError(f"The sweep of {setting} must be a list, and not among the settings.")
        require_distinct(f"sweep of {setting}", map(str, values))
    for setting, key in (("seed", "seeds"), ("eps", "eps")):
        if setting in own | sweep and (len(getattr(suite, key)) > 1 or setting in sweep):
            raise InputError(f"{label} sets {setting}, which the suite's own list {key} varies.")
    for *values, eps, seed in product(*sweep.values(), suite.eps, suite.seeds):
        swept = dict(zip(sweep, values, strict=True))
        shared = {"eps": eps, "seed": seed, "norm": suite.norm, "targeted": suite.targeted}
        given = {k: v for k, v in shared.items() if v is not None} | own | swept
        settings = {k: parse_value(v) if isinstance(v, str) else v for k, v in given.items()}
        text = [f"{k}={str(v).lower()}" for k, v in swept.items()]
        yield Entry(" ".join([label, *text]), name, settings, surrogates, label, swept)


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads the setting `lpa.n` as a table."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        inner = value if isinstance(value, Mapping) else {"": value}
        flat |= {f"{name}.{key}".rstrip("."): each for key, each in inner.items()}
    return flat


def require_distinct(kind: str, names: Iterable[str]) -> None:
    for name, uses in Counter(names).items():
        if uses > 1:
            raise InputError(f"{name} is in the suite's {kind} twice. Leave one out, or rename it.")
