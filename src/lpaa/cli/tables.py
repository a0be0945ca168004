"""Results as tables on standard output."""

from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from lpaa.demo.run import Demo


def _console() -> Console:
    # No markup: a name with brackets stays text. A pipe has no width to wrap to.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def _table(*headers: str, numbers: int = 0) -> Table:
    """The last `numbers` columns are set to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, header in enumerate(headers):
        if position >= len(headers) - numbers:
            table.add_column(header, justify="right", no_wrap=True)
        else:
            table.add_column(header, overflow="fold")
    return table


def _rate(rate: float | None, interval: tuple[float, float] | None, counts: str = "") -> str:
    if rate is None or interval is None:
        return "n/a"
    return f"{counts} {rate:6.1%} {f'[{interval[0] * 100:.0f}, {interval[1] * 100:.0f}]':>9}"


def print_scores(summary: dict[str, Any]) -> None:
    console, images, targets = _console(), summary["images"], summary["targets"]
    planned = f" of {summary['images_planned']}" if images < summary["images_planned"] else ""
    budget, change = f"{summary['eps'] * 255:.4g}/255", f"{summary['max_change']} levels"
    if summary["norm"] == "l2":
        budget, change = f"{summary['eps']:g} in L2", f"{summary['max_l2']:.4g} in L2 and {change}"
    console.print(
        f"{'Targeted ' * summary['targeted']}{summary['attack']} from "
        f"{' + '.join(summary['surrogates'])}, budget {budget}\n"
        f"{images}{planned} images, {summary['gradients_per_image']:g} gradients per image, "
        f"largest change {change}\n"
    )
    table = _table(
        "Target",
        "Clean\naccuracy",
        "Success on\nclean-correct",
        "Success on\nall images",
        numbers=3,
    )
    for means in summary["defenses"]:
        if len(summary["defenses"]) > 1 or means["defense"]:
            table.add_section()
            table.add_row(f"Defence: {means['defense'] or 'none'}", style="italic")
        for row in targets:
            if row["defense"] == means["defense"]:
                table.add_row(
                    row["model"] + " *" * row["white_box"],
                    f"{row['clean_accuracy']:.1%}",
                    _rate(
                        row["success"], row["interval"], f"{row['fooled']}/{row['clean_correct']}"
                    ),
                    _rate(row["success_all"], row["interval_all"], f"{row['fooled_all']}/{images}"),
                )
        if means["mean_black_box_all"] is not None:
            table.add_row(
                "Black-box mean",
                "",
                _rate(means["mean_black_box"], means["mean_interval"]),
                _rate(means["mean_black_box_all"], means["mean_interval_all"]),
                style="bold",
            )
    console.print(table)
    console.print("\nBrackets hold 95% intervals, in percent.")
    if any(row["white_box"] for row in targets):
        console.print("* White box: a surrogate of this run, left out of the mean.")
    for model, size in {row["model"]: row["resized_to"] for row in targets}.items():
        if size:
            console.print(f"{model} resizes clean and adversarial images to {size[0]}×{size[1]}.")


def print_list(kind: str) -> None:
    from lpaa.catalogue import CATALOGUES

    catalogue = CATALOGUES[kind]()
    table = _table(*catalogue.headers, numbers=int(kind == "attacks"))
    for row in catalogue.rows:
        table.add_row(*row)
    console = _console()
    console.print(table)
    console.print(f"\n{catalogue.note}")


def print_demo(demo: "Demo") -> None:
    console = _console()
    table = _table("Photos misclassified by", "Clean", *demo.attacks, numbers=1 + len(demo.attacks))
    for model, verdicts in demo.verdicts.items():
        table.add_row(
            model + (" (attacked)" if model == demo.surrogate else ""),
            *(f"{sum(not v.right for v in row)} of {len(row)}" for row in verdicts.values()),
        )
    table.add_row("Gradients per image", "", *(f"{cost:g}" for cost in demo.attacks.values()))
    console.print(table)
    console.print("\nA few photos show the idea. For a rate, see `lpaa attack` and `lpaa score`.")
    console.print(f"Picture: {demo.picture}", soft_wrap=True)
