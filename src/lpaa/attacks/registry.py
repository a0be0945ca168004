"""Attacks by name, alone or joined with `+`."""

from typing import Any

from lpaa.attacks.attack import Attack
from lpaa.attacks.part import Part
from lpaa.attacks.recipes import REGISTRY
from lpaa.attacks.settings import Recipe, combine
from lpaa.errors import InputError
from lpaa.user_code import run_file


def get_attack(*pieces: str | Recipe | Part, **settings: Any) -> Attack:
    """Build an attack from names such as `dim+lpa+pi`, recipes, and parts of your own.

    >>> get_attack("dim+tim", eps=8 / 255) == get_attack(lpaa.DIM, lpaa.TIM, eps=8 / 255)
    """
    named = [each for p in pieces for each in (p.split("+") if isinstance(p, str) else [p])]
    return combine([_recipe(each) for each in named], settings)


def _instance(found: object) -> object:
    return found() if isinstance(found, type) and issubclass(found, Part) else found


def _recipe(piece: object) -> Recipe:
    if isinstance(piece, str) and ".py:" in piece:
        piece = run_file(piece.strip(), _instance).value
    if isinstance(piece, Recipe):
        return piece
    if isinstance(piece, Part):
        return Recipe(type(piece).__name__.lower(), piece)
    if not isinstance(piece, str):
        raise InputError(
            "An attack is made of names, recipes such as lpaa.DIM (not called), and parts such as "
            f"an instance of an lpaa.View; got {piece!r:.60}."
        )
    if (name := piece.strip().lower()) not in REGISTRY:
        raise InputError(
            f"No attack is named {name!r}. Give file.py:Part, or one of: {', '.join(REGISTRY)}."
        )
    return REGISTRY[name]
