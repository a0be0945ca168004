"""The registries as tables, for `lpaa list` and for the docs."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from lpaa.attacks.l2t import LearnedChains
from lpaa.attacks.recipes import MIFGSM, REGISTRY
from lpaa.attacks.settings import settings_of


class Catalogue(NamedTuple):
    headers: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    note: str


def attacks() -> Catalogue:
    usual, rows = settings_of(MIFGSM()), []
    for name, recipe in REGISTRY.items():
        attack = recipe()
        own = {k: v for k, v in settings_of(attack).items() if k not in usual or usual[k] != v}
        if recipe.dials:
            own = dict(recipe.dials) | {k: v for k, v in own.items() if k not in ("steps", "alpha")}
        cost = "about " * isinstance(attack.estimator, LearnedChains) + str(attack.cost)
        settings = _text(own) + " pool" * bool(attack.partners_needed)
        rows.append((name, recipe.summary, recipe.paper, settings, cost))
    return Catalogue(
        ("Name", "Method", "Paper", "Settings", "Gradients"),
        rows,
        "Gradients are per image. Join names with +, as in dim+lpa+pi. What a name leaves open is "
        f"as in mifgsm, whose settings are {', '.join(usual)} and init.",
    )


def defenses() -> Catalogue:
    from lpaa.defenses.registry import DEFENSES

    rows = [
        (name, kind.summary, kind.paper, _text({f.name: f.default for f in fields(kind)}))
        for name, kind in DEFENSES.items()
    ]
    note = "Settings follow a colon, as in jpeg:quality=95 or nrp:weights=NRP.pth,dynamic=true."
    return Catalogue(("Name", "Method", "Paper", "Settings"), rows, note)


def suites() -> Catalogue:
    from lpaa.bench.grid.entries import entries_of
    from lpaa.bench.grid.suite import built_in_names, load_suite

    rows = []
    for name in built_in_names():
        suite = load_suite(name)
        gradients = sum(entry.build().cost for entry in entries_of(suite))
        rows.append((name, suite.description, f"{gradients:,}"))
    note = "Gradients are per image, over all attacks. `lpaa bench NAME --dry-run` gives the time."
    return Catalogue(("Name", "What it measures", "Gradients"), rows, note)


CATALOGUES = {"attacks": attacks, "defenses": defenses, "suites": suites}


def _text(settings: Mapping[str, Any]) -> str:
    def written(value: Any) -> str:
        if not isinstance(value, float):
            return str(value).lower()
        in_levels = round(value, 3) != value and round(value * 255, 6).is_integer()
        return f"{value * 255:g}/255" if in_levels else f"{value:.3g}"

    return " ".join(f"{name}={written(value)}" for name, value in settings.items())
