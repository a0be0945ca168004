"""The results as tables of cells, which each format then writes in its own way."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lpaa.bench.report.results import MEAN, Block, Results, Row
from lpaa.bench.statistics import Difference

NOTHING = "–"
_TIMM_NAME = re.compile(r"^(\w+?)(_patch\w+)?\.\w+_in\d+k$")
_FILE_NAME = re.compile(r"^(?:.*/)?([^/,]+\.(?:onnx|pt2|py:\w+))(,.*)?$")


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    """Its interval."""
    rate: float | None = None
    is_best: bool = False
    is_white_box: bool = False
    counts: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    sections: list[tuple[str, list[list[Cell]]]]
    """Rows, under the name of their surrogate and budget."""


def short_names(results: Results) -> dict[str, str]:
    """Without folders, settings, or a timm name's tag and sizes, wherever that leaves no doubt."""
    names = [model["name"] for model in results.grid["models"]]
    short = {name: _TIMM_NAME.sub(r"\1", _FILE_NAME.sub(r"\1", name)) for name in names}
    uses = Counter(short.values())
    return {name: text if uses[text] == 1 else name for name, text in short.items()}


def rate_cell(found: dict[str, Any], *, is_white_box: bool = False) -> Cell:
    if found["rate"] is None:
        return Cell(NOTHING)
    low, high = (100 * bound for bound in found["bounds"])
    counts = found["fooled"], found["clean_correct"]
    if counts[0] is None:
        counts = found["changed"], found["scored"]
    text, note = f"{100 * found['rate']:.1f}", f"[{low:.0f}, {high:.0f}]"
    return Cell(text, note, found["rate"], False, is_white_box, "{} of {}".format(*counts))


def _number(value: float | None, style: str) -> Cell:
    return Cell(NOTHING if value is None else format(value, style))


def _costs(row: Row) -> list[Cell]:
    gradients, seconds = row.mean_of("gradients"), row.mean_of("seconds")
    return [_number(gradients, ".0f"), _number(seconds, ".2f" if (seconds or 0) < 10 else ".0f")]


def _with_best(block: Block, rows: list[list[Cell]]) -> list[list[Cell]]:
    """A row that lacks some of the others' images does not compete."""
    counts = [len(row.seeds[0].files) for row in block.rows]
    competes = [count == max(counts) for count in counts]

    def marked(column: Sequence[Cell]) -> list[Cell]:
        rates = [(c.rate or 0) * is_whole for c, is_whole in zip(column, competes, strict=True)]
        is_contest = sum(competes) > 1 and max(rates) > 0 and not column[0].is_white_box
        return [
            replace(cell, is_best=is_contest and rate > max(rates) - 1e-9)
            for cell, rate in zip(column, rates, strict=True)
        ]

    return [list(row) for row in zip(*map(marked, zip(*rows, strict=True)), strict=True)]


def target_tables(results: Results) -> list[Table]:
    """One per defence: each attack from each surrogate, on each target."""
    tables, short = [], short_names(results)
    for defense, judges in results.by_defense.items():

        def cells(row: Row, judges: list[int] = judges) -> list[Cell]:
            each = [
                rate_cell(
                    results.rates(row.outcomes([at], white_box=True)),
                    is_white_box=row.about["white_box"][at],
                )
                for at in judges
            ]
            mean = rate_cell(results.rates(row.outcomes(judges)))
            return [Cell(row.about["attack"]), *_costs(row), *each, mean]

        sections = [
            (
                block.title,
                _with_best(block, [*map(cells, block.rows)]) + _clean_row(results, block, judges),
            )
            for block in results.blocks
        ]
        headers = [
            "Attack",
            "Gradients",
            "Seconds",
            *(short[results.judges[at]["model"]] for at in judges),
            MEAN,
        ]
        tables.append(Table(f"Behind {defense}" if defense else "Each target", headers, sections))
    return tables


