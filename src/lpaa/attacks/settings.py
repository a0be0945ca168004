"""From recipes to an attack. A keyword setting goes to the part that has a field of its name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, ClassVar

from lpaa.attacks.attack import Attack
from lpaa.attacks.derivatives import Derivative
from lpaa.attacks.estimators import Estimator, Mean
from lpaa.attacks.filters import Filter
from lpaa.attacks.inits import GMIPI, LPAPI, PI, Init, RandomInit, Zero
from lpaa.attacks.objectives import Objective
from lpaa.attacks.rules import Momentum, Rule
from lpaa.attacks.samplers import LPA, Point, Sampler
from lpaa.attacks.views import View
from lpaa.errors import InputError, require_choice, require_known

INITS: dict[str, Init] = {
    "none": Zero(),
    "random": RandomInit(),
    "gmipi": GMIPI(),
    "lpapi": LPAPI(),
    "pi": PI(),
}
_OWN_SETTINGS = ("eps", "norm", "steps", "alpha", "seed", "one_view")
_SINGLE: dict[str, tuple[type, Any]] = {
    "sampler": (Sampler, Point()),
    "estimator": (Estimator, Mean()),
    "rule": (Rule, Momentum()),
    "init": (Init, Zero()),
}
_SEVERAL: dict[str, type] = {"views": View, "filters": Filter, "derivatives": Derivative}


class Recipe:
    """A named set of parts and settings. Call it with settings of your own to get an `Attack`.

    `lpaa list attacks` shows the settings of each, and `docs/attacks.md` explains them.
    """

    def __init__(
        self, name: str, /, *parts: Any, summary: str = "", paper: str = "", **settings: Any
    ) -> None:
        self.name, self.summary, self.paper = name, summary, paper
        self.parts, self.settings = parts, settings

    dials: ClassVar[Mapping[str, Any]] = {}
    """Settings that belong to no part, with their defaults."""

    def turned(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings, with the dials replaced by what they stand for."""
        return settings

    def __call__(self, *misplaced: object, **settings: Any) -> Attack:
        if misplaced:
            raise InputError(
                "A recipe takes keyword settings, and gives the attack to call: "
                "lpaa.LPAA(eps=16 / 255)(model, images, labels)."
            )
        return combine([self], settings)

    def __repr__(self) -> str:
        return f"<Recipe {self.name}: {self.summary} ({self.paper})>"


def combine(recipes: Sequence[Recipe], settings: Mapping[str, Any]) -> Attack:
    """`init` swaps the init, for a part or one of the names in `INITS`."""
    name, slots = "+".join(recipe.name for recipe in recipes), _slots(recipes)
    settings = _defaults(recipes, slots, settings) | dict(settings)
    for recipe in recipes:
        settings = recipe.turned(settings)
    if "init" in settings:
        slots["init"] = [_init(settings.pop("init"))]
    slots["objective"] = [Objective()]
    known = _names([part for parts in slots.values() for part in parts])
    mixes = any(part.partners_needed() for slot in (*_SINGLE, "views") for part in slots[slot])
    own = _OWN_SETTINGS + ("pool",) * mixes
    require_known(name, settings, [*(d for r in recipes for d in r.dials), *own, *known, "init"])
    if settings.get("norm") == "l2" and "eps" not in settings:
        raise InputError("An L2 budget has no default. Give eps, such as 10 for 224 × 224 images.")

    def configured(part: Any) -> Any:
        mine = {known[s][1]: v for s, v in settings.items() if s in known and known[s][0] is part}
        return replace(part, **mine) if mine else part

    parts: dict[str, Any] = {slot: tuple(map(configured, each)) for slot, each in slots.items()}
    parts |= {slot: parts[slot][0] for slot in (*_SINGLE, "objective")}
    parts["objective"] = replace(parts["objective"], derivatives=parts.pop("derivatives"))
    attack = Attack(name=name, **parts, **{s: settings[s] for s in own if s in settings})
    # Not in `Attack` itself, whose inits search with steps that may be this long.
    if attack.step_size == 0 or (attack.norm == "linf" and attack.step_size >= 1):
        raise InputError(
            f"alpha is a fraction of the pixel range, such as 1.6/255; got {attack.step_size:g}."
        )
    return attack


def settings_of(attack: Attack) -> dict[str, Any]:
    """Every setting that the attack's parts take, with its present value."""
    own = {name: getattr(attack, name) for name in _OWN_SETTINGS}
    known = _names([attack.objective, *attack.parts])
    return own | {name: getattr(part, field) for name, (part, field) in known.items()}


def _slots(recipes: Sequence[Recipe]) -> dict[str, list[Any]]:
    if not recipes:
        raise InputError("Name an attack, such as lpaa.")
    name, count = Counter(recipe.name for recipe in recipes).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name} is named twice. Leave one out.")
    kinds = {slot: kind for slot, (kind, _) in _SINGLE.items()} | _SEVERAL
    slots: dict[str, list[Any]] = {slot: [] for slot in kinds}
    owners: dict[object, str] = {}
    parts = [(recipe.name, part) for recipe in recipes for part in recipe.parts]
    has_lpa = any(isinstance(part, LPA) for _, part in parts)
    for owner, part in parts:
        slot = next((slot for slot, kind in kinds.items() if isinstance(part, kind)), None)
        if slot is None:
            raise InputError(
                f"{part!r:.60} is none of: {', '.join(k.__name__ for k in kinds.values())}."
            )
        if (has_lpa and slot == "sampler" and part.yields_to_lpa) or (
            slot in _SINGLE and part in slots[slot]
        ):
            continue
        place = slot if slot in _SINGLE else type(part).__name__
        if owners.setdefault(place, owner) != owner or (slot in _SINGLE and slots[slot]):
            raise InputError(
                f"{owners[place]} and {owner} cannot be combined: each has its own {place}, "
                "and an attack has only one. Leave one out."
            )
        slots[slot].append(part)
    return slots | {slot: slots[slot] or [usual] for slot, (_, usual) in _SINGLE.items()}


def _defaults(
    recipes: Sequence[Recipe], slots: dict[str, list[Any]], given: Mapping[str, Any]
) -> dict[str, Any]:
    defaults: dict[str, Any] = {"one_view": isinstance(slots["sampler"][0], LPA)}
    chosen: dict[str, Any] = {}
    for recipe in recipes:
        for name, value in recipe.settings.items():
            if chosen.setdefault(name, value) != value and name not in given:
                raise InputError(f"{recipe.name} and an attack before it differ in {name}. Set it.")
    if given.get("norm") == "l2":
        chosen.pop("alpha", None)  # a recipe's is an L∞ step
    return defaults | chosen


def _init(init: Init | str | None) -> Init:
    if isinstance(init, Init):
        return init
    init = "none" if init is None else init
    require_choice("init", init, INITS)
    return INITS[init]


def _names(parts: Sequence[Any]) -> dict[str, tuple[Any, str]]:
    """Each setting's part and field. A name that is taken twice becomes `part.field`."""
    found = [
        (part, field.name)
        for part in parts
        if is_dataclass(part)
        for field in fields(part)
        if field.name != "derivatives"
    ]
    uses = Counter([*_OWN_SETTINGS, "pool", "init", *(name for _, name in found)])
    return {
        name if uses[name] == 1 else f"{type(part).__name__.lower()}.{name}": (part, name)
        for part, name in found
    }
