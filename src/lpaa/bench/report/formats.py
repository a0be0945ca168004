"""Tables as Markdown, LaTeX and CSV. Names come from users' files, and stay text in each."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lpaa.bench.report.tables import Cell, Table

if TYPE_CHECKING:
    import pandas as pd

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "*": "{*}", '"': "''", "`": r"\textasciigrave{}", "–": "--", "×": r"$\times$", "…": r"\dots{}",
    "ß": r"\ss{}", **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
}  # fmt: skip
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u0327": "c",
}
_ROWS_PER_PAGE = 36
# \@nodocument is \relax after \begin{document}, so the file compiles alone and can be \input.
_LATEX_START = r"""% Needs booktabs and graphicx. Compile this file as it is, or \input it.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\lpaaend{}\else
\documentclass{article}\usepackage[margin=2cm]{geometry}\usepackage{booktabs,graphicx}
\def\lpaaend{\end{document}}\csname fi\endcsname\begin{document}\csname iftrue\endcsname\fi
"""


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def written(cell: Cell) -> str:
        text = _markdown_text(cell.text) + "\\*" * cell.is_white_box
        return f"{f'**{text}**' if cell.is_best else text} {cell.note}".strip()

    parts = [f"# {_markdown_text(title)}", *map(_markdown_text, notes)]
    for table in tables:
        parts.append(f"## {_markdown_text(table.title)}")
        head = [
            line([*map(_markdown_text, table.headers)]),
            line(["---", *["---:"] * (len(table.headers) - 1)]),
        ]
        for name, rows in table.sections:
            body = [line([*map(written, row)]) for row in rows]
            parts += [f"### {_markdown_text(name)}", "\n".join(head + body)]
    return "\n\n".join(parts) + "\n"


def _markdown_text(text: str) -> str:
    # An underscore inside a word is plain.
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def latex(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    parts = [_LATEX_START]
    for table in tables:
        for lines in _pages(table):
            caption = f"{title}. {table.title}. {' '.join(notes)}"
            parts += [
                r"\begin{table}[!htbp]\centering",
                rf"\caption{{{_latex_text(caption)}}}\smallskip",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{l{'r' * (len(table.headers) - 1)}}}\toprule",
                " & ".join(map(_latex_text, table.headers)) + r" \\",
                *lines,
                r"\bottomrule\end{tabular}}",
                "\\end{table}\n",
            ]
    return "\n".join([*parts, "\\lpaaend\n"])


def _pages(table: Table) -> Iterator[list[str]]:
    def written(cell: Cell) -> str:
        text = _latex_text(cell.text)
        text = (rf"\textbf{{{text}}}" if cell.is_best else text) + "$^*$" * cell.is_white_box
        return text + rf" {{\scriptsize {cell.note}}}" * bool(cell.note)

    page: list[str] = []
    for name, rows in table.sections:
        for first in range(0, len(rows), _ROWS_PER_PAGE):
            some = rows[first : first + _ROWS_PER_PAGE]
            if page and len(page) + len(some) > _ROWS_PER_PAGE:
                yield page
                page = []
            span = rf"\multicolumn{{{len(table.headers)}}}{{l}}"
            page.append(rf"\midrule{span}{{\emph{{{_latex_text(name)}}}}} \\")
            page += [" & ".join(map(written, row)) + r" \\" for row in some]
    yield page


def _latex_text(text: str) -> str:
    def written(symbol: str) -> str:
        if symbol in _LATEX or " " <= symbol <= "~":
            return _LATEX.get(symbol, symbol)
        letter, *marks = list(unicodedata.normalize("NFD", symbol))
        if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
        return f"(U+{ord(symbol):04X})"  # which pdfLaTeX has no glyph for

    return "".join(map(written, unicodedata.normalize("NFC", " ".join(text.split()))))


def csv(frame: "pd.DataFrame") -> str:
    """A spreadsheet would run a name that starts like a formula, so it gets an apostrophe."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        risky = [
            v
            for v in frame[name].drop_duplicates()
            if isinstance(v, str) and re.match(r"\s*[=+\-@]|[\t\r]", v)
        ]
        frame[name] = (
            frame[name].replace({value: f"'{value}" for value in risky}) if risky else frame[name]
        )
    return frame.to_csv(index=False, float_format="%.6g", lineterminator="\n")
