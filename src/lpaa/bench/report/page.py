"""`report.html`: one file that needs no network and runs no script."""

import json
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lpaa.bench.report import gallery, plots, tables
from lpaa.bench.report.results import Results

_MOST_GALLERIES, _CARDS_EACH, _MOST_ANSWERS = 20, 2, 6


def render(template: str, results: Results, **context: Any) -> str:
    pages = Environment(
        loader=PackageLoader("lpaa.bench.report"), autoescape=True, undefined=StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    settings = {
        f"{row.about['attack']}. {block.title}": json.dumps(
            {"attack": row.about["settings"], "images": row.about["reading"]}
            | {"path": row.seeds[0].precision, "seeds": [s.about["seed"] for s in row.seeds]},
            indent=1, ensure_ascii=False,
        )
        for block in results.blocks
        for row in block.rows
        if "settings" in row.about
    }  # fmt: skip
    return pages.get_template(template).render(
        grid=results.grid, partial=tables.partial_notice(results), settings=settings, **context
    )


def bench_page(results: Results, title: str, shown: list[tables.Table], notes: list[str]) -> str:
    judges = next(iter(results.groups.values()))[:_MOST_ANSWERS]
    rows = [(block, row) for block in results.blocks for row in block.rows][:_MOST_GALLERIES]
    galleries = {}
    for block, row in rows:
        first = sorted(row.seeds[0].files)[:_CARDS_EACH]
        if cards := [
            *filter(None, (gallery.card(results, row.seeds[0], at, judges) for at in first))
        ]:
            galleries[f"{row.about['attack']}. {block.title}"] = cards
    return render(
        "bench.html", results, title=title, notes=notes, tables=shown, galleries=galleries,
        costs=plots.cost_plots(results), sweeps=plots.sweep_plots(results),
    )  # fmt: skip
