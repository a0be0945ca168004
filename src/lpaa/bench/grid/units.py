"""Work units. Each is plain data, does the same in any process, and may be run twice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lpaa.bench import quality
from lpaa.bench.grid.entries import Entry
from lpaa.bench.grid.store import QUALITY, Store
from lpaa.bench.grid.workbench import ModelRef, Workbench
from lpaa.bench.job import Job
from lpaa.bench.predict import predict, read_ahead
from lpaa.bench.settings import run_key, run_settings
from lpaa.data.dataset import Dataset
from lpaa.data.files import key_of
from lpaa.data.images import Reader
from lpaa.data.run_folder import RunFolder, images_of
from lpaa.errors import InputError


@dataclass(frozen=True)
class AttackUnit:
    out: Path
    run: Path
    entry: Entry
    surrogates: tuple[ModelRef, ...]
    read: Reader
    data: Dataset
    positions: dict[str, int]
    pool: Dataset | None
    planned: int
    precision: str
    cost: int
    """Gradients per image."""

    @property
    def work(self) -> int:
        """In forward passes, of which a gradient takes about one on the fast paths."""
        return self.cost * len(self.data)

    def __call__(self, bench: Workbench) -> None:
        run, attack = RunFolder(self.run), self.entry.build()
        if self.pool:
            attack = replace(attack, pool=bench.pool(self.pool, self.read))
        surrogates = bench.use(self.surrogates)
        settings = run_settings(attack, [s.description for s in surrogates], self.read, self.data)
        if not self.run.name.endswith(run_key(settings, self.precision)):
            raise InputError(
                f"{self.entry.label} has changed since the work was planned. Run again."
            )
        job = Job(
            attack, surrogates, self.read, run, planned=self.planned, precision=self.precision
        )
        with Store(self.out).locked(key_of(self.run.name, self.data.ids)):
            with run.locked(wait=True):
                job.open(self.data)
                if not (self.run / "manifest.json").exists():
                    run.save_summary(job.manifest)
                done = images_of(run.chunks())
            job.attack_images(
                self.data.only(self.positions.keys() - done), self.positions, bench.advance
            )
            with run.locked(wait=True):
                run.save_summary(job.manifest)


@dataclass(frozen=True)
class ScoreUnit:
    out: Path
    ledger: str
    model: ModelRef
    defense: str | None
    read: Reader
    ids: Sequence[str]
    files: Sequence[str]
    keys: Sequence[str]
    planned: int
    passes: int
    """Forward passes per image."""

    @property
    def work(self) -> int:
        return self.passes * len(self.keys)

    def __call__(self, bench: Workbench) -> None:
        ledger = Store(self.out).ledger(self.ledger)
        if ledger.file_for(self.keys).exists():
            return
        (model,) = bench.use((self.model,), images=self.planned)
        defense, advance = bench.defense(self.defense) if self.defense else None, bench.advance
        classes, confidences = predict(
            model, [*map(Path, self.files)], self.read,
            advance and (lambda images: advance(images * self.passes)), defense, self.ids,
        )  # fmt: skip
        ledger.add(self.keys, [*zip(classes.tolist(), confidences.round(4).tolist(), strict=True)])


@dataclass(frozen=True)
class QualityUnit:
    out: Path
    read_clean: Reader
    pairs: Sequence[tuple[str, str]]
    keys: Sequence[str]
    work = 0

    def __call__(self, bench: Workbench) -> None:
        def measure(pair: tuple[str, str]) -> list[float]:
            adversarial = Reader(channels=self.read_clean.channels)(Path(pair[1]))
            return quality.measured(self.read_clean(Path(pair[0])), adversarial)

        Store(self.out).ledger(QUALITY).add(self.keys, list(read_ahead(measure, self.pairs)))


Unit = AttackUnit | ScoreUnit | QualityUnit
