"""`lpaa audit`."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import lpaa
from lpaa.cli import options
from lpaa.cli.options import MODEL_HELP, chosen_data
from lpaa.values import parse_rate

log = logging.getLogger("lpaa")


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
