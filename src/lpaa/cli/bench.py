"""`lpaa bench` and `lpaa report`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lpaa
from lpaa.cli import options
from lpaa.cli.options import chosen_data

log = logging.getLogger("lpaa")


def bench(
    suite: Annotated[str, Argument(metavar="SUITE", help="From `lpaa list suites`, or a file.")],
    data: Annotated[Path, Option("--data", metavar="DATA", help=options.DATA_HELP)],
    out: Annotated[Path, Option(metavar="DIR", help="Runs and results. Run again to go on.")],
    labels: options.Labels = None,
    label_base: options.LabelBase = None,
    classes: options.Classes = None,
    limit: options.Limit = None,
    sample: options.Sample = None,
    attack: Annotated[
        list[str] | None, Option(metavar="NAME", help="Replaces the suite's. Repeat it for more.")
    ] = None,
    surrogate: Annotated[list[str] | None, Option(metavar="MODEL", help="Likewise.")] = None,
    target: Annotated[list[str] | None, Option(metavar="MODEL", help="Likewise.")] = None,
    defense: Annotated[list[str] | None, Option(metavar="NAME", help="Likewise.")] = None,
    devices: Annotated[
        str, Option(metavar="D,D", help="With several, start a Dask worker on each.")
    ] = "auto",
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Join this Dask cluster.")
    ] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Do this share of the work.")] = "1/1",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the gradients, time and disk that it will take.")
    ] = False,
    force: options.Force = False,
) -> None:
    """Run a suite of attacks, surrogates and targets, and write its tables and report."""
    from lpaa.bench.grid.run import run_suite
    from lpaa.cli.tables import print_costs, print_markdown

    costs = run_suite(
        suite,
        chosen_data(data, labels, label_base, classes, limit, sample),
        out,
        limit=limit or sample,
        attacks=attack,
        surrogates=surrogate,
        targets=target,
        defenses=defense,
        devices=devices,
        scheduler=scheduler,
        shard=shard,
        dry_run=dry_run,
        force=force,
        progress=True,
    )
    if costs is None:
        print_markdown(out / "results.md")
        log.info("The report is %s", out / "report.html")
    else:
        print_costs(costs)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a bench or an audit.")],
) -> None:
    """Rebuild the tables and report.html, from a partial run too."""
    print(lpaa.report(folder))
