"""Checks of a data set against its surrogates, made before any long work."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor, nn

from lpaa.bench.predict import predict
from lpaa.bench.progress import progress_bar
from lpaa.data.dataset import Dataset
from lpaa.data.images import check_header
from lpaa.errors import InputError
from lpaa.models.classifier import name_of

log = logging.getLogger("lpaa")
Reader = Callable[[Path], Tensor]

_IMAGES_TRIED = 24


def check_files(data: Dataset) -> None:
    for item in data:
        if not item.path.is_file():
            raise InputError(
                f"{data.label_file}, line {item.line}: there is no image {item.path}. "
                "Restore it, or remove that line."
            )
        check_header(item.path)


def check_classes(data: Dataset, classes: int, *, targeted: bool) -> None:
    base = data.label_base
    for item in data:
        highest = max(item.label, item.target or 0) if targeted else item.label
        if highest >= classes:
            raise InputError(
                f"{data.label_file}, line {item.line}: class {highest + base} is out of range. The "
                f"surrogate has {classes} classes, numbered {base} to {classes - 1 + base} in this "
                f"file.{' If the file counts from 1, pass --label-base 1.' * (base == 0)}"
            )
        if targeted and item.target == item.label:
            raise InputError(
                f"{data.label_file}, line {item.line}: the wanted class is the true one, which "
                "would count as a success with no attack. Choose another."
            )


def check_numbering(data: Dataset, model: nn.Module, read: Reader) -> None:
    """Labels that are off by one make any attack look perfect."""
    tried = data[:_IMAGES_TRIED]
    predicted = predict(model, [item.path for item in tried], read)
    other_base = 1 - data.label_base
    right = int((predicted == tried.labels).sum())
    right_otherwise = int((predicted == tried.labels + data.label_base - other_base).sum())
    if right_otherwise >= max(3, 3 * right, 0.6 * len(tried)) and not data.label_base_stated:
        raise InputError(
            f"{data.label_file} seems to count classes from {other_base}: read that way, "
            f"{name_of(model)} gets {right_otherwise} of {len(tried)} clean images right, against "
            f"{right}. Pass --label-base {other_base}, or --label-base {data.label_base} to insist."
        )
    if right <= 0.25 * len(tried):
        log.warning(
            "%s gets only %d of %d clean images right. Check the labels and its normalisation.",
            name_of(model), right, len(tried),
        )  # fmt: skip


def correctly_classified(
    data: Dataset, models: Sequence[nn.Module], read: Reader, *, progress: bool
) -> Dataset:
    for model in models:
        with progress_bar(f"Clean images, {name_of(model)}", len(data), show=progress) as advance:
            right = predict(model, [item.path for item in data], read, advance) == data.labels
        data = data.only({item.id for item, keep in zip(data, right, strict=True) if keep})
        if not data:
            raise InputError(f"{name_of(model)} gets none of the images right. Check the labels.")
    return data
