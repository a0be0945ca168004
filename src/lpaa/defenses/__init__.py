"""Defences, which stand in front of a target. The attack never sees them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, ClassVar

from torch import Tensor, nn

from lpaa.engine.layouts import in_usual_layout
from lpaa.engine.outputs import logits_of


def is_plain(setting: object) -> bool:
    """Whether its text tells it from any other."""
    if isinstance(setting, tuple | list | dict):
        return all(map(is_plain, setting.values() if isinstance(setting, dict) else setting))
    return isinstance(setting, Number | str | PurePath | Enum | None)


class Defense(ABC):
    """As a frozen dataclass, its fields are its settings."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    summary: ClassVar[str]
    paper: ClassVar[str]

    @abstractmethod
    def __call__(self, images: Tensor, ids: Sequence[str]) -> Tensor:
        """Change (N, C, H, W) images in [0, 1]. Their ids key any random draws."""

    def logits(self, model: nn.Module, images: Tensor, ids: Sequence[str]) -> Tensor:
        return logits_of(model(in_usual_layout(self(images, ids))))

    @property
    def passes(self) -> int:
        """Of the target, per image."""
        return 1

    @property
    def own_classifier(self) -> nn.Module | None:
        """If it has one, the defence is scored with that, and not in front of each target."""
        return None

    @property
    def label(self) -> str:
        """Its name, with the plain settings that differ from the defaults."""
        changed = [
            f"{field.name}={value}"
            for field in fields(self)
            if is_plain(value := getattr(self, field.name)) and value != field.default
        ]
        return f"{self.name}:{','.join(changed)}" if changed else self.name
