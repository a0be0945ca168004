"""`--dry-run`: what the missing work will take on this machine, from a few timed passes."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from lpaa.bench.grid.contents import reader_of
from lpaa.bench.grid.plan import Plan
from lpaa.bench.grid.stages import Stage
from lpaa.bench.grid.units import AttackUnit, ScoreUnit
from lpaa.bench.grid.workbench import Workbench
from lpaa.bench.job import run_engine
from lpaa.bench.predict import logits_for
from lpaa.data.images import encode_png
from lpaa.engine.state import own_autograd_state


@dataclass(frozen=True)
class Cost:
    what: str
    images: int
    gradients: int
    seconds: float
    bytes: int


def estimate(plan: Plan, stages: Sequence[Stage], bench: Workbench) -> list[Cost]:
    costs, passes, made = [], Counter[str](), 0
    for stage in stages:
        for unit in stage.scores():
            if isinstance(unit, ScoreUnit):
                passes[unit.ledger] += len(unit.keys)
        if stage.attacks:
            costs.append(_attack_cost(stage.attacks, bench))
            made += costs[-1].images
    pixels = reader_of(plan.grid["sets"][0])(Path(plan.grid["images"][0]["file"]))
    seconds = 0.0
    for ledger, judge in plan.judges:
        if count := made + passes[ledger]:
            (model,) = bench.use((judge.model.ref,), images=len(plan.grid["images"]))
            rows = 4 if bench.device.type == "cpu" else 64
            forward = partial(logits_for, model, pixels.expand(rows, -1, -1, -1))
            each = bench.kept(("seconds", judge.model.ref), partial(_seconds, forward)) / rows
            seconds += count * each * judge.passes
    scored = made * len(plan.judges) + passes.total()
    return [*costs, Cost("Scoring", scored, 0, seconds, 150 * scored)]


def _attack_cost(units: Sequence[AttackUnit], bench: Workbench) -> Cost:
    unit, images = units[0], sum(len(each.data) for each in units)
    pixels, attack = unit.read(unit.data.items[0].path), unit.entry.build()
    models = bench.use(unit.surrogates)

    def seconds_per_gradient() -> float:
        engine = run_engine(
            attack, models, unit.read, pixels.shape, unit.planned, precision=unit.precision
        )
        rows = engine.chunk_size
        points = (pixels.to(engine.device) / 255).repeat(rows, 1, 1, 1)
        labels = torch.zeros(rows, dtype=torch.long, device=engine.device)
        with own_autograd_state(engine.device):
            return _seconds(lambda: engine.evaluate(points, labels).loss.cpu()) / rows / len(models)

    each = (
        bench.kept((unit.surrogates, attack.objective, unit.read), seconds_per_gradient)
        if unit.cost
        else 0
    )
    # Adversarial noise hardly compresses.
    size = len(encode_png(pixels)) + math.ceil(0.9 * pixels.numel())
    what = f"{unit.entry.label} from {' + '.join(model.name for model in models)}"
    return Cost(what, images, images * unit.cost, images * unit.cost * each, images * size)


def _seconds(work: Callable[[], object]) -> float:
    work()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
