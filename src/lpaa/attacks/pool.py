"""The clean images that Admix and L2T mix in. They are fixed before a run, unlike a batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpaa.attacks.inputs import Ids, Labels, check_images, checked_ids, checked_labels
from lpaa.attacks.keys import Keys, sent_to
from lpaa.errors import InputError


class Pool:
    """Images to mix in. With `ids` they are ordered by them, and else as given.

    An image never gets itself and, if there are `labels` and its true class is known, never
    one of that class.
    """

    def __init__(self, images: Tensor, labels: Labels | None = None, ids: Ids | None = None):
        check_images(images)
        order = list(range(len(images)))
        self._ids = self._labels = None
        if ids is not None:
            names = checked_ids(ids, len(images))
            order.sort(key=names.__getitem__)
            self._ids = np.array(names)[order]
        if labels is not None:
            self._labels = checked_labels(labels, len(images), 2**62).cpu().numpy()[order]
        self.images = images.detach()[order]
        self._digests = _digests(self.images)
        labelled = None if self._labels is None else self._labels.tolist()
        self.sha256 = hashlib.sha256(repr((self._digests.tolist(), labelled)).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"<Pool of {len(self.images)} images, sha256 {self.sha256}>"

    def allowed(
        self, needed: int, ids: Sequence[str], classes: Tensor | None, images: Tensor | None = None
    ) -> NDArray[np.bool_]:
        """(images, pool): which partners each image may have. Too few is an error."""
        allowed = np.ones((len(ids), len(self.images)), np.bool_)
        if self._ids is not None:
            allowed &= np.array(ids)[:, None] != self._ids
        if self._labels is not None and classes is not None:
            allowed &= classes.cpu().numpy()[:, None] != self._labels
        if images is not None:
            self.check_shape(images.shape[1:])
            allowed &= _digests(images)[:, None] != self._digests
        for id_, count in zip(ids, allowed.sum(1), strict=True):
            if count < needed:
                raise InputError(
                    f"This attack mixes {needed} images of other classes into each image, and "
                    f"its pool has {count} for image {id_}. Give it more images, or pass pool=."
                )
        return allowed

    def check_shape(self, shape: Sequence[int]) -> None:
        if tuple(self.images.shape[1:]) != tuple(shape):
            raise InputError(
                f"The pool's images have shape {tuple(self.images.shape[1:])}, and the attacked "
                f"ones {tuple(shape)}. Bring them to one size."
            )


@dataclass(frozen=True)
class Partners:
    """A pool, as one chunk's images may use it."""

    pool: Pool
    allowed: NDArray[np.bool_]

    def draw(self, keys: Keys, image: NDArray[np.int64], rank: NDArray[np.int64]) -> Tensor:
        """For each key, the `rank`-th of that image's partners in the key's shuffled order."""
        lots = keys.on_host().uniform(len(self.pool.images)).numpy() + ~self.allowed[image]
        chosen = lots.argsort(1, kind="stable")[np.arange(len(lots)), rank]
        # Many rows share a partner, which is sent to the device once.
        distinct, places = map(torch.from_numpy, np.unique(chosen, return_inverse=True))
        images = self.pool.images[sent_to(self.pool.images.device, distinct)]
        return sent_to(keys.device, images.to(keys.dtype))[sent_to(keys.device, places)]


def _digests(images: Tensor) -> NDArray[np.str_]:
    """Of the nearest 8-bit images, so that the dtype does not matter."""
    levels = ((image * 255).round().byte().cpu().numpy() for image in images)
    return np.array([hashlib.sha256(each.tobytes()).hexdigest() for each in levels])
