"""`lpaa attack`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import lpaa
from lpaa.cli import options
from lpaa.cli.options import MODEL_HELP, chosen_data
from lpaa.values import parse_settings

log = logging.getLogger("lpaa")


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
