"""Attacks by name, alone or joined with `+`."""

from typing import Any

from lpaa.attacks.attack import Attack
from lpaa.attacks.recipes import RECIPES
from lpaa.attacks.settings import configure
from lpaa.errors import InputError

REGISTRY = {recipe.name: recipe for recipe in RECIPES}


def get_attack(name: str, /, **settings: Any) -> Attack:
    """Build an attack from the name that the command line takes, such as `dim+lpa+pi`."""
    names = [each.strip().lower() for each in name.split("+")]
    parts: dict[str, Any] = {"views": ()}
    chosen_by: dict[str, str] = {}
    for each in names:
        if each not in REGISTRY:
            raise InputError(f"No attack is named {each!r}. Choose from: {', '.join(REGISTRY)}.")
        if names.count(each) > 1:
            raise InputError(f"{name!r} names {each} twice. Leave one out.")
        for slot, part in REGISTRY[each].parts.items():
            if slot == "views":
                parts[slot] += part
            elif parts.setdefault(slot, part) != part:
                raise InputError(
                    f"{chosen_by[slot]} and {each} cannot be combined: each has its own {slot}, "
                    "and an attack has only one. Leave one out."
                )
            chosen_by[slot] = each
    return configure(Attack(name="+".join(names), **parts), settings)
