"""Defences by name, with settings after a colon: `jpeg:quality=95`."""

import re
from dataclasses import fields
from typing import Any

from lpaa.defenses import Defense
from lpaa.defenses.hgd import HGD
from lpaa.defenses.nrp import NRP
from lpaa.defenses.simple import JPEG, BitReduction, RandomResizePad
from lpaa.errors import InputError
from lpaa.values import parse_settings

DEFENSES: dict[str, type[Defense]] = {
    kind.name: kind for kind in (BitReduction, JPEG, RandomResizePad, NRP, HGD)
}


def get_defense(name: str, /, **settings: Any) -> Defense:
    """Build a defence from the text that the command line takes, and any further settings."""
    name, _, text = name.partition(":")
    kind = DEFENSES.get(name.strip().lower())
    if kind is None:
        raise InputError(f"No defence is named {name!r}. Choose from: {', '.join(DEFENSES)}, none.")
    # A path may hold commas.
    settings = parse_settings(re.split(r",(?=\s*\w+=)", text) if text else []) | settings
    known = [field.name for field in fields(kind)]
    for setting in settings:
        if setting not in known:
            raise InputError(
                f"{kind.name} has no setting {setting!r}. It takes: {', '.join(known)}."
            )
    return kind(**settings)