def _clean_row(results: Results, block: Block, judges: list[int]) -> list[list[Cell]]:
    if not results.labelled:
        return []
    answers = block.reference.seeds[0].clean[judges, :, 0]
    shares = [
        100 * (each == results.labels)[each >= 0].mean() if each.max() >= 0 else None
        for each in answers
    ]
    return [
        [
            Cell("(clean accuracy)"),
            Cell(""),
            Cell(""),
            *(_number(s, ".1f") for s in shares),
            Cell(""),
        ]
    ]


def comparison_table(results: Results) -> Table:
    """The means, the test of the first against the reference, and how visible the images are."""
    first = next(iter(results.groups.values()))

    def cells(row: Row, block: Block, gap: Difference | None) -> list[Cell]:
        found = [results.rates(row.outcomes(judges)) for judges in results.groups.values()]
        over_all = found[0] | {"rate": found[0]["success_all"], "bounds": found[0]["interval_all"]}
        test = [Cell("reference" if row is block.reference else NOTHING), Cell("")]
        if gap:
            note = "[{:+.0f}, {:+.0f}]".format(*(100 * bound for bound in gap.interval))
            test = [
                Cell(f"{100 * gap.mean:+.1f}", note),
                Cell(f"{gap.p:.3f}" if gap.p >= 0.001 else "<0.001"),
            ]
        styles = {"max_change": ".0f", "mean_change": ".1f", "psnr": ".1f", "ssim": ".3f"}
        return [
            Cell(row.about["attack"]), Cell(str(found[0]["images"])), *_costs(row),
            rate_cell(found[0]), *test, *map(rate_cell, found[1:]),
            *[replace(rate_cell(over_all), counts="")] * results.labelled,
            *(_number(row.mean_of(name), style) for name, style in styles.items()),
        ]  # fmt: skip

    sections = []
    for block in results.blocks:
        gaps = zip(block.rows, results.differences(block, first), strict=True)
        sections.append(
            (block.title, _with_best(block, [cells(row, block, gap) for row, gap in gaps]))
        )
    mean, *groups = results.groups
    headers = ["Attack", "Images", "Gradients", "Seconds", mean, "Difference", "p", *groups]
    headers += ["All images"] * results.labelled + ["Max change", "Mean change", "PSNR", "SSIM"]
    return Table("Means and paired tests", headers, sections)


def notes(results: Results) -> list[str]:
    """How to read the tables."""
    grid = results.grid
    measure = "Success in percent, of the images that each target gets right when clean"
    if not results.labelled:
        measure = (
            "Without labels, the rates are how often a target's prediction changed, in percent"
        )
    seeds = max(len(row.seeds) for block in results.blocks for row in block.rows)
    found = [
        f"{measure}. Brackets hold 95% intervals. There are {len(grid['images'])} images"
        + f", and rates are means over {seeds} seeds" * (seeds > 1) + f". {grid['labels']}.",
        "A star marks a white-box cell, which no mean includes. The best in a column is bold. "
        "Gradients and seconds are per image; changes are in 8-bit levels, from the resized image.",
        "Difference is the mean's, in points, from the reference attack on the same images. Its p "
        "is from a paired sign-flip test, Holm-adjusted over the attacks of that surrogate."
        + " All images also counts those that a target gets wrong when clean." * results.labelled,
    ]  # fmt: skip
    faults = [*map(_over_budget, results.sets)] + [
        f"{each.about['attack']} has only {len(each.files)} of the images, so it is never bold."
        for each in results.sets
        if "files" in each.about and len(each.files) < len(grid["images"])
    ]
    return found + list(dict.fromkeys(filter(None, faults)))


def _over_budget(scored: Any) -> str | None:
    about, largest = scored.about, scored.visibility["max_change"]
    if about["norm"] == "linf" and largest and largest > about["eps"] * 255 + 1e-3:
        return f"{about['attack']} is over its budget: it changes pixels by up to {largest} levels."
    return None


def partial_notice(results: Results) -> str | None:
    if results.share_done == 1:
        return None
    return (
        f"Partial results: {int(100 * results.share_done)}% of the grid is scored, so rows may "
        "rest on different images. Run the command again to finish it."
    )
