"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import lpaa
from lpaa.errors import InputError, require_count

if TYPE_CHECKING:
    from lpaa.data.dataset import Dataset

MODEL_HELP = "A timm name, torchvision:NAME, hf:REPO, file.py:function, or a .pt2 or .onnx file."
DATA_HELP = "Images with a label file, in class folders, or without labels."

Data = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
Device = Annotated[str, Option(metavar="D", help="cpu, cuda, cuda:1, mps, or auto for the best.")]
Labels = Annotated[str | None, Option(metavar="FILE", help="The label file, or none.")]
LabelBase = Annotated[
    int | None, Option(metavar="0|1", help="The labels' number for the first class.")
]
Classes = Annotated[
    str | None,
    Option(metavar="FILE", help="The model's class names in its order, one per line; or sorted."),
]
Fit = Annotated[str, Option(metavar="crop|stretch", help="How images are brought to that size.")]
Limit = Annotated[int | None, Option(metavar="N", help="Take the first N images.")]
Sample = Annotated[int | None, Option(metavar="N", help="Take a seeded random N.")]
Force = Annotated[
    bool, Option("--force", help="Go on although the clean accuracy points to a mistake.")
]
Defenses = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="From `lpaa list defenses`, or none. Repeat it for more."),
]


def chosen_data(
    folder: Path,
    labels: str | None,
    label_base: int | None,
    classes: str | None,
    limit: int | None = None,
    sample: int | None = None,
    seed: int = 0,
) -> "Dataset":
    if limit is not None and sample is not None:
        raise InputError("--limit and --sample both choose the images. Give one of them.")
    if limit is not None:
        require_count("--limit", limit)
    data = lpaa.load_data(folder, labels, label_base=label_base, classes=classes)
    return data[:limit] if sample is None else data.sample(sample, seed)
