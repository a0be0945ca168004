"""Plots, as SVG images that a page can hold."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from lpaa.bench.report.results import Block, Results, Row
from lpaa.bench.statistics import Interval
from lpaa.values import parse_value

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MARKERS = "osD^v"
_STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "svg.hashsalt": "lpaa",
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}
_MOST_PLOTS = 12


class Point(NamedTuple):
    x: Any
    rate: float
    bounds: Interval


class Plot(NamedTuple):
    caption: str
    svg: bytes

    @property
    def source(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


def plot(
    caption: str,
    series: Mapping[str, Sequence[Point]],
    x_label: str,
    y_label: str,
    *,
    log: bool = False,
) -> Plot:
    """Each series is a line with 95% intervals. `log` allows that scale, for a wide range."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(6.4, 3.7), layout="constrained")
        axes = figure.subplots()
        handles = [_draw(axes, points, number) for number, points in enumerate(series.values())]
        lowest = min(point.bounds[0] for points in series.values() for point in points)
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(max(100 * lowest - 10, -2), 102))
        places = sorted({point.x for points in series.values() for point in points}, key=str)
        if log and 0 < 8 * min(places) <= max(places):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
            if max(places) < 20 * min(places):
                axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "25"))
        if len(places) <= 6 and any(len(points) > 1 for points in series.values()):
            axes.set_xticks(places)
            axes.minorticks_off()
        labels = [name if len(name) <= 32 else f"{name[:31]}…" for name in series]
        size = 9 if len(series) <= 14 else 7
        figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=size)
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return Plot(caption, file.getvalue())


def _draw(axes: Axes, points: Sequence[Point], number: int) -> Any:
    xs, rates = [point.x for point in points], [100 * point.rate for point in points]
    reach = [[100 * abs(p.bounds[side] - p.rate) for p in points] for side in (0, 1)]
    colour, marker = (
        _COLOURS[number % len(_COLOURS)],
        _MARKERS[number // len(_COLOURS) % len(_MARKERS)],
    )
    axes.errorbar(xs, rates, reach, fmt="none", color=colour, alpha=0.45, capsize=2.5)
    return axes.plot(xs, rates, color=colour, marker=marker, linestyle="-" * (len(xs) > 1))[0]


def _points(results: Results, row: Row, x: Any) -> list[Point]:
    found = results.rates(row.outcomes(next(iter(results.groups.values()))))
    return [] if None in (x, found["rate"]) else [Point(x, found["rate"], found["bounds"])]


def _y_label(results: Results) -> str:
    return f"Mean black-box {'success' if results.labelled else 'prediction change'}, %"


def cost_plots(results: Results) -> list[Plot]:
    plots = []
    for block in results.blocks[: _MOST_PLOTS // 2]:
        for cost in ("gradients", "seconds"):
            series: dict[str, list[Point]] = {}
            for row in block.rows:
                # A sweep that changes the cost is one curve.
                family = [r for r in block.rows if r.about["family"] == row.about["family"]]
                is_curve = len({r.about["gradients"] for r in family}) == len(family)
                if points := _points(results, row, row.mean_of(cost) or None):
                    series.setdefault(row.about["family" if is_curve else "attack"], []).extend(
                        points
                    )
            if series:
                series = {name: sorted(points) for name, points in series.items()}
                plots.append(
                    plot(
                        block.title,
                        series,
                        f"{cost.title()} per image",
                        _y_label(results),
                        log=True,
                    )
                )
    return plots


def sweep_plots(results: Results) -> list[Plot]:
    plots = [*_budget_plots(results)]
    for block in results.blocks:
        plots += _setting_plots(results, block) if len(plots) < _MOST_PLOTS else ()
    return plots


def _setting_plots(results: Results, block: Block) -> Iterator[Plot]:
    swept = [(row.about["family"], name) for row in block.rows for name in row.about["swept"]]
    for family, setting in dict.fromkeys(swept):
        rows = [row for row in block.rows if row.about["family"] == family]
        values = [parse_value(str(row.about["swept"][setting])) for row in rows]
        in_numbers = all(type(value) in (int, float) for value in values)
        series: dict[str, list[Point]] = {}
        for row, value in zip(rows, values, strict=True):
            others = [f"{k}={v}" for k, v in row.about["swept"].items() if k != setting]
            if points := _points(results, row, value if in_numbers else str(value).lower()):
                series.setdefault(" ".join(others) or family, []).extend(points)
        if series:
            series = {k: sorted(points) if in_numbers else points for k, points in series.items()}
            yield plot(
                f"{family} over {setting}. {block.title}",
                series,
                setting,
                _y_label(results),
                log=in_numbers,
            )


def _budget_plots(results: Results) -> Iterator[Plot]:
    curves: dict[tuple[str, str, bool], dict[str, list[Point]]] = {}
    for row in (row for block in results.blocks for row in block.rows):
        about = row.about
        x = round(about["eps"] * (255 if about["norm"] == "linf" else 1), 6)
        series = curves.setdefault((about["surrogate"], about["norm"], about["targeted"]), {})
        if points := _points(results, row, x):
            series[about["attack"]] = sorted(series.get(about["attack"], []) + points)
    for (surrogate, norm, targeted), series in curves.items():
        if any(len(points) > 1 for points in series.values()):
            caption = f"Over the budget, {'targeted, ' * targeted}from {surrogate}"
            yield plot(
                caption,
                series,
                "Budget, in levels of 255" if norm == "linf" else "L2 budget",
                _y_label(results),
            )
