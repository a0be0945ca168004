"""What is still to do, as stages: a set's attack units, then the units that score it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lpaa.bench.grid import contents
from lpaa.bench.grid.contents import reader_of
from lpaa.bench.grid.plan import Plan
from lpaa.bench.grid.store import QUALITY, Store
from lpaa.bench.grid.units import AttackUnit, QualityUnit, ScoreUnit, Unit
from lpaa.data.files import key_of
from lpaa.data.images import Reader
from lpaa.data.run_folder import images_of

_GRADIENTS_PER_UNIT = 2500
_PASSES_PER_UNIT = 1024

Shard = tuple[int, int]
"""Its number from 0, and how many there are."""


@dataclass(frozen=True)
class Stage:
    attacks: list[AttackUnit]
    scores: Callable[[], list[Unit]]
    """Ask when the attacks are done. Before that, it gives those of the images that exist."""
    later_work: int = 0
    """Of scoring the images that the attacks will make."""


class Stages:
    """Shards take turns in a list of all units, which is the same whatever is done already."""

    def __init__(self, plan: Plan, store: Store, shard: Shard, *, tidy: bool = True) -> None:
        self._plan, self._store, self._shard, self._tidy = plan, store, shard, tidy
        self._grid, self._turn = plan.grid, 0
        self._images = plan.grid["images"]

    def __iter__(self) -> Iterator[Stage]:
        sets = self._grid["sets"]
        for image_set in {key_of(each["reading"]): each for each in sets}.values():
            yield Stage([], partial(self._clean_scores, image_set, self._mine(image_set)))
        for image_set in {each.get("run", at): each for at, each in enumerate(sets)}.values():
            blocks = self._mine(image_set)
            attacks = self._attacks(image_set, blocks) if "run" in image_set else []
            passes = sum(judge.passes for _, judge in self._plan.judges)
            later = passes * sum(len(unit.data) for unit in attacks)
            yield Stage(attacks, partial(self._scores, image_set, blocks), later)

    def _mine(self, image_set: contents.ImageSet) -> list[range]:
        size = self._grid["suite"].get("images_per_unit") or _images_per_unit(image_set)
        count, (number, shards) = len(self._images), self._shard
        blocks = [range(first, min(first + size, count)) for first in range(0, count, size)]
        mine = blocks[(number - self._turn) % shards :: shards]
        self._turn += len(blocks)
        return mine

    def _attacks(self, image_set: contents.ImageSet, blocks: list[range]) -> list[AttackUnit]:
        run, whole = contents.run_of(self._store, image_set), self._plan.attacks[image_set["run"]]
        if self._tidy and (manifest := run.manifest()):
            with run.locked(wait=True):
                done = contents.finished_ids(run, self._grid, tidy=True)
                if manifest["images"] != len(images_of(run.chunks())):
                    run.save_summary(manifest)  # after a kill
        else:
            done = contents.finished_ids(run, self._grid)
        units, items = [], whole.data.items
        for block in blocks:
            if positions := {items[at].id: at for at in block if items[at].id not in done}:
                data = replace(whole.data, items=tuple(items[at] for at in positions.values()))
                units.append(replace(whole, data=data.portable(), positions=positions))
        return units

    def _clean_scores(self, image_set: contents.ImageSet, blocks: list[range]) -> list[Unit]:
        keys = contents.clean_keys(self._grid, image_set)
        files = {at: (self._images[at]["file"], keys[at]) for block in blocks for at in block}
        return list(self._score_units(files, reader_of(image_set)))

    def _scores(self, image_set: contents.ImageSet, blocks: list[range]) -> list[Unit]:
        made, read = (
            contents.adversarial_files(self._store, self._grid, image_set),
            reader_of(image_set),
        )
        files = {at: made[at] for block in blocks for at in block if at in made}
        units: list[Unit] = list(self._score_units(files, Reader(channels=read.channels)))
        clean, known = (
            contents.clean_keys(self._grid, image_set),
            self._store.ledger(QUALITY).rows(),
        )
        unmeasured = [at for at, (_, key) in files.items() if clean[at] + key not in known]
        for some in _pieces(unmeasured, _PASSES_PER_UNIT):
            pairs = [(self._images[at]["file"], files[at][0]) for at in some]
            units.append(
                QualityUnit(
                    self._store.path, read, pairs, [clean[at] + files[at][1] for at in some]
                )
            )
        return units

    def _score_units(self, files: dict[int, tuple[str, str]], read: Reader) -> Iterator[ScoreUnit]:
        # One target after another, so that each is set up once.
        for ledger, judge in sorted(self._plan.judges, key=lambda each: each[1].model.name):
            known = self._store.ledger(ledger).rows()
            passes = judge.passes
            missing = [at for at, (_, key) in files.items() if key not in known]
            for some in _pieces(missing, max(32, _PASSES_PER_UNIT // passes)):
                yield ScoreUnit(
                    self._store.path, ledger, judge.model.ref, judge.text, read,
                    [self._images[at]["id"] for at in some], [files[at][0] for at in some],
                    [files[at][1] for at in some], self._forward_passes(judge.model.name), passes,
                )  # fmt: skip

    def _forward_passes(self, model: str) -> int:
        passes = sum(judge.passes for _, judge in self._plan.judges if judge.model.name == model)
        return len(self._images) * passes


def _images_per_unit(image_set: contents.ImageSet) -> int:
    """About a minute's work on a CPU, and enough rows to fill a GPU."""
    pixels = max(math.prod(image_set["reading"]["size"] or (224, 224)), 56 * 56)
    images = _GRADIENTS_PER_UNIT / max(image_set["gradients"] or 0, 16) * 224**2 / pixels
    return max(4, 2 ** int(math.log2(images)))


def _pieces(values: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (values[first : first + size] for first in range(0, len(values), size))
