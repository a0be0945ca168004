"""Fill the docs' tables, each between `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.attacks import CASES
from benchmarks.results import of_all_machines
from benchmarks.scaling import COUNTS
from benchmarks.strength import TARGETS
from benchmarks.studies import KEPT
from benchmarks.study_pages import table_of, write_plots
from lpaa.catalogue import CATALOGUES

DOCS = Path(__file__).parents[1] / "docs"
Section = dict[str, Any]


def write_pages() -> None:
    write_plots(DOCS)
    for page in DOCS.glob("*.md"):
        text = re.sub(
            r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)",
            lambda found: f"{found[1]}{_fill(found[2])}\n{found[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        page.write_text(text, encoding="utf-8")


def _fill(name: str) -> str:
    if name in CATALOGUES:
        headers, rows, _ = CATALOGUES[name]()
        return _table(headers, [(f"`{first}`", *rest) for first, *rest in rows])
    if name.startswith("study:"):
        names = name.removeprefix("study:").split(",")
        is_kept = all((KEPT / each).exists() for each in names)
        return _table(*table_of(names)) if is_kept else "Not measured."
    return "\n\n".join(
        f"**{each['machine']}**, PyTorch {each['torch'][name]}\n\n{_TABLES[name](each[name])}"
        for each in of_all_machines()
        if each.get(name)
    )


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _short(number: float) -> str:
    """Three digits, with no exponent at a thousand."""
    return f"{float(f'{number:.3g}'):g}"


def _speed(section: Section) -> str:
    peers = {"plain": "Plain loop", "autocast": "Under autocast", "torchattack": "torchattack"}
    peers = {key: title for key, title in peers.items() if key in section["ResNet-50"]["ms"]}
    rows, on_cpu = [], "autocast" not in peers
    for model, result in section.items():
        ms, own = result["ms"], result["ms"]["lpaa"]
        rows.append([
            model + " (random weights)" * result["random_weights"], f"`{result['path']}`",
            _short(own), *(f"{_short(ms[key])} (**{ms[key] / own:.1f}×**)" for key in peers),
            *([f"{min(result['ratios']):.1f}–{max(result['ratios']):.1f}×"] if on_cpu else []),
            f"{ms['limit'] / own:.0%}",
            *([f"{ms['plain'] / ms['integer_kernels']:.1f}×"] if on_cpu else []),
            f"{result['outside_model']:.0%}",
        ])  # fmt: skip
    headers = [
        "Surrogate",
        "Path",
        "lpaa, ms",
        *peers.values(),
        *["Rounds, to the plain loop"] * on_cpu,
        "Of the limit",
        *["Ceiling"] * on_cpu,
        "Outside the model",
    ]
    return _table(headers, rows)


def _scaling(section: Section) -> str:
    rows = []
    for count in COUNTS:
        python, command = section[f"python {count}"], section[f"command {count}"]
        gradients = 10 * count

        def cell(seconds: float, plain: float = python["plain"] * gradients) -> str:
            return f"{seconds:.3g} s ({plain / seconds:.2g}×)"

        rows.append([
            count, f"`{python['path']}`", cell(python["cold"]), cell(python["warm"]),
            cell(command["seconds"]), f"{python['gigabytes']:.1f} / {command['gigabytes']:.1f} GB",
        ])  # fmt: skip
    headers = ["Images", "Path", "Python, cold", "Python, warm", "Command line", "Peak memory"]
    notes = {
        "many probes": "LPA with n=100 peaks at {[gigabytes]:.1f} GB.",
        "outside model": "A warm run from files to files is {:.0%} outside the model.",
        "help": "`lpaa --help` takes {} s.",
    }
    text = " ".join(note.format(section[key]) for key, note in notes.items() if key in section)
    return f"{_table(headers, rows)}\n\n{text}"


def _rate(result: Section) -> list[object]:
    low, high = result["interval"]
    counts = ("/".join(map(str, result["targets"].get(name, ["–"]))) for name in TARGETS)
    return [
        result["gradients"],
        *counts,
        f"**{result['mean']:.1%}** [{low * 100:.0f}, {high * 100:.0f}]",
    ]


_RATE_HEADERS = ["Gradients", *TARGETS, "Mean [95%]"]


def _difference(result: Section) -> list[str]:
    if result["path"] == "fp32":
        return ["", ""]
    low, high = (100 * bound for bound in result["difference_interval"])
    points = f"{result['difference'] * 100:+.1f} [{low:+.1f}, {high:+.1f}]"
    return [points, f"{result['p_loss']:.2f}"]


_PATH_HEADERS = ["Path", *_RATE_HEADERS, "Points from fp32", "p of a loss"]


def _paths(section: Section) -> str:
    rows = ([f"`{path}`", *_rate(r), *_difference(r)] for path, r in section.items())
    return _table(_PATH_HEADERS, rows)


def _surrogates(section: Section) -> str:
    rows = ([label, f"`{r['path']}`", *_rate(r), *_difference(r)] for label, r in section.items())
    return _table(["Surrogate", *_PATH_HEADERS], rows)


def _headline(section: Section) -> str:
    return _table(["Attack", *_RATE_HEADERS], ([name, *_rate(r)] for name, r in section.items()))


def _attack_success(section: Section) -> str:
    ranked = sorted(section, key=lambda label: (label.partition(" ")[2], -section[label]["mean"]))
    rows = (
        [
            label,
            *_rate(section[label] | {"gradients": round(section[label]["gradients"])}),
            CASES[label].published or "",
        ]
        for label in ranked
    )
    return _table(["Attack", *_RATE_HEADERS, "Published"], rows)


def _attack_times(section: Section) -> str:
    def peer(result: Section) -> str:
        ms = result["torchattack_ms"]
        return f"{_short(ms)} (**{ms / result['ms']:.1f}×**)" if ms else ""

    rows = (
        [label, _short(r["ms"]), f"{r['to_mifgsm']:.2f}", peer(r)] for label, r in section.items()
    )
    return _table(["Attack", "ms per gradient", "To MI-FGSM's", "torchattack, ms"], rows)


def _attack_shares(section: Section) -> str:
    return _table(list(section), [[f"{share:.0%}" for share in section.values()]])


def _directions(section: Section) -> str:
    rows = (
        [label, r["images"], "{:.2f} [{:.2f}, {:.2f}]".format(r["mean"], *r["interval"])]
        for label, r in section.items()
    )
    return _table(["Probes", "Images", "Cosine [95%]"], rows)


def _files(section: Section) -> str:
    times = ", ".join(
        f"{seconds} s with {layout}" for layout, seconds in section["indexing"].items()
    )
    rows = (
        [
            count,
            f"{r['seconds']} s",
            f"{r['bare']} s",
            f"{r['seconds'] / r['bare']:.2f}",
            f"{r['gigabytes']} GB",
        ]
        for count in (200, 2000)
        for r in [section[f"scoring {count}"]]
    )
    headers = ["Images", "`lpaa.score`", "Bare forward passes", "Ratio", "Peak memory"]
    return f"Indexing takes {times}.\n\n{_table(headers, rows)}"


def _grid(section: Section) -> str:
    quick, large = section["quick"], section["large"]
    added = quick["seconds"] / quick["bare"] - 1
    rows = [
        ["`quick` on 32 images", f"{quick['seconds']} s, which is {added:.1%} over the bare work"],
        ["The same command again", f"{quick['again']} s"],
        ["The large grid's command again", f"{large['again']} s"],
        ["`lpaa report` on the large grid", f"{large['report']} s and {large['gigabytes']} GB"],
    ]
    return _table(["What", "Takes"], rows)


_TABLES: dict[str, Callable[[Section], str]] = {
    "speed": _speed,
    "scaling": _scaling,
    "files": _files,
    "grid": _grid,
    "paths": _paths,
    "surrogates": _surrogates,
    "headline": _headline,
    "directions": _directions,
    "attack-success": _attack_success,
    "attack-times": _attack_times,
    "attack-shares": _attack_shares,
}
