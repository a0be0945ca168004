"""Find the images and the labels in a folder. See docs/data.md."""

import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from lpaa.data import numbering
from lpaa.data.dataset import Dataset, Item
from lpaa.data.label_files import KAGGLE, LabelFile, Line, describes_images, read_label_file
from lpaa.data.listing import Listing, holds_results, id_of, image_files, same_file_key, subfolders
from lpaa.errors import InputError

log = logging.getLogger("lpaa")

_USUAL_NAMES = ("labels", "images", "dev_dataset", "val_rs", "loc_val_solution")
_KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_OUTSIDE = re.compile(r"^(/|.:|\.?$)|(^|/)\.\.(/|$)|/$|\x00")


def load_data(
    folder: str | Path,
    labels: str | Path | None = None,
    *,
    label_base: int | None = None,
    classes: numbering.Classes | None = None,
) -> Dataset:
    """Index a folder of images in any layout of `docs/data.md`.

    Args:
        folder: Holds the images, and their label file if they have one.
        labels: The label file, if it has another name or place. `"folders"` takes them from
            the folders' names, and `"none"` ignores all labels.
        label_base: The number that the labels give to the first class.
        classes: For class folders or labels in words: the names in the model's order, as a list
            or a file; a mapping to numbers; or `"sorted"`.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        cure = f"Give its folder, and --labels {folder}" if folder.is_file() else "Check the path"
        raise InputError(f"There is no folder {folder}. {cure}.")
    if label_base not in (None, 0, 1):
        raise InputError(f"The label base must be 0 or 1; got {label_base}.")
    if label_base is not None and classes is not None:
        raise InputError("--label-base and --classes both number the labels. Give one of them.")
    if labels == "none":
        data = _unlabelled(folder / "images" if (folder / "images").is_dir() else folder)
    elif labels == "folders":
        data = _from_folders(folder)
    elif labels is not None:
        data = _from_file(folder, file := Path(labels).expanduser(), _required(file))
    else:
        data = _found_in(folder)
    _check_ids(data)
    return data if label_base is None and classes is None else _restated(data, label_base, classes)


def _found_in(folder: Path) -> Dataset:
    tables = _tables_in(folder)
    usual = [path for path in tables if path.stem.lower() in _USUAL_NAMES and _is_csv(path)]
    found = {path: _required(path) for path in usual or _tables_above(folder)}
    unknown = []
    for path in [] if found else tables:
        try:
            if labels := read_label_file(path):
                found[path] = labels
            elif (
                _is_csv(path)
                or path.stem.lower() in {*_USUAL_NAMES, *_SPLITS}
                or describes_images(path)
            ):
                unknown.append(_unknown_layout(path))
        except InputError as error:
            unknown.append(error)
    unknown += map(_unknown_layout, folder.glob("labels.json*", case_sensitive=False))
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise InputError(f"{folder} has {names}. Choose one with --labels.")
    if found:
        data = _from_file(folder, *found.popitem())
        if not usual and data.source.parent == folder:
            _require_no_predictions(data)
        # A table beside class folders may only name the classes.
        names_no_image = len(subfolders(folder)) > 1 and not any(i.path.is_file() for i in data)
        return (
            _from_folders(folder) if names_no_image and "images" not in subfolders(folder) else data
        )
    data = _from_folders(folder)
    # Passing over a label file would quietly give another measure.
    if unknown and not data.is_labelled:
        raise InputError(f"{unknown[0]} To do without labels, pass --labels none.")
    return data


def _require_no_predictions(data: Dataset) -> None:
    """A model's answers, saved beside class folders, are labels that follow them but for a few."""
    placed = [(item.id.partition("/")[0], item.label) for item in data]
    usual = dict(pair for pair, _ in reversed(Counter(placed).most_common()))
    odd = [item for item, (at, label) in zip(data, placed, strict=True) if label != usual[at]]
    if 1 < len(usual) == len({*usual.values()}) and 0 < len(odd) < 0.4 * len(data):
        raise InputError(
            f"{data.place_of(odd[0])} has {odd[0].id} as {odd[0].label!r}, unlike most of its "
            f"folder. Choose with --labels folders or --labels {data.source}."
        )


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _tables_in(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not entry.name.startswith((".", "~$"))]
    suffixes = ".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods"
    return [folder / name for name in sorted(names) if name.lower().endswith(suffixes)]


