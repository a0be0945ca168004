"""Label files as rows of text, however a spreadsheet saved them."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from lpaa.errors import InputError

Row = tuple[int, dict[str, str]]
"""A line number, and the cells by column name: in lower case, without spaces or punctuation."""


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> list[Row] | None:
    """The rows below the first line that `is_header` accepts, or None if there is no such line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        for delimiter in ",;\t":
            rows = _filled_rows(lines, delimiter)
            for _, cells in rows:
                header = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
                if is_header(header):
                    return [(line, dict(zip(header, row, strict=False))) for line, row in rows]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}.") from None
    return None


def _filled_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells
