"""How a model is named: its source, then what cannot be read from it.

resnet18,checkpoint=birds.pt,size=128,mean=0.5,std=0.5
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from lpaa.errors import InputError, require_count, require_known, require_number, require_switch
from lpaa.values import parse_value, split_assignments

LARGEST_SIDE = 4096
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Spec:
    source: str
    checkpoint: str | None = None
    size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool | None = None
    background: bool | None = None
    name: str | None = None
    key: str | None = None

    @classmethod
    def parse(cls, text: str, **settings: Any) -> Self:
        source, *assignments = split_assignments(text)
        for assignment in assignments:
            name, _, value = (part.strip() for part in assignment.partition("="))
            if name in settings:
                raise InputError(f"{name} is given twice for {source}. Give it once.")
            settings[name] = value
        require_known("A model", settings, _READERS)
        stated = {name: _READERS[name](name, v) for name, v in settings.items() if v is not None}
        return cls(source.strip(), **stated)

    def __str__(self) -> str:
        stated = [(each.name, getattr(self, each.name)) for each in fields(self)[1:]]
        return ",".join([self.source, *(f"{k}={_text(k, v)}" for k, v in stated if v is not None)])

    @property
    def kind(self) -> str:
        prefix, colon, _ = self.source.partition(":")
        if colon and prefix in ("timm", "torchvision", "hf"):
            return prefix
        if re.search(r"\.py:[\w.]+$", self.source):
            return "function"
        suffix = Path(self.source).suffix.lower()
        return suffix[1:] if suffix in (".pt2", ".onnx") else "timm"

    @property
    def reference(self) -> str:
        """The source without its prefix."""
        return self.source.removeprefix(f"{self.kind}:")

    def below(self, folder: Path) -> Self:
        """With its relative paths taken from `folder`, under the name that it has now."""
        if folder == Path():
            return self
        source, checkpoint = self.source, self.checkpoint
        if self.kind in ("function", "pt2", "onnx"):
            source = str(folder / Path(source).expanduser())
        elif self.kind == "hf" and (folder / self.reference).is_dir():
            source = f"hf:{folder / self.reference}"
        if checkpoint:
            checkpoint = str(folder / Path(checkpoint).expanduser())
        moved = replace(self, source=source, checkpoint=checkpoint)
        return self if moved == self else replace(moved, name=self.name or str(self))


def parse_size(name: str, value: Any) -> tuple[int, int]:
    """N, or height and width as `HxW` or a pair."""
    if isinstance(value, str):
        value = parse_value(re.sub("[x×]", ",", value))
    sides = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise InputError(f"{name} is N, or HEIGHTxWIDTH such as 224x320; got {value!r}.")
    for side in sides:
        require_count(name, side, most=LARGEST_SIDE)
    return int(sides[0]), int(sides[1])


def _per_channel(name: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        value = IMAGENET[name] if value.lower() == "imagenet" else parse_value(value.strip("()[]"))
    value = value.tolist() if hasattr(value, "tolist") else value
    values: Sequence[Any] = value if isinstance(value, tuple | list) else [value]
    for each in values:
        require_number(name, each, least=1e-6 if name == "std" else -1)
        if each > 1.5:
            raise InputError(f"{name} is for images in [0, 1]. For {each:g}, write {each:g}/255.")
    return tuple(map(float, values))


def _switch(name: str, value: Any) -> bool:
    value = parse_value(value) if isinstance(value, str) else value
    require_switch(name, value)
    return value


def _as_text(name: str, value: Any) -> str:
    return str(value)


def _text(name: str, value: Any) -> str:
    if value == IMAGENET.get(name):
        return "imagenet"
    if name == "size":
        return str(value[0]) if value[0] == value[1] else f"{value[0]}x{value[1]}"
    if isinstance(value, tuple):
        return ",".join(f"{each:.9g}" for each in value)
    return str(value).lower() if isinstance(value, bool) else value


_READERS: dict[str, Any] = {
    "checkpoint": _as_text,
    "key": _as_text,
    "size": parse_size,
    "mean": _per_channel,
    "std": _per_channel,
    "bgr": _switch,
    "background": _switch,
    "name": _as_text,
}
