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
_ID = re.compile(r"[\w./-]+")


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
                _require_closed_quotes(text, delimiter, len(first[1]), path)
                return [first, *rows]
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    return None


def _require_closed_quotes(text: str, delimiter: str, width: int, path: Path) -> None:
    """A stray quote would make one row of several. A note of several lines may stay."""
    if '"' not in text:
        return
    lines, is_valid, first = text.split("\n"), cache(lambda: _is_valid(text, delimiter)), 0
    for end, _ in _rows(text, delimiter):
        parted = [line.split(delimiter) for line in lines[first:end] if delimiter in line]
        if len(parted) > 1 and (_count_rows(parted, width) > 1 or not is_valid()):
            raise InputError(
                f"{path}, line {first + 1}: a quote takes in the rows below it. "
                "Close it, or remove it."
            )
        first = end


def _count_rows(lines: list[list[str]], width: int) -> int:
    """The lines that look like rows, and not like prose or a note's end. The first starts a row."""

    def is_row(cells: list[str]) -> bool:
        bare = [cell.strip(' "') for cell in cells]
        if any(map(is_image, bare)):
            return True
        if any(cell.startswith(" ") for cell in cells) and not lines[0][1].startswith(" "):
            return False
        has_label = _ID.fullmatch(cells[0]) and any(map(str.isdigit, bare[1:]))
        return len(cells) == width or (len(cells) < width and bool(has_label))

    return sum(map(is_row, lines))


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
