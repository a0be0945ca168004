"""The demo's picture: a row per photo, with each model's verdict under each image."""

import io
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lpaa.data.files import write_atomically

CLEAN = "Clean"
_RIGHT, _WRONG, _NOTE = "#1a1a1a", "#c2185b", "#595959"


class Verdict(NamedTuple):
    name: str
    confidence: float
    right: bool


Verdicts = dict[str, dict[str, list[Verdict]]]
"""By model, then by attack (or `CLEAN`), one per photo."""


def draw(
    pixels: dict[str, Tensor], verdicts: Verdicts, surrogate: str, eps: float, file: Path
) -> None:
    """`pixels` holds uint8 photos under the same names as each model's verdicts."""
    clean = pixels[CLEAN]
    figure = Figure(figsize=(2.3 * (2 * len(pixels) - 1), 3.05 * len(clean) + 0.75), dpi=100)
    grid = figure.subplots(len(clean), 2 * len(pixels) - 1, squeeze=False)
    height = figure.get_figheight()
    figure.subplots_adjust(0.01, 0.85 / height, 0.99, 1 - 0.8 / height, wspace=0.05, hspace=0.42)
    figure.suptitle(
        f"Made on {_short(surrogate)} alone, changing no pixel by more than {eps * 255:.0f} of 255 "
        "levels. Wrong answers are marked ✗.",
        y=1 - 0.12 / height,
    )
    for photo, row in enumerate(grid):
        panels = iter(row)
        for name, images in pixels.items():
            if name != CLEAN:
                change = (images[photo].float() - clean[photo]) / (2 * eps * 255) + 0.5
                title = f"{name} perturbation, ×{0.5 / eps:.0f}"
                _show(next(panels), change.clamp(0, 1), title * (photo == 0))
            panel = next(panels)
            _show(panel, images[photo], name * (photo == 0))
            for line, (model, answers) in enumerate(verdicts.items()):
                _caption(panel, line, model, answers[name][photo])
    content = io.BytesIO()
    figure.savefig(content, format="png")
    write_atomically(file, content.getvalue())


def _show(panel: Axes, image: Tensor, title: str) -> None:
    panel.imshow(image.permute(1, 2, 0).numpy())
    panel.set_title(title, fontsize=11)
    panel.set_axis_off()


def _caption(panel: Axes, line: int, model: str, verdict: Verdict) -> None:
    y, colour = -0.085 * (line + 1), _RIGHT if verdict.right else _WRONG
    name = verdict.name if len(verdict.name) <= 13 else f"{verdict.name[:12]}…"
    answer = name if verdict.right else f"✗ {name}"
    panel.text(0, y, _short(model), color=_NOTE, size=8.5, transform=panel.transAxes)
    panel.text(
        1, y, f"{answer} {verdict.confidence:.0%}",
        color=colour, size=8.5, ha="right", transform=panel.transAxes,
    )  # fmt: skip


def _short(model: str) -> str:
    return model.split(".")[0].split("_")[0]
