"""The layouts of label files. The content tells them apart."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lpaa.data.listing import is_image
from lpaa.data.tables import Row, column_name, read_text, rows_from
from lpaa.errors import InputError

KAGGLE = "Kaggle ImageNet"

_FILE_COLUMNS = (
    "filename", "imageid", "file", "filepath", "path", "image", "imagename", "imagepath", "name",
    "id",
)  # fmt: skip
_LABEL_COLUMNS = ("label", "truelabel", "predictionstring", "class", "classid", "category")
_NUMBER_COLUMNS = (
    *_LABEL_COLUMNS, "classindex", "classidx", "labelid", "labelindex", "labelidx", "categoryid",
)  # fmt: skip
_TARGET_COLUMNS = ("targetedlabel", "targetclass", "targetlabel")
_CAFFE_LINE = re.compile(r"\s*(\S.*?)\s+([0-9]+)\s*")
_NUMBER_LIKE = re.compile(r"[-+]?[0-9][0-9.,\s]*([eE][-+][0-9]+)?")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "-")


class Line(NamedTuple):
    number: int
    file: str
    label: str
    target: str | None = None


@dataclass(frozen=True)
class LabelFile:
    layout: str
    lines: list[Line]
    bases: Sequence[int]
    """What the first class's number may be, likeliest first. Empty if the labels are names."""
    numbers: Mapping[str, int]
    """By label, if another column has them."""


def read_label_file(path: Path) -> LabelFile | None:
    """None if it is in no layout that we know."""
    text, layout = read_text(path), "TransferAttack"
    bases = (1, 0) if path.stem.lower().startswith("val_rs") else (0, 1)
    if rows := rows_from(text, lambda cells: None not in _columns(cells)[:2], path):
        lines, label_column = _below_header(rows, path)
        if label_column == "predictionstring":
            layout = KAGGLE
            lines = [line._replace(label=line.label.partition(" ")[0]) for line in lines]
        elif label_column == "truelabel" and "imageid" in map(column_name, rows[0][1]):
            layout, bases = "NIPS 2017", (1,)  # type: ignore[assignment]
    elif lines := _caffe_lines(text, path) or _headerless_lines(text, path):
        layout = "List of files"
    elif re.fullmatch(r"[0-9\s]+", text) and text.strip():
        raise InputError(
            f"{path} has numbers and no file names, like the ILSVRC devkit's ground truth, which "
            "uses the devkit's own class order and not the models'. Use folders named by WordNet "
            "id, Kaggle's LOC_val_solution.csv, or Caffe's val.txt."
        )
    else:
        return None
    if not lines:
        raise InputError(f"{path} lists no images.")
    in_numbers = 2 * sum(bool(_NUMBER_LIKE.fullmatch(line.label)) for line in lines) >= len(lines)
    checked = []
    for line in lines:
        try:
            checked.append(_checked(line, in_numbers, least=min(bases)))
        except InputError as error:
            raise InputError(f"{path}, line {line.number}: {error}.") from None
    numbers = _numbers_of(checked, rows) if rows and not in_numbers else {}
    return LabelFile(layout, checked, bases if in_numbers else (), numbers)


def describes_images(path: Path) -> bool:
    """Whether its first rows have an image's name, and something more."""
    rows = map(str.split, read_text(path).replace(",", " ").split("\n", 5)[:5])
    return any(len(cells) > 1 and is_image(cells[0]) for cells in rows)


def _columns(cells: list[str]) -> list[int | None]:
    names = list(map(column_name, cells))
    return [
        next((names.index(name) for name in choices if name in names), None)
        for choices in (_FILE_COLUMNS, _LABEL_COLUMNS, _TARGET_COLUMNS)
    ]


