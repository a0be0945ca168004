"""What a source hands over: a network, and what it knows about that network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lpaa.engine.halves import Halves


def is_channels_last(shape: Sequence[int | None]) -> bool:
    """Of a file's input, without its batch axis."""
    return shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)


@dataclass(frozen=True)
class Loaded:
    network: nn.Module
    size: Any = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    files: Sequence[Path] = ()
    bgr: bool = False
    background: bool = False
    class_names: Sequence[str] | None = None
    source_sha256: str | None = None
    published: bool = False
    """Whether its preprocessing came with its weights."""
    halves: Halves = frozenset()
    takes_bytes: bool = False
