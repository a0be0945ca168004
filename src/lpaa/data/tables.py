"""Text files as rows, however a spreadsheet saved them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from lpaa.data.listing import is_image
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
                _require_closed_quotes(text, delimiter, first[0], path)
                return [first, *rows]
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    return None


def _require_closed_quotes(text: str, delimiter: str, top: int, path: Path) -> None:
    """A stray quote would make one row of several. A note of several lines may stay."""
    if '"' not in text:
        return
    lines, is_valid, first = text.split("\n"), cache(lambda: _is_valid(text, delimiter)), 0
    usual = lines[top - 1].split(delimiter)
    for end, _ in _rows(text, delimiter):
        parted = [line.split(delimiter) for line in lines[first:end] if delimiter in line]
        if len(parted) > 1 and (sum(_is_row(each, usual) for each in parted) > 1 or not is_valid()):
            raise InputError(
                f"{path}, line {first + 1}: a quote takes in the rows below it. "
                "Close it, or remove it."
            )
        first = end


def _is_row(cells: list[str], usual: list[str]) -> bool:
    """Whether a line looks like the file's first row, and not like prose or a note's end."""
    if any(is_image(cell.strip(' "')) for cell in cells):
        return True
    if _is_spaced(cells) and not _is_spaced(usual):
        return False
    has_label = any(cell.strip().isdigit() for cell in cells[1:]) and '"' not in cells[0]
    return len(cells) == len(usual) or has_label


def _is_spaced(cells: list[str]) -> bool:
    return any(cell.startswith(" ") for cell in cells)


def _is_valid(text: str, delimiter: str) -> bool:
    try:
        list(_rows(text, delimiter, strict=True))
    except csv.Error:
        return False
    return True


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((reader.line_num, row) for row in reader)


def _filled_rows(text: str, delimiter: str) -> Iterator[Row]:
    for number, row in _rows(text, delimiter):
        if any(cells := [cell.strip() for cell in row]):
            yield number, cells