def _tables_above(folder: Path) -> list[Path]:
    """Those that belong to this folder by their name."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100, which would follow links
    name, place = folder.name.lower(), folder.parent
    if place.parts[-3:] == _KAGGLE_FOLDERS:
        place = place.parents[2]
    if not os.access(place, os.R_OK):
        return []
    names = {f"{name}.csv", f"{name}.txt", f"loc_{name}_solution.csv"}
    if name in ("images", "clean"):
        names |= {f"{usual}.csv" for usual in _USUAL_NAMES}
    return [path for path in _tables_in(place) if path.name.lower() in names]


def _required(path: Path) -> LabelFile:
    if not path.is_file():
        raise InputError(f"There is no label file {path}.")
    if labels := read_label_file(path):
        return labels
    raise _unknown_layout(path)


def _unknown_layout(path: Path) -> InputError:
    return InputError(
        f"{path} has no header that lpaa knows. "
        "It needs the columns filename and label, or ImageId and TrueLabel. For class folders, "
        "pass --labels folders."
    )


def _from_file(folder: Path, path: Path, labels: LabelFile) -> Dataset:
    split = path.stem.removeprefix("LOC_").removesuffix("_solution")
    places = folder / "images", folder / split, folder.joinpath(*_KAGGLE_FOLDERS, split)
    images = next((p for p in places if p.is_dir() and not _lie_beside(p, folder, labels)), folder)
    listing, prefix, items = Listing(images), os.path.join(images, ""), []  # noqa: PTH118
    for line in labels.lines:
        try:
            name = _name_in(line, images)
            file = listing.find(name)
        except InputError as error:
            raise InputError(f"{path}, line {line.number}: {error}.") from None
        # Kaggle's file is used as it comes, whichever of its 50,000 images are at hand.
        is_sum = line is labels.lines[-1] and name.lower() in ("total", "sum")
        if file or not (labels.layout == KAGGLE or is_sum):
            file = file or name
            items.append(Item(id_of(file), prefix + file, line.label, line.target, line.number))
    if not items:
        raise InputError(f"None of the images that {path} lists is below {images}.")
    if len(items) < len(labels.lines) and labels.layout == KAGGLE:
        log.info("%d of the %d images of %s are here.", len(items), len(labels.lines), path.name)
    names = {name for line in labels.lines for name in (line.label, line.target) if name}
    if labels.bases:
        ways = numbering.of_numbers(names, labels.bases)
    else:
        ways = numbering.with_numbers(names, labels.numbers)
    return Dataset(tuple(items), tuple(items), path, labels.layout, tuple(ways))


def _lie_beside(place: Path, folder: Path, labels: LabelFile) -> bool:
    """Whether some names lead, as they stand, to files in another of the folder's folders."""
    others = tuple(
        f"{name}/" for name in subfolders(folder) if not place.is_relative_to(folder / name)
    )
    names = (line.file.replace("\\", "/").removeprefix("./") for line in labels.lines)
    return any(name.startswith(others) and (folder / name).is_file() for name in names)


def _name_in(line: Line, images: Path) -> str:
    name = line.file.replace("\\", "/").removeprefix("./")
    if name.startswith("/") and Path(name).is_relative_to(images.absolute()):
        name = Path(name).relative_to(images.absolute()).as_posix()
    if _OUTSIDE.search(name):
        raise InputError(f"{line.file!r} is not the name of a file below {images}")
    return name


def _from_folders(folder: Path) -> Dataset:
    files, names = _files_in(folder), subfolders(folder)
    loose = [file for file in files if "/" not in file]
    if len(loose) == len(files):
        return _unlabelled(folder)
    filled = sorted({file.partition("/")[0] for file in files} - set(loose))
    if loose:
        raise InputError(
            f"{folder} has images both in folders ({filled[0]}) and outside them ({loose[0]}). "
            "Move each into its class's folder, or pass --labels none."
        )
    if len(filled) > 1 and {name.lower() for name in filled} <= _SPLITS:
        raise InputError(f"{folder} holds the splits {', '.join(filled)}. Give one of them.")
    if len(filled) == 1 and not (
        numbering.WORDNET_ID.fullmatch(filled[0]) or filled[0].isdecimal()
    ):
        is_wrapper = all(file.count("/") > 1 for file in files)
        if is_wrapper or filled[0].lower() in {"images", *_SPLITS}:
            return _found_in(folder / filled[0])
    ours = {name for name in {*names} - {*filled} if holds_results(folder / name)}
    names = [name for name in names if name not in ours]
    prefix = os.path.join(folder, "")  # noqa: PTH118
    items = tuple(Item(id_of(file), prefix + file, file.partition("/")[0]) for file in files)
    ways = numbering.of_names(names)
    if filled != names:  # an empty folder may be a class, or not
        ways += numbering.of_names(filled)
    return Dataset(items, items, folder, "Class folders", tuple(ways))


def _unlabelled(folder: Path) -> Dataset:
    prefix = os.path.join(folder, "")  # noqa: PTH118
    items = tuple(Item(id_of(file), prefix + file) for file in _files_in(folder))
    return Dataset(items, items, folder, "Unlabelled", ())


def _files_in(folder: Path) -> list[str]:
    if files := image_files(folder):
        return files
    raise InputError(f"{folder} holds no images, such as PNG or JPEG files.")


def _check_ids(data: Dataset) -> None:
    seen: dict[str, Item] = {}
    for item in data:
        # Some file systems ignore case, and the two outputs would be one file there.
        if (earlier := seen.setdefault(same_file_key(item.id), item)) is not item:
            other = f"on line {earlier.line}" if item.line else f"the id of {earlier.file}"
            raise InputError(
                f"{data.place_of(item)}: {item.id!r} is {other} too. Keep one, or rename."
            )


def _restated(data: Dataset, base: int | None, classes: numbering.Classes | None) -> Dataset:
    if not data.is_labelled:
        raise InputError(f"{data.source} has no labels to number. Name their file with --labels.")
    names = data.numberings[0].classes
    if classes is not None:
        return replace(data, numberings=(numbering.stated(classes, names),), stated=True)
    for item in data:
        for name in filter(None, (item.label, item.target)):
            if not name.isdecimal() or int(name) < (base or 0):
                raise InputError(
                    f"{data.place_of(item)}: a class must be a whole number, {base} or more; "
                    f"got {name!r}."
                )
    way = numbering.from_base(base or 0, filter(str.isdecimal, names))
    return replace(data, numberings=(way,), stated=True)
