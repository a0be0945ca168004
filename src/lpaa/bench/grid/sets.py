"""Each set of adversarial images, as `grid.json` describes it: ours, and other tools'."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lpaa.attacks.attack import Attack
from lpaa.attacks.inputs import check_budget
from lpaa.bench import preflight, saved
from lpaa.bench.grid.entries import Entry
from lpaa.bench.grid.inputs import Inputs
from lpaa.bench.grid.suite import Folder, Suite
from lpaa.bench.grid.units import AttackUnit
from lpaa.bench.grid.workbench import ModelRef
from lpaa.bench.job import pool_sample
from lpaa.bench.predict import read_ahead
from lpaa.bench.settings import run_key, run_settings
from lpaa.data.files import key_of
from lpaa.data.images import Reader, image_size
from lpaa.errors import InputError
from lpaa.values import parse_value


def own_set(
    entry: Entry, read: Reader, inputs: Inputs, precision: str
) -> tuple[dict[str, Any], AttackUnit]:
    """Also the unit that would make all its images."""
    attack, data, store = entry.build(), inputs.data, inputs.store
    models = list(map(inputs.models.facts, entry.surrogates))
    refs = tuple(model.ref for model in models)
    pool = pool_sample(data).portable() if attack.partners_needed else None
    if pool:
        attack = replace(attack, pool=(partners := inputs.bench.pool(pool, read)))
        truth = data.labels if data.is_labelled else None
        attack.check_pool(truth, data.ids, partners.images.shape[1:])
    settings = run_settings(attack, [model.description for model in models], read, data)
    if attack.cost:
        facts = [ref.key for ref in refs], settings["attack"]["objective"], vars(read)
        store.memo.once(lambda: _check_gradients(entry.label, attack, refs, read, inputs), *facts)
    name = re.sub(r"[^a-z0-9]+", "-", f"{entry.label} {Path(models[0].name).name}".lower())
    run = store.run(name[:60].strip("-") or "run", run_key(settings, precision))
    cost = attack.cost * len(models)
    about = {
        "attack": entry.label,
        "family": entry.family or entry.label,
        "swept": entry.swept,
        **{name: getattr(attack, name) for name in ("eps", "norm", "seed", "targeted")},
        "reading": vars(read),
        "gradients": cost,
        "run": run.path.relative_to(store.path).as_posix(),
        "settings": settings["attack"],
    }
    return about, AttackUnit(
        store.path, run.path, entry, refs, read, data, {}, pool, len(data), precision, cost
    )


def _check_gradients(
    label: str, attack: Attack, refs: Sequence[ModelRef], read: Reader, inputs: Inputs
) -> None:
    models = inputs.bench.use(refs)
    try:
        preflight.check_gradients_of(models, attack.objective, inputs.data, read)
    except InputError as error:
        raise InputError(f"In {label} from {models[0].name}: {error}") from None


def other_set(folder: Folder, channels: int, inputs: Inputs, suite: Suite) -> dict[str, Any]:
    path = suite.start_of(folder.path) / Path(folder.path).expanduser()
    images = saved.from_other_tool(
        path, inputs.data, targeted=folder.targeted, fit=folder.fit, whole=False
    )
    sizes = list(read_ahead(image_size, images.files.values()))
    is_native = len(set(sizes)) > 1
    if is_native and sizes != list(map(image_size, images.files)):
        raise InputError(f"The images of {path} must have one size, or their originals' sizes.")
    eps = parse_value(str(folder.eps or suite.eps[0] or "16/255"))
    check_budget(eps, suite.norm or "linf")
    label, files = folder.label or path.name, [str(f.absolute()) for f in images.files.values()]
    return {
        "attack": label,
        "family": label,
        "swept": {},
        "eps": eps,
        "norm": suite.norm or "linf",
        "seed": 0,
        "targeted": folder.targeted,
        "reading": vars(Reader(None if is_native else sizes[0], images.fit, channels)),
        "gradients": folder.gradients,
        "files": dict(zip(images.data.ids, files, strict=True)),
        "content": key_of([*map(inputs.store.memo.file_hash, files)]),
    }
