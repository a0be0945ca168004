"""What planning needs of each model. It is remembered, so that a finished grid loads none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import lpaa
from lpaa.bench import accuracy
from lpaa.bench.grid.store import Memo
from lpaa.bench.grid.workbench import ModelRef, Workbench, model_key
from lpaa.data.dataset import Dataset
from lpaa.data.files import key_of
from lpaa.data.images import Reader
from lpaa.data.numbering import Numbering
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


class Planner:
    """Looks at models and checks them, once for each state of their files."""

    def __init__(self, bench: Workbench, memo: Memo) -> None:
        self.bench, self._memo = bench, memo

    def is_known(self, spec: Spec, size: tuple[int, int]) -> bool:
        return self.bench.holds(spec) or self._memo.recall(_memo_key(spec, size)) is not None

    def facts(self, source: Spec | str, size: tuple[int, int]) -> Facts:
        ref, key = ModelRef(source, size), _memo_key(source, size)
        if (known := self._memo.recall(key)) is None:
            model = self.bench.model(ref)
            names = accuracy.class_names(model)
            known = [model.description, model.fingerprint, list(model.shape), model.classes, names]
            if files := getattr(model.model, "files", ()):
                self._memo.note(key, known, files)
        return Facts(replace(ref, key=model_key(known[0])), *known)

    def once(self, check: Callable[[], Any], *facts: Any) -> Any:
        """The result of a check that has passed on the same facts, or else of running it."""
        if (found := self._memo.recall(key := key_of(lpaa.__version__, *facts))) is None:
            self._memo.note(key, found := [check()])
        return found[0]

    def settled(
        self, data: Dataset, data_key: str, model: Facts, read: Reader, force: bool
    ) -> Dataset:
        def check() -> dict[str, Any]:
            (inspected,) = self.bench.use((model.ref,))
            return vars(accuracy.settled(data, inspected, read, force=force).numbering)

        if not data.is_labelled:
            return data
        ways = [vars(way) for way in data.numberings]
        found = self.once(check, data_key, ways, data.stated, model.ref.key, vars(read), force)
        return data.numbered(Numbering(**found))


def _memo_key(source: Spec | str, size: tuple[int, int]) -> str:
    return key_of(lpaa.__version__, str(source), size)
