"""Defences by name, with settings after a colon: `jpeg:quality=95`."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lpaa.defenses import Defense, is_plain
from lpaa.defenses.hgd import HGD
from lpaa.defenses.nrp import NRP
from lpaa.defenses.simple import JPEG, BitReduction, RandomResizePad
from lpaa.errors import InputError, require_known
from lpaa.values import parse_settings, split_assignments

Defenses = str | Defense | Sequence[str | Defense | None] | None
"""None or `"none"` is the bare target."""

DEFENSES: dict[str, type[Defense]] = {
    kind.name: kind for kind in (BitReduction, JPEG, RandomResizePad, NRP, HGD)
}


def get_defense(name: str, /, **settings: Any) -> Defense:
    """Build a defence from the text that the command line takes, and any further settings."""
    name, _, text = name.partition(":")
    kind = DEFENSES.get(name.strip().lower())
    if kind is None:
        raise InputError(f"No defence is named {name!r}. Choose from: {', '.join(DEFENSES)}, none.")
    settings = parse_settings(split_assignments(text) if text else []) | settings
    require_known(kind.name, settings, [field.name for field in fields(kind)])
    return kind(**settings)


def resolve_defenses(defenses: Defenses) -> list[Defense | None]:
    given = [defenses] if isinstance(defenses, str | Defense | None) else list(defenses) or [None]
    if not all(isinstance(each, str | Defense | None) for each in given):
        raise InputError(f"A defence must be a name or an lpaa.Defense; got {given!r:.60}.")
    built = [None if d == "none" else get_defense(d) if isinstance(d, str) else d for d in given]
    by_label: dict[str | None, Defense | None] = {}
    for guard in built:
        first = by_label.setdefault(guard.label if guard else None, guard)
        if first and guard and not _are_same(first, guard):
            raise InputError(
                f"Two defences would both be shown as {guard.label}. Give each its own name, or a "
                "field that tells them apart."
            )
    return list(by_label.values())


def _are_same(first: Defense, second: Defense) -> bool:
    """Of two with one label."""
    pairs = ((getattr(first, each.name), getattr(second, each.name)) for each in fields(first))
    return type(first) is type(second) and all(
        one is other or (is_plain(one) and is_plain(other)) for one, other in pairs
    )


def below(text: str, folder: Path) -> str:
    """A defence's text, with the path of its weights taken from `folder`."""
    name, colon, settings = text.partition(":")
    assignments = [each.partition("=") for each in split_assignments(settings) if each]
    return (
        name
        + colon
        + ",".join(
            f"{key}={folder / Path(value.strip()).expanduser()}"
            if key.strip() == "weights"
            else key + equals + value
            for key, equals, value in assignments
        )
    )
