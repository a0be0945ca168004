"""A grid's images and models, each looked at once and checked against the others."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lpaa.bench import accuracy, preflight
from lpaa.bench.grid.models import Facts, KnownModels
from lpaa.bench.grid.store import Store
from lpaa.bench.grid.workbench import Workbench
from lpaa.data.dataset import Dataset
from lpaa.data.files import key_of, require_outside
from lpaa.data.images import Reader, image_size
from lpaa.data.numbering import Numbering
from lpaa.errors import InputError
from lpaa.models.identity import require_same_answers
from lpaa.models.inspected import require_same_classes
from lpaa.models.loading import resolve
from lpaa.models.specs import Spec, parse_size


class Inputs:
    """`channels` overrides the surrogates' own, for an audit of a grey model."""

    def __init__(
        self,
        data: Dataset,
        store: Store,
        bench: Workbench,
        *,
        size: preflight.Size,
        fit: str,
        force: bool,
        channels: int | None = None,
    ) -> None:
        preflight.check_present(data)
        require_outside(store.path, (item.path for item in data), "the images")
        self.data, self.store, self.bench = data, store, bench
        self._size, self._fit, self._force, self._channels = size, fit, force, channels
        self.files = [str(item.path.absolute()) for item in data]
        self.hashes = list(map(store.memo.file_hash, self.files))
        self._key = key_of([(item.id, item.label, item.target) for item in data], self.hashes)
        store.memo.once(lambda: preflight.check_readable(map(Path, self.files)), self._key)
        is_fixed = size not in (None, "native")
        usual_size = parse_size("size", size) if is_fixed else image_size(data.items[0].path)
        self.models = KnownModels(bench, store.memo, usual_size)

    def load(self, specs: Sequence[Spec]) -> None:
        """Name every model that cannot be had, and check all the names before loading any."""
        _for_each(resolve, [spec for spec in specs if not self.models.has(spec)])
        _for_each(self.models.facts, specs)
        for model in self.models:
            require_same_answers(
                model.name, self.store.fingerprint(str(model.ref.key)), model.fingerprint
            )

    def reader(self, specs: Sequence[Spec]) -> Reader:
        """How images are read for this surrogate or ensemble."""
        models = list(map(self.models.facts, specs))
        preflight.check_ensemble(models)
        own = next(filter(None, (model.size for model in models)), None)
        size = self.store.memo.once(
            lambda: preflight.attacked_size(self._size, own, models[0].name, self.data),
            self._key, self._size, own,
        )  # fmt: skip
        return Reader(size and tuple(size), self._fit, self._channels or models[0].shape[0])

    def check_labels(self, model: Facts, first: Facts, read: Reader) -> None:
        """The first model to be checked settles how the labels are read."""
        if not (data := self.data).is_labelled:
            return
        require_same_classes(model.name, model.classes, first.classes, first.name)

        def check() -> dict[str, object]:
            (inspected,) = self.bench.use((model.ref,))
            return vars(accuracy.settled(data, inspected, read, force=self._force).numbering)

        ways = [vars(way) for way in data.numberings]
        facts = ways, data.stated, data.is_settled, vars(read), self._force
        self.data = data.numbered(
            Numbering(**self.store.memo.once(check, self._key, model.ref.key, *facts))
        )


def _for_each(step: Callable[[Spec], object], specs: Iterable[Spec]) -> None:
    refusals = []
    for spec in dict.fromkeys(specs):
        try:
            step(spec)
        except InputError as error:
            refusals.append(str(error))
    if refusals:
        raise InputError("\n".join(refusals))
