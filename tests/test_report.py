"""The result files, opened by the programs that they are for."""

import csv
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from helpers import COLOURS, program, write_colour
from markdown_it import MarkdownIt

import lpaa

HOSTILE = r"=1+1 <script>document.title='x'</script> *a*_|\input{x} $5 & 100% #é~^ 猫"
NAMES = [f"{k} <img src=x onerror=alert(1)>" for k in range(8)]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for number in range(16):
        write_colour(
            folder / "data" / NAMES[number % 8] / f"@{number}.png", number % 8, seed=number
        )
    (folder / "nets.py").write_text(COLOURS)
    first, second = f"{folder}/nets.py:first,name=first", f"{folder}/nets.py:second,name={HOSTILE}"
    suite = {
        "title": HOSTILE,
        "attacks": [HOSTILE, "lpa"],
        "surrogates": [first],
        "targets": [first, second],
        "eps": ["13/255", "2/255"],
        "settings": {HOSTILE: {"attack": "fgsm", "alpha": "1/255"}, "lpa": {"n": 1}},
        "sweeps": {"lpa": {"steps": [1, 2]}},
    }
    lpaa.benchmark(suite, folder / "data", folder / "out")
    return folder / "out"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_opens_in_chromium_with_names_as_text(out, tmp_path):
    options = "--headless --disable-gpu --no-first-run --disable-background-networking"
    options += " --disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
    options += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    browser = program("chromium", "chromium-browser", "google-chrome")
    command = [
        browser,
        *options.split(),
        f"--user-data-dir={tmp_path}",
        (out / "report.html").as_uri(),
    ]

    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)

    page = Page(shown.stdout)
    assert "CONSOLE" not in shown.stderr
    assert "script" not in page.tags
    assert len(page.sources) > 30
    assert all(source.startswith("data:image/") for source in page.sources)
    for expected in (HOSTILE, NAMES[0], "Success against cost", "lpa over steps", "SSIM", "torch"):
        assert expected in page.text
    assert str(out.parent) not in shown.stdout


@pytest.mark.parametrize(
    "document", [None, r"\documentclass{article}\usepackage{booktabs,graphicx}"]
)
def test_the_latex_compiles_alone_and_in_a_paper(out, tmp_path, document):
    text = (out / "results.tex").read_text()
    (tmp_path / "results.tex").write_text(text)
    (tmp_path / "paper.tex").write_text(
        rf"{document}\begin{{document}}\input{{results}}End\end{{document}}"
    )
    name = "paper" if document else "results"

    command = [program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", f"{name}.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert compiled.returncode == 0, compiled.stdout[-1500:]
    assert (tmp_path / f"{name}.pdf").is_file()
    assert r"\textbf{100.0}" in text
    assert "100.0$^*$" in text


def test_names_stay_text_in_csv_and_markdown(out):
    for name in ("results.csv", "means.csv", "outcomes.csv"):
        with (out / name).open(encoding="utf-8") as file:
            assert next(csv.DictReader(file))["attack"] == f"'{HOSTILE}"
    page = Page(MarkdownIt().enable("table").render((out / "results.md").read_text()))

    assert page.text.count(HOSTILE) == 7
    assert not page.tags & {"script", "em", "img"}


def test_the_paired_test_is_on_the_same_images(out):
    with (out / "means.csv").open(encoding="utf-8") as file:
        weak, strong, *_ = csv.DictReader(file)

    # 16 images for, and none against: 2 / 2**16, which 20,000 flips cannot tell from 0.
    assert (weak["success"], strong["difference"]) == ("0", strong["success"])
    assert float(strong["p_holm"]) < 0.001


def test_a_partial_run_is_marked_and_needs_no_model(work, cli):
    suite = {"attacks": "fgsm", "surrogates": "nets.py:first", "targets": "nets.py:second"}
    lpaa.benchmark(suite | {"images_per_unit": 6}, "data", "out", shard="1/2")
    for name in ("nets.py", "out/report.html"):
        (work / name).unlink()
    shutil.rmtree("data")
    (work / "out").rename("moved")

    assert cli("report", "moved")[:2] == (0, "moved/report.html\n")

    for name in ("report.html", "results.md", "results.tex"):
        assert "Partial results: 50" in (work / "moved" / name).read_text()
