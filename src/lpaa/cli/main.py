"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import lpaa
from lpaa.errors import InputError, require_choice, require_count
from lpaa.values import parse_settings

log = logging.getLogger("lpaa")
app = typer.Typer(
    help="Measure how well adversarial images made on one classifier fool others.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Device = Annotated[str, Option(metavar="D", help="cpu, cuda, cuda:1, mps, or auto for the best.")]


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
    data: Annotated[Path, Argument(metavar="DATA", help="A folder with images/ and a label file.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder. Run again to go on.")],
    attack: Annotated[
        str,
        Option(metavar="NAME", help="From `lpaa list attacks`, or file.py:Part. Join them with +."),
    ] = "lpaa",
    surrogate: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL",
            help="A timm name. Repeat it for an ensemble.",
            show_default="resnet50.tv_in1k",
        ),
    ] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="The label file.")] = None,
    label_base: Annotated[
        int | None, Option(metavar="0|1", help="The label file's number for the first class.")
    ] = None,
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
        int | None, Option(metavar="N", help="Attack at N × N.", show_default="the surrogate's")
    ] = None,
    fit: Annotated[
        str, Option(metavar="crop|stretch", help="How images are brought to that size.")
    ] = "crop",
    limit: Annotated[int | None, Option(metavar="N", help="Take the first N images.")] = None,
    sample: Annotated[int | None, Option(metavar="N", help="Take a seeded random N.")] = None,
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
    device: Device = "auto",
) -> None:
    """Make adversarial images on a surrogate, and save them in a run folder."""
    settings = parse_settings(set_ or [], eps=eps, norm=norm, seed=seed, targeted=targeted or None)
    if limit is not None and sample is not None:
        raise InputError("--limit and --sample both choose the images. Give one of them.")
    recipe = lpaa.get_attack(attack, **settings)
    images = lpaa.load_data(data, labels, label_base=label_base)
    if limit is not None:
        require_count("--limit", limit)
        images = images[:limit]
    if sample is not None:
        images = images.sample(sample, recipe.seed)
    lpaa.run_attack(
        recipe,
        surrogate or ["resnet50.tv_in1k"],
        images,
        out,
        size=size,
        fit=fit,
        only_correct=only_correct,
        precision=precision,
        batch_size=batch_size,
        device=device,
        progress=True,
    )
    print(out)
    log.info("Next: lpaa score %s --target convnext_tiny.fb_in1k", shlex.quote(str(out)))


@app.command()
def score(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder from `lpaa attack`.")],
    target: Annotated[
        list[str] | None, Option(metavar="MODEL", help="A timm name. Repeat it for more.")
    ] = None,
    more_targets: Annotated[list[str] | None, Argument(metavar="[MODEL]...", hidden=True)] = None,
    defense: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="From `lpaa list defenses`, or none. Repeat it for more."),
    ] = None,
    json_: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    device: Device = "auto",
) -> None:
    """Score a run folder's saved images on target models."""
    from lpaa.bench.scoring import summarise
    from lpaa.cli.tables import print_scores

    targets = (target or []) + (more_targets or [])
    summary = summarise(folder, targets, defenses=defense, device=device, progress=True)
    if json_:
        print(json.dumps(summary, indent=2))
    else:
        print_scores(summary)


@app.command("list")
def list_(
    kind: Annotated[str, Argument(metavar="attacks|defenses|suites")] = "attacks",
) -> None:
    """List what can be named on the command line."""
    require_choice("What to list", kind, ("attacks", "defenses", "suites"))
    if kind == "suites":
        log.info("This version of lpaa has no suites.")
    else:
        from lpaa.cli.tables import print_list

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
        app(prog_name="lpaa")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
