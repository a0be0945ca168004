"""A judge is a target behind a defence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from lpaa.bench.grid.entries import require_distinct
from lpaa.bench.grid.models import Facts, KnownModels
from lpaa.bench.grid.suite import Suite
from lpaa.data.files import file_hash, key_of
from lpaa.defenses import Defense
from lpaa.defenses.registry import below, resolve_defenses
from lpaa.errors import InputError


@dataclass(frozen=True)
class Judge:
    model: Facts
    defense: Defense | None = None
    label: str | None = None
    """The defence as the suite names it."""
    text: str | None = None
    """The same, with whole paths."""

    @property
    def passes(self) -> int:
        return self.defense.passes if self.defense else 1

    def key(self) -> str:
        return key_of(self.model.ref.key, _identity(self.defense))


def judges_of(suite: Suite, targets: Sequence[Facts], models: KnownModels) -> list[Judge]:
    require_distinct("targets", (target.name for target in targets))
    judges: list[Judge] = []
    for label in suite.defenses or ["none"]:
        (guard,) = resolve_defenses(text := below(label, suite.start_of(label)))
        if guard is None:
            judges += map(Judge, targets)
        else:
            behind = targets if guard.own_classifier is None else [models.facts(text)]
            judges += [Judge(model, guard, label, text) for model in behind]
    if not judges:
        raise InputError("The suite has no targets. List some, or pass --target MODEL.")
    return judges


def groups_of(
    suite: Suite, targets: Mapping[str, Facts], judges: Sequence[Judge]
) -> dict[str, list[int]]:
    """A target's name stands for it undefended, and a defence's for every target behind it."""
    groups = {}
    for group, members in suite.groups.items():
        for member in members:
            if member not in targets and member not in suite.defenses:
                raise InputError(
                    f"{member} is in the group {group}, but not among the targets or defenses."
                )
        named = [targets[member] for member in members if member in targets]
        groups[group] = [
            position
            for position, judge in enumerate(judges)
            if (judge.label or "none") in members or (not judge.defense and judge.model in named)
        ]
    return {group: positions for group, positions in groups.items() if positions}


def _identity(defense: Defense | None) -> Any:
    if defense is None:
        return None
    settings = {each.name: getattr(defense, each.name) for each in fields(defense)}
    if weights := settings.get("weights"):
        path = Path(weights).expanduser()
        files = sorted(path.glob("*.*")) if path.is_dir() else [path]
        settings["weights"] = [(file.name, file_hash(file)) for file in files]
    return defense.name, settings
