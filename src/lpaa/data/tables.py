"""Text files as rows, however a spreadsheet saved them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from lpaa.errors import InputError

Row = tuple[int, list[str]]
"""A line number, and its cells."""

LARGEST_FILE = 256 * 2**20
_MOST_TITLE_ROWS = 50


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} is over the limit of {LARGEST_FILE >> 20} MB. Split it.")
    # Other encodings mostly differ in columns that we do not read.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    return text


def rows_from(text: str, is_first: Callable[[list[str]], bool], path: Path) -> list[Row] | None:
    """The rows from the first that `is_first` accepts, or None if none near the top is."""
    for delimiter in ",;\t|":
        rows = _filled_rows(text, delimiter)
        try:
            first = next((row for row in islice(rows, _MOST_TITLE_ROWS) if is_first(row[1])), None)
            if first:
                return _with_closed_quotes([first, *rows], text, delimiter, path)
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    return None


def _with_closed_quotes(rows: list[Row], text: str, delimiter: str, path: Path) -> list[Row]:
    """A stray quote would make one cell of the rows below it."""
    if '"' in text and (long := next((c for _, row in rows for c in row if "\n" in c), None)):
        try:
            list(_filled_rows(text, delimiter, strict=True))
        except csv.Error:
            start = long.partition("\n")[0]
            raise InputError(f"In {path}, close the quote before {start!r:.40}.") from None
    return rows


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _filled_rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells
