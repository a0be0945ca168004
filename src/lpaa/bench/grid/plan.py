"""From a suite to `grid.json`, with every mistake named before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lpaa.bench import preflight
from lpaa.bench.grid import sets
from lpaa.bench.grid.entries import Entry, require_distinct
from lpaa.bench.grid.inputs import Inputs
from lpaa.bench.grid.judges import Judge, groups_of, judges_of
from lpaa.bench.grid.models import Facts
from lpaa.bench.grid.suite import Suite
from lpaa.bench.grid.units import AttackUnit
from lpaa.bench.job import versions
from lpaa.engine.paths import PRECISIONS
from lpaa.errors import require_choice
from lpaa.models.identity import is_same_network


@dataclass(frozen=True)
class Plan:
    grid: dict[str, Any]
    judges: list[tuple[str, Judge]]
    """Each with the key of its ledger."""
    attacks: dict[str, AttackUnit]
    """By run folder, each for all the images."""
    fingerprints: dict[str, list[float]]


def plan_for(suite: Suite, entries: Sequence[Entry], inputs: Inputs) -> Plan:
    require_choice("precision", suite.precision, PRECISIONS)
    for entry in entries:
        preflight.check_attack(entry.build(), inputs.data)
    specs = {name: suite.spec(name) for name in suite.targets}
    ensembles = [entry.surrogates for entry in entries]
    ensembles += [tuple(map(suite.spec, each.surrogate)) for each in suite.folders]
    inputs.load([*(spec for members in ensembles for spec in members), *specs.values()])
    facts = inputs.models.facts
    targets = {name: facts(spec) for name, spec in specs.items()}
    judges = judges_of(suite, [*targets.values()], inputs.models)
    groups = groups_of(suite, targets, judges)

    first, readers = (
        facts(ensembles[0][0]),
        {each: inputs.reader(each) for each in dict.fromkeys(ensembles)},
    )
    for members, read in readers.items():
        for spec in members:
            inputs.check_labels(facts(spec), first, read)
    for judge in judges:
        inputs.check_labels(judge.model, first, readers[ensembles[0]])

    own = [
        sets.own_set(each, readers[each.surrogates], inputs, suite.precision) for each in entries
    ]
    image_sets = [about for about, _ in own] + [
        sets.other_set(each, readers[members].channels, inputs, suite)
        for each, members in zip(suite.folders, ensembles[len(entries) :], strict=True)
    ]
    for about, members in zip(image_sets, ensembles, strict=True):
        about["surrogate"] = " + ".join(facts(spec).name for spec in members)
        about["white_box"] = [
            any(is_same_network(judge.model.identity, facts(spec).identity) for spec in members)
            for judge in judges
        ]
    _check_rows(image_sets, suite.reference)

    keyed = [(judge.key(), judge) for judge in judges]
    grid = _about(suite, inputs, first) | {
        "judges": [{"model": j.model.name, "defense": j.label, "key": key} for key, j in keyed],
        "groups": groups,
        "sets": image_sets,
    }
    fingerprints = {str(model.ref.key): model.fingerprint for model in inputs.models}
    return Plan(grid, keyed, {about["run"]: unit for about, unit in own}, fingerprints)


def _about(suite: Suite, inputs: Inputs, first: Facts) -> dict[str, Any]:
    data, names = inputs.data, first.class_names
    if data.is_labelled and data.numbering.base is None and not names:
        by_class = {number: name for name, number in data.numbering.classes.items()}
        names = [by_class.get(number, f"class {number}") for number in range(first.classes)]
    images = [
        {"id": item.id, "file": file, "sha256": digest}
        | dict(zip(("label", "target"), data.classes_of(item), strict=True))
        for item, file, digest in zip(data, inputs.files, inputs.hashes, strict=True)
    ]
    return {
        "title": suite.title,
        "description": suite.description,
        "reference": suite.reference,
        "suite": suite.model_dump(exclude_defaults=True),
        "versions": versions(),
        "labelled": data.is_labelled,
        "labels": data.summary(),
        "class_names": names,
        "images": images,
        "models": [model.description for model in inputs.models],
    }


def _check_rows(image_sets: Sequence[dict[str, Any]], reference: str | None) -> None:
    rows = ("{attack} from {surrogate} at {eps:g}, seed {seed},".format(**s) for s in image_sets)
    require_distinct("attacks and folders", rows)
    if reference is not None:
        require_choice("reference", reference, dict.fromkeys(s["attack"] for s in image_sets))
