"""Checks on what a caller passes to an attack, made before any gradient is taken."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lpaa.errors import InputError, first_line, require_number

Labels = Tensor | Sequence[int]
Ids = Tensor | Sequence[str | int]


def check_budget(eps: float, norm: str) -> None:
    require_number("eps", eps)
    if eps >= 1 and norm == "linf":
        raise InputError(
            f"eps is a fraction of the pixel range [0, 1]; got {eps:g}. "
            f"For {eps:g} levels, write {eps:g}/255."
        )
    if eps == 0:
        raise InputError("eps must be above 0, for example 16/255.")


def check_images(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"images must be a torch.Tensor; got {type(images).__name__}.")
    if images.ndim != 4 or 0 in images.shape:
        raise InputError(
            f"images must have shape (N, C, H, W), none of them 0; got {tuple(images.shape)}. "
            "For one image, pass image[None]."
        )
    if images.dtype not in (torch.float32, torch.float64):
        cure = "images.float()" if images.is_floating_point() else "images / 255"
        raise InputError(f"images must be float32 or float64; got {images.dtype}. Pass {cure}.")
    lowest, highest = (float(bound) for bound in images.detach().aminmax())
    if not 0 <= lowest <= highest <= 1:
        raise InputError(
            f"images must lie in [0, 1]; got {lowest:.7g} to {highest:.7g}. Divide 8-bit values by "
            "255, clamp what a resize overshot, and leave mean and std to the model."
        )


def checked_labels(labels: Labels, images: int, classes: int) -> Tensor:
    try:
        tensor = labels if isinstance(labels, Tensor) else torch.as_tensor(labels, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"labels must be class numbers: {first_line(error)}.") from None
    if tensor.is_floating_point() or tensor.dtype == torch.bool or tensor.shape != (images,):
        raise InputError(
            f"labels must be {images} whole numbers, one per image; "
            f"got shape {tuple(tensor.shape)} of {tensor.dtype}."
        )
    for position, label in enumerate(tensor.tolist()):
        if not 0 <= label < classes:
            raise InputError(
                f"Label {label}, of image {position}, is out of range: the model has {classes} "
                f"classes, so labels run from 0 to {classes - 1}."
            )
    return tensor.long()


def checked_ids(ids: Ids | None, images: int) -> list[str]:
    if ids is None:
        ids = range(images)
    names = [str(id_) for id_ in (ids.tolist() if isinstance(ids, Tensor) else ids)]
    if len(names) != images:
        raise InputError(f"ids must name each of the {images} images; got {len(names)}.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"ids key the random draws, so they must differ; {name!r} is repeated.")
    return names
