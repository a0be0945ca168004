"""Keyword settings: each goes to the part that has a field of that name."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from lpaa.attacks.attack import Attack
from lpaa.attacks.inits import GMIPI, LPAPI, PI, Init, RandomInit, Zero
from lpaa.errors import InputError, require_choice

INITS: dict[str, Init] = {
    "none": Zero(),
    "random": RandomInit(),
    "gmipi": GMIPI(),
    "lpapi": LPAPI(),
    "pi": PI(),
}
_OWN_SETTINGS = ("eps", "steps", "alpha", "seed", "one_view")
_SINGLE_PARTS = ("sampler", "objective", "estimator", "rule", "init")


class Recipe:
    """A named set of parts. Call it with settings to get an `Attack`.

    `lpaa list attacks` shows the settings of each, and `docs/attacks.md` explains them.
    """

    def __init__(self, name: str, summary: str, paper: str, **parts: Any) -> None:
        self.name, self.summary, self.paper, self.parts = name, summary, paper, parts

    def __call__(self, **settings: Any) -> Attack:
        return configure(Attack(name=self.name, **self.parts), settings)

    def __repr__(self) -> str:
        return f"<Recipe {self.name}: {self.summary} ({self.paper})>"


def settings_of(attack: Attack) -> dict[str, Any]:
    """Every setting that the attack's parts take, with its present value."""
    settings = {name: getattr(attack, name) for name in _OWN_SETTINGS}
    for part in (*(getattr(attack, slot) for slot in _SINGLE_PARTS), *attack.views):
        settings |= {name: getattr(part, name) for name in _field_names(part)}
    return settings


def configure(attack: Attack, settings: Mapping[str, Any]) -> Attack:
    """Apply settings. `init` swaps the init, for a part or one of the names in `INITS`."""
    settings = dict(settings)
    init = settings.pop("init", attack.init)
    if not isinstance(init, Init):
        init = "none" if init is None else init
        require_choice("init", init, INITS)
        init = INITS[init]
    attack = replace(attack, init=init)

    known = settings_of(attack)
    for name in settings:
        if name not in known:
            raise InputError(
                f"{attack.name} has no setting {name!r}. It takes: {', '.join(known)}, init."
            )

    def apply(part: Any) -> Any:
        own = {name: settings[name] for name in _field_names(part) if name in settings}
        return replace(part, **own) if own else part

    attack = replace(
        attack,
        views=tuple(map(apply, attack.views)),
        **{slot: apply(getattr(attack, slot)) for slot in _SINGLE_PARTS},
        **{name: settings[name] for name in _OWN_SETTINGS if name in settings},
    )
    # Not in `Attack` itself, whose inits search with steps that may be this long.
    if not 0 < attack.step_size < 1:
        raise InputError(
            f"alpha is a fraction of the pixel range, such as 1.6/255; got {attack.step_size:g}."
        )
    return attack


def _field_names(part: Any) -> list[str]:
    return [field.name for field in fields(part)] if is_dataclass(part) else []
