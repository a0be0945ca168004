"""Labelled images on disk. A data set holds paths and labels; pixels are read when needed."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

import torch
from torch import Tensor

from lpaa.data.images import FITS, read_image
from lpaa.data.tables import read_table
from lpaa.errors import InputError, require_choice, require_count


@dataclass(frozen=True)
class Layout:
    name: str
    file_column: str
    label_column: str
    target_column: str
    base: int
    """The number that its label columns give to the first class."""
    suffix: str = ""

    def matches(self, header: Sequence[str] | dict[str, str]) -> bool:
        return self.file_column in header and self.label_column in header


LAYOUTS = (
    Layout("TransferAttack", "filename", "label", "targetedlabel", base=0),
    Layout("NIPS 2017", "imageid", "truelabel", "targetclass", base=1, suffix=".png"),
)
_LABEL_FILES = ("labels.csv", "images.csv", "dev_dataset.csv")


@dataclass(frozen=True)
class Item:
    id: str
    """Its path below the image folder, without the extension."""
    path: Path
    label: int
    target: int | None
    """The class that a targeted attack aims for."""
    line: int


@dataclass(frozen=True)
class Dataset:
    """Labels and targets count from 0, whatever the file did."""

    items: tuple[Item, ...]
    label_file: Path
    layout: str
    label_base: int
    label_base_stated: bool
    all_items: tuple[Item, ...]
    """The label file's, whichever of them have been chosen."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} images from {self.label_file}>"

    def __getitem__(self, index: slice) -> Self:
        if not isinstance(index, slice):
            raise InputError(f"A data set takes a slice, such as data[:4]; got {index!r}.")
        return replace(self, items=self.items[index])

    @property
    def ids(self) -> list[str]:
        return [item.id for item in self]

    @property
    def labels(self) -> Tensor:
        return torch.tensor([item.label for item in self])

    @property
    def targets(self) -> Tensor:
        for item in self:
            if item.target is None:
                raise InputError(
                    f"A targeted attack needs a wanted class per image, and line {item.line} of "
                    f"{self.label_file} has none. Give it in a targeted_label column."
                )
        return torch.tensor([item.target for item in self])

    def images(self, size: int = 224, fit: str = "crop") -> Tensor:
        """Read every image into one (N, 3, size, size) tensor in [0, 1]."""
        require_count("size", size)
        require_choice("fit", fit, FITS)
        return torch.stack([read_image(item.path, (size, size), fit) for item in self]) / 255

    def sample(self, count: int, seed: int = 0) -> Self:
        """A seeded choice, in the file's order. A larger count includes a smaller one's images."""
        require_count("sample", count)
        ranked = sorted(self.ids, key=lambda id_: hashlib.sha256(f"{seed}/{id_}".encode()).digest())
        return self.only(set(ranked[:count]))

    def whole(self) -> Self:
        return replace(self, items=self.all_items)

    def only(self, ids: set[str]) -> Self:
        return replace(self, items=tuple(item for item in self if item.id in ids))


def load_data(
    folder: str | Path, labels: str | Path | None = None, *, label_base: int | None = None
) -> Dataset:
    """Index a folder in the TransferAttack or NIPS 2017 layout.

    Args:
        folder: Holds `images/` and the label file. `images/` itself will do too.
        labels: The label file, if it has another name or place.
        label_base: The number that the file gives to the first class, if not its layout's.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the one with images/ and labels.csv.")
    if label_base not in (None, 0, 1):
        raise InputError(f"The label base must be 0 or 1; got {label_base}.")
    label_file = _find_label_file(folder) if labels is None else Path(labels)
    if not label_file.is_file():
        raise InputError(f"There is no label file {label_file}.")
    rows = read_table(label_file, lambda header: any(each.matches(header) for each in LAYOUTS))
    if rows is None:
        raise InputError(
            f"{label_file} has no header that lpaa knows. "
            "It needs the columns filename and label, or ImageId and TrueLabel."
        )
    if not rows:
        raise InputError(f"{label_file} lists no images.")
    layout = next((each for each in LAYOUTS if each.file_column in rows[0][1]), LAYOUTS[0])
    layout = layout if label_base is None else replace(layout, base=label_base)

    image_folder = folder / "images" if (folder / "images").is_dir() else folder
    items: dict[str, Item] = {}
    for line, cells in rows:
        try:
            item = _item(cells, line, layout, image_folder)
            # Some file systems ignore case, and the two outputs would be one file there.
            if (earlier := items.setdefault(item.id.casefold(), item)) is not item:
                raise InputError(f"{item.id!r} is on line {earlier.line} too. Keep one, or rename")
        except InputError as error:
            raise InputError(f"{label_file}, line {line}: {error}.") from None
    listed = tuple(items.values())
    return Dataset(listed, label_file, layout.name, layout.base, label_base is not None, listed)


def _find_label_file(folder: Path) -> Path:
    is_image_folder = folder.absolute().name == "images"
    for place in (folder, folder.absolute().parent) if is_image_folder else (folder,):
        found = sorted(
            path for path in place.glob("*.[cC][sS][vV]") if path.name.lower() in _LABEL_FILES
        )
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise InputError(f"{place} has both {names}. Choose one with --labels.")
        if found:
            return found[0]
    raise InputError(
        f"{folder} has no labels.csv or images.csv. Name the label file with --labels."
    )


def _item(cells: dict[str, str], line: int, layout: Layout, image_folder: Path) -> Item:
    written = cells.get(layout.file_column, "")
    name = PurePosixPath(written.replace("\\", "/") + layout.suffix)
    if (
        not (written and name.name)
        or name.is_absolute()
        or ".." in name.parts
        or ":" in name.parts[0][1:2]
    ):
        raise InputError(f"{written!r} is not the name of a file below {image_folder}")
    label = _class(cells.get(layout.label_column, ""), layout.base)
    target = cells.get(layout.target_column)
    return Item(
        id=str(name.with_suffix("")),
        path=image_folder / name,
        label=label,
        target=_class(target, layout.base) if target else None,
        line=line,
    )


def _class(text: str, base: int) -> int:
    # As NumPy saves numbers. A spreadsheet's 1.23E+03 has lost a digit.
    scientific = re.fullmatch(r"[0-9]\.([0-9]+)[eE]\+0([0-8])", text)
    if scientific and len(scientific[1]) >= int(scientific[2]) and float(text).is_integer():
        text = str(int(float(text)))
    # One or two zeros after the point only: 1.000 may be a thousand.
    number = re.fullmatch(r"\+?([0-9]{1,9})([.,]00?)?", text)
    if number is None or int(number[1]) < base:
        raise InputError(f"a class must be a whole number, {base} or more; got {text!r}")
    return int(number[1]) - base
