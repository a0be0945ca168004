"""From entries, targets and data to `grid.json`, with every mistake named before any long work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lpaa.attacks.attack import Attack
from lpaa.bench import preflight, saved
from lpaa.bench.grid.entries import Entry, require_distinct
from lpaa.bench.grid.models import Facts, Planner
from lpaa.bench.grid.store import Store
from lpaa.bench.grid.suite import Folder, Suite
from lpaa.bench.grid.units import AttackUnit
from lpaa.bench.grid.workbench import ModelRef, Workbench
from lpaa.bench.job import pool_sample, versions
from lpaa.bench.predict import read_ahead
from lpaa.bench.settings import run_key, run_settings
from lpaa.data.dataset import Dataset
from lpaa.data.files import file_hash, key_of
from lpaa.data.images import Reader, image_size
from lpaa.defenses import Defense
from lpaa.defenses.registry import below, resolve_defenses
from lpaa.engine.engine import Engine
from lpaa.engine.paths import PRECISIONS
from lpaa.errors import InputError, require_choice, require_number
from lpaa.models.identity import is_same_network
from lpaa.models.inspected import require_same_classes
from lpaa.models.loading import resolve
from lpaa.models.specs import Spec, parse_size
from lpaa.values import parse_value


@dataclass(frozen=True)
class Judge:
    """A target behind a defence."""

    model: Facts
    defense: Defense | None
    defense_text: str | None
    defense_label: str | None
    key: str


@dataclass
class Plan:
    grid: dict[str, Any]
    judges: list[Judge]
    attacks: dict[str, AttackUnit] = field(default_factory=dict)
    """By run folder, each for all the images."""


class Planning:
    def __init__(
        self,
        suite: Suite,
        folder: Path,
        data: Dataset,
        store: Store,
        bench: Workbench,
        force: bool,
        channels: int | None = None,
    ) -> None:
        require_choice("precision", suite.precision, PRECISIONS)
        preflight.check_present(data)
        for place in {item.path.parent for item in data}:
            if place.resolve().is_relative_to(store.path.resolve()):
                raise InputError(
                    f"{store.path} holds the images to attack. Give --out a new folder."
                )
        self.suite, self.folder, self.data, self.store, self.force = (
            suite,
            folder,
            data,
            store,
            force,
        )
        self.channels = channels
        self.planner = Planner(bench, store.memo)
        self.files = [str(item.path.absolute()) for item in data]
        self.hashes = list(map(store.memo.file_hash, self.files))
        self.data_key = key_of([(i.id, i.label, i.target) for i in data], self.hashes)
        self.planner.once(lambda: preflight.check_readable(map(Path, self.files)), self.data_key)
        is_fixed = suite.size not in (None, "native")
        self.usual_size = (
            parse_size("size", suite.size) if is_fixed else image_size(Path(self.files[0]))
        )
        self._facts: dict[Spec, Facts] = {}
        self._readers: dict[tuple[Spec, ...], Reader] = {}

    def plan(self, entries: Sequence[Entry]) -> Plan:
        attacks = [entry.build() for entry in entries]
        for attack in attacks:
            preflight.check_attack(attack, self.data)
        targets = [Spec.parse(name).below(self.folder) for name in self.suite.targets]
        members = [
            tuple(Spec.parse(n).below(self.folder) for n in f.surrogate) for f in self.suite.folders
        ]
        ensembles = list(dict.fromkeys([*(entry.surrogates for entry in entries), *members]))
        self._load(targets, [spec for specs in ensembles for spec in specs])
        judges = self._judges([self._facts[spec] for spec in targets])
        first = self._facts[ensembles[0][0]]
        for specs in ensembles:
            self._readers[specs] = read = self._reader(specs)
            for model in (self._facts[spec] for spec in specs):
                self._check_labels(model, first, read)
        for judge in judges:
            self._check_labels(judge.model, first, self._readers[ensembles[0]])

        plan = Plan(self._grid(judges, first), judges)
        made = [
            self._own_set(entry, attack, plan)
            for entry, attack in zip(entries, attacks, strict=True)
        ]
        made += [self._other_set(*pair) for pair in zip(self.suite.folders, members, strict=True)]
        for image_set, surrogates in made:
            image_set["surrogate"] = " + ".join(model.name for model in surrogates)
            image_set["white_box"] = [
                any(is_same_network(judge.model.identity, each.identity) for each in surrogates)
                for judge in judges
            ]
            plan.grid["sets"].append(image_set)
        _check_rows(plan.grid)
        return plan

    def _load(self, targets: list[Spec], surrogates: list[Spec]) -> None:
        """Name every model that cannot be had, and not only the first."""
        specs, refusals = list(dict.fromkeys([*surrogates, *targets])), []
        steps: list[Any] = [self._check_name, self._look_at]
        for step in steps:
            for spec in specs:
                try:
                    step(spec)
                except InputError as error:
                    refusals.append(str(error))
            if refusals:
                raise InputError("\n".join(refusals))
        require_distinct("targets", (self._facts[spec].name for spec in targets))

    def _check_name(self, spec: Spec) -> None:
        if not self.planner.is_known(spec, self.usual_size):
            resolve(spec)

    def _look_at(self, spec: Spec) -> None:
        self._facts[spec] = self.planner.facts(spec, self.usual_size)

    def _judges(self, targets: list[Facts]) -> list[Judge]:
        judges = []
        for typed in self.suite.defenses or ["none"]:
            (guard,) = resolve_defenses(text := below(typed, self.folder))
            is_alone = guard is not None and guard.own_classifier is not None
            for model in [self.planner.facts(text, self.usual_size)] if is_alone else targets:
                key = key_of(model.ref.key, _identity(guard))
                judges.append(
                    Judge(model, guard, text if guard else None, typed if guard else None, key)
                )
        if not judges:
            raise InputError("The suite has no targets. List some, or pass --target MODEL.")
        return judges

    def _reader(self, specs: tuple[Spec, ...]) -> Reader:
        models = [self._facts[spec] for spec in specs]
        preflight.check_ensemble(models)
        own = next(filter(None, (model.size for model in models)), None)
        size = self.planner.once(
            lambda: preflight.attacked_size(self.suite.size, own, models[0].name, self.data),
            self.data_key, self.suite.size, own,
        )  # fmt: skip
        return Reader(size and tuple(size), self.suite.fit, self.channels or models[0].shape[0])

    def _check_labels(self, model: Facts, first: Facts, read: Reader) -> None:
        if self.data.is_labelled:
            require_same_classes(model.name, model.classes, first.classes, first.name)
        self.data = self.planner.settled(self.data, self.data_key, model, read, self.force)

    def _grid(self, judges: list[Judge], first: Facts) -> dict[str, Any]:
        data, names = self.data, first.class_names
        if data.is_labelled and data.numbering.base is None and not names:
            by_class = {number: name for name, number in data.numbering.classes.items()}
            names = [by_class.get(number, str(number)) for number in range(first.classes)]
        return {
            "title": self.suite.title,
            "description": self.suite.description,
            "suite": self.suite.model_dump(exclude_defaults=True),
            "versions": versions(),
            "labelled": data.is_labelled,
            "labels": data.summary(),
            "class_names": names,
            "images": [
                {"id": item.id, "file": file, "sha256": digest}
                | dict(zip(("label", "target"), data.classes_of(item), strict=True))
                for item, file, digest in zip(data, self.files, self.hashes, strict=True)
            ],
            "models": [facts.description for facts in self._facts.values()],
            "judges": [
                {"model": j.model.name, "defense": j.defense_label, "key": j.key} for j in judges
            ],
            "groups": self._groups(judges),
            "reference": self.suite.reference,
            "sets": [],
        }

    def _groups(self, judges: list[Judge]) -> dict[str, list[int]]:
        """A target's name stands for it undefended, and a defence's for every target behind it."""
        names = {
            typed: self._facts[Spec.parse(typed).below(self.folder)].name
            for typed in self.suite.targets
        }
        groups = {}
        for group, members in self.suite.groups.items():
            for member in members:
                if member not in names and member not in self.suite.defenses:
                    raise InputError(
                        f"{member} is in the group {group}, but not among the targets or defenses."
                    )
            groups[group] = [
                position
                for position, judge in enumerate(judges)
                if (judge.defense_label or "none") in members
                or (judge.defense is None and judge.model.name in map(names.get, members))
            ]
        return {group: positions for group, positions in groups.items() if positions}

    def _own_set(
        self, entry: Entry, attack: Attack, plan: Plan
    ) -> tuple[dict[str, Any], list[Facts]]:
        models, read = (
            [self._facts[spec] for spec in entry.surrogates],
            self._readers[entry.surrogates],
        )
        data, bench, refs = self.data, self.planner.bench, tuple(model.ref for model in models)
        pool = pool_sample(data).portable() if attack.partners_needed else None
        if pool:
            attack = replace(attack, pool=(partners := bench.pool(pool, read)))
            truth = data.labels if data.is_labelled else None
            attack.check_pool(truth, data.ids, partners.images.shape[1:])
        settings = run_settings(attack, [model.description for model in models], read, data)
        facts = [ref.key for ref in refs], settings["attack"]["objective"], vars(read)
        if attack.cost:
            self.planner.once(lambda: self._check_gradients(entry, attack, refs, read), *facts)
        name = re.sub(r"[^a-z0-9]+", "-", f"{entry.label} {Path(models[0].name).name}".lower())[:60]
        run = self.store.run(name.strip("-") or "run", run_key(settings, self.suite.precision))
        place, cost = run.path.relative_to(self.store.path).as_posix(), attack.cost * len(models)
        plan.attacks[place] = AttackUnit(
            self.store.path, run.path, entry, refs, read, data, {}, pool, len(data),
            self.suite.precision, cost,
        )  # fmt: skip
        about: dict[str, Any] = {
            "attack": entry.label,
            "family": entry.family or entry.label,
            "swept": entry.swept,
        }
        about |= {name: getattr(attack, name) for name in ("eps", "norm", "seed", "targeted")}
        about |= {"run": place, "reading": _plain(read), "gradients": cost}
        return about | {"settings": settings["attack"]}, models

    def _check_gradients(
        self, entry: Entry, attack: Attack, refs: tuple[ModelRef, ...], read: Reader
    ) -> None:
        models = self.planner.bench.use(refs)
        shape = torch.Size((read.channels, *(read.size or models[0].shape[1:])))
        try:
            engine = Engine([each.model for each in models], attack.objective, shape, workload=0)
            preflight.check_gradients(engine, self.data, replace(read, size=(shape[1], shape[2])))
        except InputError as error:
            raise InputError(f"In {entry.label} from {models[0].name}: {error}") from None

    def _other_set(
        self, folder: Folder, specs: tuple[Spec, ...]
    ) -> tuple[dict[str, Any], list[Facts]]:
        path = self.folder / Path(folder.path).expanduser()
        images = saved.from_other_tool(
            path, self.data, targeted=folder.targeted, fit=folder.fit, whole=False
        )
        sizes = list(read_ahead(image_size, images.files.values()))
        is_native = len(set(sizes)) > 1
        if is_native and sizes != list(map(image_size, images.files)):
            raise InputError(f"The images of {path} must have one size, or their originals' sizes.")
        eps = self.suite.eps[0] or "16/255" if folder.eps is None else folder.eps
        require_number("A folder's eps", eps := parse_value(str(eps)))
        read = Reader(None if is_native else sizes[0], images.fit, self._readers[specs].channels)
        label, files = folder.label or path.name, [str(f.absolute()) for f in images.files.values()]
        return {
            "attack": label, "family": label, "swept": {}, "eps": eps, "seed": 0,
            "norm": self.suite.norm or "linf", "targeted": folder.targeted, "reading": _plain(read),
            "gradients": folder.gradients,
            "files": dict(zip(images.data.ids, files, strict=True)),
            "content": key_of([*map(self.store.memo.file_hash, files)]),
        }, [self._facts[spec] for spec in specs]  # fmt: skip


def _plain(read: Reader) -> dict[str, Any]:
    return vars(read) | {"size": read.size and list(read.size)}


def _identity(defense: Defense | None) -> Any:
    if defense is None:
        return None
    settings = {k: v for k, v in vars(defense).items() if k in defense.__dataclass_fields__}
    if weights := settings.get("weights"):
        path = Path(weights).expanduser()
        files = sorted(path.glob("*.*")) if path.is_dir() else [path]
        settings["weights"] = [(file.name, file_hash(file)) for file in files]
    return defense.name, settings


def _check_rows(grid: dict[str, Any]) -> None:
    rows = ("{attack} from {surrogate} at {eps:g}, seed {seed},".format(**s) for s in grid["sets"])
    require_distinct("attacks and folders", rows)
    labels = dict.fromkeys(image_set["attack"] for image_set in grid["sets"])
    require_choice("reference", grid["reference"] or next(iter(labels)), labels)
