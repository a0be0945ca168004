"""A model's answers on a few clean images, before any long work."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lpaa.bench.predict import predict
from lpaa.bench.statistics import Marks, binomial_tail
from lpaa.data.dataset import Dataset
from lpaa.data.numbering import Numbering
from lpaa.errors import InputError
from lpaa.models.inspected import Inspected

Read = Callable[[Path], Tensor]

FEWEST_TO_REFUSE = 20
_MOST_TRIED = 48


class Trial:
    """A model's answers on a random few of the images.

    Those in use come first, after any with a label in `ahead`.
    """

    def __init__(
        self, data: Dataset, model: Inspected, read: Read, count: int = _MOST_TRIED,
        ahead: Collection[str] = (),
    ) -> None:  # fmt: skip
        matching = tuple(i for i in data.all_items if i.label in ahead) if ahead else ()
        wanted = replace(data, items=matching)
        telling = islice((i for i in wanted.shuffled() if _is_readable(i.path, read)), count)
        items = list(dict.fromkeys([*telling, *data.shuffled()[:count]]))[:count]
        chosen = {item.id for item in items}
        if len(items) < min(count, FEWEST_TO_REFUSE):
            spare = (item for item in data.all_items[: 4 * count] if item.id not in chosen)
            items += islice((i for i in spare if _is_readable(i.path, read)), count - len(items))
        self.data, self.model, self.read = replace(data, items=tuple(items)), model, read

    @cached_property
    def predicted(self) -> NDArray[np.int64]:
        return self.predicted_by(self.model)

    def predicted_by(self, model: Inspected) -> NDArray[np.int64]:
        return predict(model, [item.path for item in self.data], self.read).classes

    def right(self, way: Numbering, shift: int = 0) -> Marks:
        return self.predicted == self.data.numbered(way).labels.numpy() + shift

    def is_surely_better(self, first: Marks, second: Marks) -> bool:
        """Far above both chance and `second`."""
        wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
        luck = binomial_tail(int(first.sum()), len(first), 1 / self.model.classes)
        is_sure = luck < 1e-4 and first.mean() >= 0.5
        return bool(is_sure and wins >= max(3 * losses + 2, len(first) / 8))


def _is_readable(path: Path, read: Read) -> bool:
    try:
        read(path)
    except InputError:
        return False
    return True
