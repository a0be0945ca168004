"""What planning needs of each model. It is remembered, so that a finished grid loads none."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lpaa
from lpaa.bench import accuracy
from lpaa.bench.grid.store import Memo
from lpaa.bench.grid.workbench import ModelRef, Workbench, model_key
from lpaa.data.files import key_of
from lpaa.models.specs import Spec


@dataclass(frozen=True)
class Facts:
    ref: ModelRef
    description: dict[str, Any]
    fingerprint: list[float]
    shape: list[int]
    classes: int
    class_names: list[str] | None

    @property
    def name(self) -> str:
        return self.description["name"]

    @property
    def size(self) -> tuple[int, int] | None:
        return tuple(self.description["size"]) if self.description["size"] else None

    @property
    def identity(self) -> dict[str, Any]:
        return self.description | {"fingerprint": self.fingerprint}


class KnownModels:
    """`size` is that at which to look at a model that has none."""

    def __init__(self, bench: Workbench, memo: Memo, size: tuple[int, int]) -> None:
        self._bench, self._memo, self._size = bench, memo, size
        self._facts: dict[Spec | str, Facts] = {}

    def __iter__(self) -> Iterator[Facts]:
        return iter(self._facts.values())

    def has(self, spec: Spec) -> bool:
        return self._bench.holds(spec) or self._memo.recall(self._key(spec)) is not None

    def facts(self, source: Spec | str) -> Facts:
        if source not in self._facts:
            ref = ModelRef(source, self._size)
            known = self._memo.recall(self._key(source)) or self._looked_at(ref)
            self._facts[source] = Facts(replace(ref, key=model_key(known[0])), *known)
        return self._facts[source]

    def _looked_at(self, ref: ModelRef) -> list[Any]:
        model = self._bench.model(ref)
        names = accuracy.class_names(model)
        known = [model.description, model.fingerprint, list(model.shape), model.classes, names]
        if files := getattr(model.model, "files", ()):
            self._memo.note(self._key(ref.source), known, files)
        return known

    def _key(self, source: Spec | str) -> str:
        whole = source.below(Path.cwd()) if isinstance(source, Spec) else source
        return key_of(lpaa.__version__, str(whole), self._size)