def _below_header(rows: list[Row], path: Path) -> tuple[list[Line], str]:
    header, columns = rows[0][1], _columns(rows[0][1])
    names, lines = list(map(column_name, header)), []
    for name in (names[at] for at in columns if at is not None):
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns named {name}. Keep one.")
    if {"label", "truelabel"} <= {*names}:
        raise InputError(f"{path} has both a label and a true label. Rename the one to leave out.")
    for number, cells in rows[1:]:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {number} has more cells than the header. Put quotes around a cell "
                "that holds the separator."
            )
        if cells != header:  # files that were joined repeat it
            file, label, target = (
                cells[c] if c is not None and c < len(cells) else "" for c in columns
            )
            lines.append(Line(number, file, label, target))
    return lines, names[columns[1] or 0]


def _numbers_of(lines: list[Line], rows: list[Row]) -> dict[str, int]:
    cells, header = dict(rows), list(map(column_name, rows[0][1]))
    names = {name for line in lines for name in (line.label, line.target) if name}
    for at in (at for at, heading in enumerate(header) if heading in _NUMBER_COLUMNS):
        try:
            pairs = {(n.label, _whole(cells[n.number][at], least=0)) for n in lines}
        except (InputError, IndexError):
            continue
        # Two spellings may share a class_id. Another column that merges names is coarser.
        is_its_own = header[at].startswith(header[_columns(header)[1] or 0])
        if len(pairs) == len(names) and (is_its_own or len({n for _, n in pairs}) == len(names)):
            return {name: int(number) for name, number in sorted(pairs)}
    return {}


def _caffe_lines(text: str, path: Path) -> list[Line]:
    lines: list[Line] = []
    above: list[Line] = []
    for number, line in enumerate(text.split("\n"), 1):
        found = _CAFFE_LINE.fullmatch(line)
        if found and (lines or is_image(found[1])):
            lines.append(Line(number, found[1], found[2]))
        elif lines and line.strip() and not line.startswith("#"):
            raise InputError(f"{path}, line {number}: expected a file name, a space and a class.")
        elif not lines and any(map(is_image, line.replace(",", " ").split())):
            break
        elif found:
            above.append(Line(number, found[1], found[2]))
    # A title may end in a number too, but is not named like the images.
    patterns = {_pattern(line.file) for line in lines} if above else set()
    return [line for line in above if _pattern(line.file) in patterns] + lines


def _pattern(file: str) -> str:
    return re.sub("[0-9]+", "0", file.partition(".")[0])


def _headerless_lines(text: str, path: Path) -> list[Line]:
    def starts(cells: list[str]) -> bool:
        return len(cells) == 2 and is_image(cells[0])

    rows = rows_from(text, starts, path) or []
    # Below a header that we do not know, the second column may be anything.
    if rows and text.lstrip().count("\n", 0, text.lstrip().find(rows[0][1][0])):
        return []
    return [Line(number, *[*cells, ""][:2]) for number, cells in rows]


def _checked(line: Line, in_numbers: bool, least: int) -> Line:
    if "\ufffd" in line.file + line.label:
        raise InputError("it is not UTF-8 text. Save the file as CSV UTF-8")
    target = None if (line.target or "").lower() in _NO_VALUE else line.target
    if in_numbers:
        return Line(
            line.number, line.file, _whole(line.label, least), target and _whole(target, least)
        )
    if not line.label:
        raise InputError("it has no label. Add one, or remove the line")
    return line._replace(target=target)


def _whole(text: str, least: int) -> str:
    # As NumPy saves numbers. A spreadsheet's 1.23E+03 has lost a digit.
    scientific = re.fullmatch(r"[0-9]\.?([0-9]*)[eE]\+0([0-8])", text)
    if scientific and len(scientific[1]) >= int(scientific[2]) and float(text).is_integer():
        text = str(int(float(text)))
    # One or two zeros after the point only: 1.000 may be a thousand.
    number = re.fullmatch(r"\+?([0-9]{1,9})([.,]00?)?", text)
    if number is None or int(number[1]) < least:
        raise InputError(f"a class must be a whole number, {least} or more; got {text!r}")
    return str(int(number[1]))
