"""The models of one process. Each is loaded once, and waits on the CPU between its uses."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lpaa.attacks.pool import Pool
from lpaa.bench.job import pool_of
from lpaa.bench.settings import nameless
from lpaa.data.dataset import Dataset
from lpaa.data.files import key_of
from lpaa.data.images import Reader
from lpaa.defenses import Defense
from lpaa.defenses.registry import get_defense
from lpaa.engine.cache import forget
from lpaa.errors import InputError
from lpaa.models.devices import on_device
from lpaa.models.inspected import Inspected
from lpaa.models.loading import load_model
from lpaa.models.specs import Spec


@dataclass(frozen=True)
class ModelRef:
    """How any process gets a model, and knows that it got the planned one."""

    source: Spec | str
    """Or the name of a defence that has a classifier of its own."""
    size: tuple[int, int]
    """At which to look at it, if it has none."""
    key: str | None = None


def model_key(description: dict[str, Any]) -> str:
    return key_of(nameless(description))


class Workbench:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.advance: Callable[[int], None] | None = None
        self._kept: dict[Hashable, Any] = {}
        self._in_use: Hashable = None
        self._uses = ExitStack()
        weakref.finalize(self, self._uses.close)  # a worker's would outlive Python's imports

    def kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def holds(self, spec: Spec) -> bool:
        return spec in self._kept

    def defense(self, text: str) -> Defense:
        return self.kept(("defense", text), lambda: get_defense(text))

    def pool(self, sample: Dataset, read: Reader) -> Pool:
        return self.kept((read, sample.items), lambda: pool_of(sample, read))

    def model(self, ref: ModelRef) -> Inspected:
        def load() -> nn.Module | None:
            source = ref.source
            return (
                load_model(source)
                if isinstance(source, Spec)
                else self.defense(source).own_classifier
            )

        def inspect() -> Inspected:
            self.release()
            with on_device(module, self.device):
                return Inspected(module, ref.size)

        module = self.kept(ref.source, load)
        model = self.kept((ref.source, module.size or ref.size), inspect)
        if ref.key not in (None, model_key(model.description)):
            raise InputError(
                f"{model.name} is not the model that it was when the work was planned. Run again. "
                "Its files must be the same on every machine, and its weights must not be random."
            )
        return model

    def use(self, refs: Sequence[ModelRef], *, images: int = 0) -> list[Inspected]:
        """On the device, until others are asked for. `images` is how many each will score."""
        models = [self.model(ref) for ref in refs]
        if self._in_use != (refs, images):
            self.release()
            for model in models:
                self._uses.enter_context(on_device(model, self.device))
                self._uses.enter_context(model.tuned_for(images))
                if self.device.type != "cpu":  # its graphs hold the GPU's memory
                    self._uses.callback(forget, model.model)
            self._in_use = refs, images
        return models

    def release(self) -> None:
        self._in_use = None
        self._uses.close()
