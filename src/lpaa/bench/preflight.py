"""Checks of the images and the surrogates, made before any long work."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.attacks.attack import Attack
from lpaa.attacks.objectives import Objective
from lpaa.bench.predict import predict, read_ahead
from lpaa.bench.progress import progress_bar
from lpaa.data.dataset import Dataset
from lpaa.data.images import Reader, budget_in_levels, check_image, image_size
from lpaa.engine.engine import Engine
from lpaa.engine.resizing import size_of
from lpaa.engine.state import must_surface
from lpaa.errors import InputError, first_line
from lpaa.models.classifier import name_of
from lpaa.models.inspected import Inspected, require_same_classes
from lpaa.models.specs import LARGEST_SIDE, parse_size

Size = int | str | tuple[int, int] | None
"""N, `HxW`, a pair, `native`, or None for the surrogate's own."""


def check_attack(attack: Attack, data: Dataset) -> None:
    if not isinstance(attack, Attack):
        raise InputError(f'Pass an attack, such as lpaa.get_attack("lpaa"); got {attack!r:.60}.')
    if budget_in_levels(attack.eps) == 0:
        raise InputError(
            f"A budget of {attack.eps * 255:.3g}/255 cannot change an 8-bit file. "
            "Use 1/255 or more."
        )
    if attack.targeted:
        data.require_targets()
        for item in data:
            if item.target == item.label:
                raise InputError(
                    f"{data.place_of(item)}: the wanted class is the true one, which would count "
                    "as a success with no attack. Choose another."
                )


def check_present(data: Dataset) -> None:
    if not data:
        raise InputError("The data set has no images.")
    missing = [item for item in data if not item.path.is_file()]
    if missing:
        others = f", nor {len(missing) - 1} more" * (len(missing) > 1)
        raise InputError(
            f"{data.place_of(missing[0])}: there is no image {missing[0].path}{others}. "
            "Restore it, or remove that line."
        )


def check_readable(files: Iterable[Path]) -> None:
    list(read_ahead(check_image, files))


def surrogates_for(
    models: Sequence[nn.Module], data: Dataset, size: Size, fit: str
) -> tuple[list[Inspected], Reader]:
    """The surrogates, looked at, and how images are read for them."""
    own = next(filter(None, map(size_of, models)), None)
    fixed = attacked_size(size, own, name_of(models[0]), data)
    inspected = [Inspected(model, fixed or image_size(data.items[0].path)) for model in models]
    check_ensemble(inspected)
    return inspected, Reader(fixed, fit, inspected[0].shape[0])


def attacked_size(
    size: Size, own: tuple[int, int] | None, surrogate: str, data: Dataset
) -> tuple[int, int] | None:
    """None if each image keeps its own."""
    if size != "native" and (size is not None or own):
        return own if size is None else parse_size("size", size)
    sizes = set(read_ahead(_native_size, [item.path for item in data]))
    if size is None and len(sizes) > 1:
        raise InputError(
            f"{surrogate} does not state its input size, and the images have several. "
            "Pass --size N, or --size native."
        )
    return sizes.pop() if size is None else None


def check_ensemble(members: Sequence[Any]) -> None:
    first, *others = members
    for other in others:
        require_same_classes(other.name, other.classes, first.classes, first.name)
        if other.shape[0] != first.shape[0]:
            raise InputError(f"{other.name} and {first.name} differ in channels. Leave one out.")


def _native_size(path: Path) -> tuple[int, int]:
    size = image_size(path)
    if math.prod(size) > LARGEST_SIDE**2:
        raise InputError(
            f"{path} is {size[1]}×{size[0]}, and the limit for attacking an image at its own size "
            f"is {LARGEST_SIDE**2 // 10**6} megapixels. Pass --size N."
        )
    return size


def check_gradients(engine: Engine, data: Dataset, read: Reader) -> None:
    """An attack without gradients would leave the images as they are, and look like robustness."""
    some = data[:4]
    labels = some.labels.tolist() if data.is_labelled else [0] * len(some)
    for item, label in zip(some, labels, strict=True):
        image = read(item.path) / 255
        # A model that is very sure of one class still has a gradient for another.
        for each in (label, (label + 1) % engine.classes):
            if _gradient(engine, image, each).any():
                return
    raise InputError(
        "The surrogate's gradient is zero, so no attack can move the images. Remove any rounding, "
        "thresholding or argmax from its forward pass, and check that it takes [0, 1] images."
    )


def _gradient(engine: Engine, image: Tensor, label: int) -> Tensor:
    try:
        return engine.exact_gradient(image, label)
    except Exception as error:  # the user's code
        if must_surface(error):
            raise
        raise InputError(
            f"The surrogate runs, but PyTorch cannot take its gradient: {first_line(error)}."
        ) from error


def check_gradients_of(
    models: Sequence[Inspected], objective: Objective, data: Dataset, read: Reader
) -> None:
    """The same check, before any engine has been built for these models."""
    height, width = read.size or models[0].shape[1:]
    shape = torch.Size((read.channels, height, width))
    engine = Engine([each.model for each in models], objective, shape, workload=0)
    check_gradients(engine, data, replace(read, size=(height, width)))


def correctly_classified(
    data: Dataset, models: Sequence[Inspected], read: Reader, *, progress: bool
) -> Dataset:
    if not data.is_labelled:
        raise InputError("--only-correct needs labels. Name their file with --labels.")
    for model in models:
        title, files = f"Clean images, {model.name}", [item.path for item in data]
        with progress_bar(title, len(data), show=progress) as advance, model.tuned_for(len(data)):
            right = predict(model, files, read, advance).classes == data.labels.numpy()
        data = data.only({item.id for item, keep in zip(data, right, strict=True) if keep})
        if not data:
            raise InputError(f"{model.name} gets none of the images right. Check the labels.")
    return data
