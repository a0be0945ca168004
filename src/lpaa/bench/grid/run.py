"""`lpaa bench`: do what a suite's grid still lacks, and write its results."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lpaa.bench.grid.entries import entries_of
from lpaa.bench.grid.estimate import Cost, estimate
from lpaa.bench.grid.inputs import Inputs
from lpaa.bench.grid.plan import Plan, plan_for
from lpaa.bench.grid.stages import Shard, Stages
from lpaa.bench.grid.store import Store
from lpaa.bench.grid.suite import load_suite
from lpaa.bench.grid.workbench import Workbench
from lpaa.bench.progress import progress_bar
from lpaa.bench.report.write import write_results
from lpaa.data.dataset import Dataset
from lpaa.data.layouts import load_data
from lpaa.errors import InputError, require_count
from lpaa.models.devices import resolve_device

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("lpaa")


def benchmark(
    suite: str | Path | Mapping[str, Any],
    data: Dataset | str | Path,
    out: str | Path,
    **options: Any,
) -> "pd.DataFrame":
    """Do what `lpaa bench` does, and return `results.csv`. Called again, it does what is missing.

    Args:
        suite: A built-in suite's name, a TOML file, or such a file's content as a dict.
        data: The images, in any layout that `load_data` reads.
        out: The folder for the runs and results.
        limit: Take the first images only.
        attacks, surrogates, targets, defenses: Lists that replace the suite's.
        devices: With several, start a local Dask cluster with a worker on each.
        scheduler: The address of a Dask cluster to join.
        shard: Such as `"1/8"`, to do that share of the work.
        dry_run: Write nothing, and return what the missing work will take.
        force: Go on although a model's clean accuracy points to a mistake.
        progress: Show a progress bar.
    """
    import pandas as pd

    from lpaa.bench.report.results import Results

    costs = run_suite(suite, data, out, **options)
    return Results(Store(out)).tidy() if costs is None else pd.DataFrame(map(vars, costs))


def run_suite(
    source: str | Path | Mapping[str, Any],
    data: Dataset | str | Path,
    out: str | Path,
    *,
    limit: int | None = None,
    attacks: Sequence[str] | None = None,
    surrogates: Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
    defenses: Sequence[str] | None = None,
    devices: str | Sequence[str] = "auto",
    scheduler: str | None = None,
    shard: str = "1/1",
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
) -> list[Cost] | None:
    suite = load_suite(source).replaced(
        attacks=attacks, surrogates=surrogates, targets=targets, defenses=defenses
    )
    share, entries = _parse_shard(shard), entries_of(suite)
    devices = [each.strip() for each in devices.split(",")] if isinstance(devices, str) else devices
    if scheduler and list(devices) != ["auto"]:
        raise InputError("--devices starts a cluster and --scheduler joins one. Give one of them.")
    device, *_ = map(resolve_device, devices or ["auto"])
    bench = Workbench(device)
    if limit is not None:
        require_count("--limit", limit)
    data = (data if isinstance(data, Dataset) else load_data(data))[: limit or suite.limit]
    store = Store(out)
    store.check_usable()
    try:
        inputs = Inputs(data, store, bench, size=suite.size, fit=suite.fit, force=force)
        plan = plan_for(suite, entries, inputs)
        if dry_run:
            return estimate(plan, list(Stages(plan, store, share, tidy=False)), bench)
        carry_out(plan, store, bench, share, devices, scheduler, progress)
    finally:
        bench.release()
    write_results(store)
    return None


def carry_out(
    plan: Plan,
    store: Store,
    bench: Workbench,
    shard: Shard = (0, 1),
    devices: Sequence[str] = (),
    scheduler: str | None = None,
    progress: bool = False,
) -> None:
    refusal = f"Another process is doing this work in {store.path}. Wait, or choose another --out."
    with store.locked("{}-of-{}".format(*shard), refusal):
        store.save_grid(plan.grid)
        store.save_fingerprints(plan.fingerprints)
        store.memo.save()
        stages = list(Stages(plan, store, shard))
        ready = [stage.scores() for stage in stages]
        gradients = sum(unit.work for stage in stages for unit in stage.attacks)
        passes = sum(s.later_work for s in stages) + sum(u.work for us in ready for u in us)
        stages = [s for s, scores in zip(stages, ready, strict=True) if s.attacks or scores]
        if not stages:
            log.info("All is done already.")
            return
        log.info(
            "To do: %s gradients and %s forward passes. %s.",
            f"{gradients:,}",
            f"{passes:,}",
            plan.grid["labels"],
        )
        with progress_bar(
            plan.grid["title"] or "bench", gradients + passes, show=progress
        ) as advance:
            if scheduler or len(devices) > 1:
                from lpaa.bench.grid import cluster

                bench.release()
                with cluster.client_for(devices, scheduler) as client:
                    cluster.run_stages(client, stages, () if scheduler else devices, advance)
                return
            bench.advance = advance
            for stage in stages:
                for attack in stage.attacks:
                    attack(bench)
                for unit in stage.scores():
                    unit(bench)


def _parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,6})/([0-9]{1,6})\s*", str(text))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"A shard is I/N, from 1/N to N/N, such as 3/8; got {text!r}.")
    return int(found[1]) - 1, int(found[2])
