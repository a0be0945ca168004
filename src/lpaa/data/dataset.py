"""Images on disk. A data set holds paths and labels; pixels are read when needed.

PyTorch is imported only for tensors, since that takes longer than indexing ImageNet.
"""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from lpaa.data.numbering import Numbering
from lpaa.errors import InputError, require_count

if TYPE_CHECKING:
    from torch import Tensor


class Item(NamedTuple):
    id: str
    """Its path below the image folder, without the extension."""
    file: str
    label: str | None = None
    """As it is written. The data set's numbering makes it a class."""
    target: str | None = None
    """The label that a targeted attack aims for."""
    line: int | None = None

    @property
    def path(self) -> Path:
        return Path(self.file)


@dataclass(frozen=True, repr=False)
class Dataset:
    items: tuple[Item, ...]
    all_items: tuple[Item, ...]
    """The source's, whichever of them have been chosen."""
    source: Path
    """The label file or, without one, the folder."""
    layout: str
    numberings: tuple[Numbering, ...]
    """Each way to read the labels that the files allow, likeliest first. None if unlabelled."""
    stated: bool = False
    """Whether the user chose the numbering."""
    is_settled: bool = False
    """Whether a model's answers chose it, so that later models must share it."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} images from {self.source}>"

    def __getitem__(self, index: slice) -> Self:
        if not isinstance(index, slice):
            raise InputError(f"A data set takes a slice, such as data[:4]; got {index!r}.")
        return replace(self, items=self.items[index])

    @property
    def ids(self) -> list[str]:
        return [item.id for item in self]

    @property
    def is_labelled(self) -> bool:
        return bool(self.numberings)

    @property
    def numbering(self) -> Numbering:
        if not self.numberings:
            raise InputError(f"{self.source} has no labels. Use model(images).argmax(1) for them.")
        first, *others = self.numberings
        numbers = next((each for each in others if each.base is not None), first)
        if first.base is None and numbers.classes != first.classes:
            raise InputError(
                f"The folders of {self.source} may be the classes themselves, or be numbered in "
                'text order. Load them with label_base=0 or with classes="sorted".'
            )
        return first

    @property
    def labels(self) -> "Tensor":
        """Classes, counted from 0 whatever the files do."""
        import torch

        classes = self.numbering.classes
        return torch.tensor(
            [classes[item.label] for item in self if item.label is not None], device="cpu"
        )

    @property
    def targets(self) -> "Tensor":
        self.require_targets()
        return replace(self, items=tuple(i._replace(label=i.target) for i in self)).labels

    def classes_of(self, item: Item) -> tuple[int | None, int | None]:
        """Its true class and its wanted one."""
        if item.label is None:
            return None, None
        classes = self.numbering.classes
        return classes[item.label], None if item.target is None else classes[item.target]

    def require_targets(self) -> None:
        for item in self:
            if item.target is None:
                raise InputError(
                    f"A targeted attack needs a wanted class per image, and {self.place_of(item)} "
                    "has none. Give it in a label file's targeted_label column."
                )

    def place_of(self, item: Item) -> str:
        return f"{self.source}, line {item.line}" if item.line else item.file

    def summary(self) -> str:
        """Which labels are in use, and how they are read."""
        name = self.source.absolute().name
        if not self.is_labelled:
            return f"{name} has no labels, so each model's own clean predictions stand in"
        return f"Classes of {name} are {self.numbering}"

    def images(self, size: int = 224, fit: str = "crop", channels: int = 3) -> "Tensor":
        """Read every image into one (N, channels, size, size) tensor in [0, 1]."""
        import torch

        from lpaa.data.images import Reader

        require_count("size", size)
        return torch.stack([Reader((size, size), fit, channels)(item.path) for item in self]) / 255

    def shuffled(self, seed: int = 0) -> Self:
        def rank(item: Item) -> bytes:
            return hashlib.sha256(f"{seed}/{item.id}".encode(errors="surrogateescape")).digest()

        return replace(self, items=tuple(sorted(self, key=rank)))

    def sample(self, count: int, seed: int = 0) -> Self:
        """A seeded choice, in the file's order. A larger count includes a smaller one's images."""
        require_count("sample", count)
        return self.only(set(self.shuffled(seed)[:count].ids))

    def whole(self) -> Self:
        return replace(self, items=self.all_items)

    def only(self, ids: Collection[str]) -> Self:
        return replace(self, items=tuple(item for item in self if item.id in ids))

    def portable(self) -> Self:
        """These images alone, for a process that has another working folder."""
        items = tuple(item._replace(file=str(item.path.absolute())) for item in self)
        return replace(self, items=items, all_items=items)

    def numbered(self, numbering: Numbering) -> Self:
        return replace(self, numberings=(numbering,), is_settled=True)
