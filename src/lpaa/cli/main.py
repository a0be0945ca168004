"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import errno
import json
import logging
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import lpaa
from lpaa.cli import options
from lpaa.cli.options import MODEL_HELP, chosen_data
from lpaa.errors import InputError, require_choice
from lpaa.values import parse_rate, parse_settings

log = logging.getLogger("lpaa")
app = typer.Typer(
    help="Measure how well adversarial images made on one classifier fool others.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lpaa {lpaa.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the runs and the picture go.")] = Path(
        "lpaa-demo"
    ),
) -> None:
    """Attack a few photos, and draw what models that were never attacked make of them."""
    from lpaa.cli.tables import print_demo
    from lpaa.demo.run import run_demo

    print_demo(run_demo(out))


@app.command()
def attack(
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder. Run again to go on.")],
    attack: Annotated[
        str,
        Option(metavar="NAME", help="From `lpaa list attacks`, or file.py:Part. Join them with +."),
    ] = "lpaa",
    surrogate: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL",
            help=f"{MODEL_HELP} Repeat it for an ensemble.",
            show_default="resnet50.tv_in1k",
        ),
    ] = None,
    labels: options.Labels = None,
    label_base: options.LabelBase = None,
    classes: options.Classes = None,
    eps: Annotated[
        str | None, Option(metavar="LEVELS/255", help="The budget.", show_default="16/255")
    ] = None,
    norm: Annotated[
        str | None,
        Option(
            metavar="linf|l2", help="With l2, --eps is a length such as 10.", show_default="linf"
        ),
    ] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="A setting, such as steps=10.")
    ] = None,
    targeted: Annotated[
        bool, Option("--targeted", help="Aim for the label file's wanted classes.")
    ] = False,
    size: Annotated[
        str | None,
        Option(
            metavar="N|HxW|native", help="The size to attack at.", show_default="the surrogate's"
        ),
    ] = None,
    fit: options.Fit = "crop",
    limit: options.Limit = None,
    sample: options.Sample = None,
    only_correct: Annotated[
        bool, Option("--only-correct", help="Of those, keep what the surrogates get right.")
    ] = False,
    seed: Annotated[
        int | None, Option(metavar="N", help="Keys every random draw.", show_default="0")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="The most probes to evaluate at once.")
    ] = None,
    precision: Annotated[
        str, Option(metavar="PATH", help="auto, fp32 (exact), or a fast path such as bf16.")
    ] = "auto",
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Make adversarial images on a surrogate, and save them in a run folder."""
    settings = parse_settings(set_ or [], eps=eps, norm=norm, seed=seed, targeted=targeted or None)
    recipe = lpaa.get_attack(attack, **settings)
    images = chosen_data(data, labels, label_base, classes, limit, sample, recipe.seed)
    lpaa.run_attack(
        recipe,
        surrogate or ["resnet50.tv_in1k"],
        images,
        out,
        size=size,
        fit=fit,
        only_correct=only_correct,
        force=force,
        precision=precision,
        batch_size=batch_size,
        device=device,
        progress=True,
    )
    print(out)
    log.info("Next: lpaa score %s --target MODEL", shlex.quote(str(out)))


@app.command()
def score(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A run folder or, with --clean, another tool's images.")
    ],
    target: Annotated[
        list[str] | None, Option(metavar="MODEL", help=f"{MODEL_HELP} Repeat it for more.")
    ] = None,
    more_targets: Annotated[list[str] | None, Argument(metavar="[MODEL]...", hidden=True)] = None,
    defense: options.Defenses = None,
    clean: Annotated[
        Path | None, Option(metavar="DATA", help="The images that they were made from.")
    ] = None,
    labels: options.Labels = None,
    label_base: options.LabelBase = None,
    classes: options.Classes = None,
    surrogate: Annotated[
        list[str] | None, Option(metavar="MODEL", help="What the other tool attacked.")
    ] = None,
    targeted: Annotated[
        bool, Option("--targeted", help="The other tool aimed for the wanted classes.")
    ] = False,
    fit: Annotated[
        str | None,
        Option(metavar="crop|stretch", help="How it resized.", show_default="the nearer"),
    ] = None,
    json_: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Score saved adversarial images on target models."""
    from lpaa.bench.scoring import summarise
    from lpaa.cli.tables import print_scores

    if clean is None and (labels, label_base, classes) != (None, None, None):
        raise InputError("--labels, --label-base and --classes describe --clean DATA. Give it too.")
    summary = summarise(
        folder,
        (target or []) + (more_targets or []),
        defenses=defense,
        clean=chosen_data(clean, labels, label_base, classes) if clean else None,
        surrogates=surrogate or (),
        targeted=targeted,
        fit=fit,
        force=force,
        device=device,
        progress=True,
    )
    if json_:
        print(json.dumps(summary, indent=2))
    else:
        print_scores(summary)


@app.command()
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


@app.command()
def audit(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    data: Annotated[
        Path, Argument(metavar="DATA", help="Images in class folders, or with labels.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The report's folder. Run again to go on.")],
    minutes: Annotated[float, Option(metavar="N", help="About how long to take.")] = 10,
    fail_above: Annotated[
        str | None,
        Option(metavar="RATE", help="Exit with status 1 above this transfer rate, such as 0.2."),
    ] = None,
    surrogate: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="Your own, in place of the fitted ones. Repeat it for more."),
    ] = None,
    labels: options.Labels = None,
    label_base: options.LabelBase = None,
    classes: options.Classes = None,
    size: Annotated[
        str | None,
        Option(metavar="N|HxW", help="The size to attack at.", show_default="the model's"),
    ] = None,
    fit: options.Fit = "crop",
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Find out whether someone with public models alone could fool your classifier."""
    from lpaa.cli.tables import print_audit

    limit = None if fail_above is None else parse_rate("--fail-above", fail_above)
    found = lpaa.audit(
        model,
        chosen_data(data, labels, label_base, classes),
        out,
        surrogates=surrogate or (),
        minutes=minutes,
        size=size,
        fit=fit,
        force=force,
        device=device,
        progress=True,
    )
    print_audit(found)
    log.info("The report is %s", out / "report.html")
    if limit is not None:
        worst = max(rates["transfer"] or 0 for rates in found["budgets"].values())
        if worst > limit or not found["conclusive"]:
            cause = f"{worst:.1%} is above {limit:.1%}" if worst > limit else "there is no answer"
            log.info("The check fails: %s.", cause)
            raise typer.Exit(1)


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a bench or an audit.")],
) -> None:
    """Rebuild the tables and report.html, from a partial run too."""
    print(lpaa.report(folder))


@app.command("list")
def list_(
    kind: Annotated[str, Argument(metavar="attacks|defenses|suites")] = "attacks",
) -> None:
    """List what can be named on the command line."""
    from lpaa.cli.tables import print_list

    require_choice("What to list", kind, ("attacks", "defenses", "suites"))
    print_list(kind)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps the stream to keep lines above itself.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            warnings.filterwarnings("ignore", "Image size")  # Pillow's; we have a limit of our own
            app(prog_name="lpaa")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        place = f" {error.filename}" if error.filename else ""
        cure = " Free some space and run again." * (error.errno in (errno.ENOSPC, errno.EDQUOT))
        _fail(f"Cannot use{place or ' a file'}: {error.strerror or error}.{cure}")


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
