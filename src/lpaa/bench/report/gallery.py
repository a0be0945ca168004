"""Clean image, perturbation and adversarial image, with what the targets make of them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lpaa.bench import quality
from lpaa.bench.grid import contents
from lpaa.bench.report.results import Results, Scored
from lpaa.bench.report.tables import short_names
from lpaa.data.images import Reader
from lpaa.errors import InputError

_LONGEST_SIDE = 320


@dataclass(frozen=True)
class Answer:
    model: str
    clean: str
    adversarial: str
    fooled: bool


@dataclass(frozen=True)
class Card:
    id: str
    truth: str | None
    pictures: list[str]
    gain: float
    psnr: float
    ssim: float
    answers: list[Answer]


def class_name(results: Results, number: int) -> str:
    names = results.grid["class_names"] or ()
    return names[number].partition(",")[0] if number < len(names) else f"class {number}"


def card(results: Results, scored: Scored, position: int, judges: Sequence[int]) -> Card | None:
    """None if its files have gone: another tool's are not ours to keep."""
    image, about = results.grid["images"][position], scored.about
    read = contents.reader_of(about)
    try:
        adversarial = Reader(channels=read.channels)(Path(scored.files[position]))
        is_ours = "run" in about
        clean = read(
            contents.run_of(results.store, about).clean_file(image["id"])
            if is_ours
            else Path(image["file"])
        )
    except InputError:
        return None
    largest, _, mean_square, ssim = quality.measured(clean, adversarial)
    gain = 127 / max(largest, 1)
    change = (adversarial.float() - clean) * gain + 128

    def said(answer: NDArray[np.float64]) -> str:
        return f"{class_name(results, int(answer[0]))} {answer[1]:.0%}"

    short = short_names(results)
    answers = [
        Answer(
            short[results.judges[at]["model"]] + "*" * about["white_box"][at],
            said(scored.clean[at, position]),
            said(scored.adversarial[at, position]),
            bool(scored.outcomes[at].fooled[position] and scored.outcomes[at].correct[position]),
        )
        for at in judges
        if scored.outcomes[at].scored[position]
    ]
    truth = class_name(results, image["label"]) if results.labelled else None
    pictures = [_picture(each.byte().numpy()) for each in (clean, change, adversarial)]
    return Card(image["id"], truth, pictures, gain, quality.psnr(mean_square), ssim, answers)


def _picture(pixels: NDArray[np.uint8]) -> str:
    colours = pixels[:3] if len(pixels) > 2 else pixels[:1].repeat(3, 0)
    image, file = Image.fromarray(colours.transpose(1, 2, 0)), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
