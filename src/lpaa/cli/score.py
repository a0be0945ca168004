"""`lpaa score`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lpaa.cli import options
from lpaa.cli.options import MODEL_HELP, chosen_data
from lpaa.errors import InputError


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
