"""Keep what was built for a model for as long as that model lives and stays the same."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import held_by, modules_of, tensors_hash
from lpaa.engine.library_code import hooks_of, is_library_code
from lpaa.engine.steadiness import Witness

PROGRAMS_KEPT = 4
"""Each holds its own weights and, on a GPU, its working memory."""

_NUMBERS = {int, float, np.int64, np.float32, np.float64}


@dataclass(eq=False)
class Use:
    """What is known of the models under one objective, at images of one shape."""

    witness: Witness | None
    """If a user's code is among them."""
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """The models' own, at the probe images."""


@dataclass(frozen=True)
class Cache:
    fingerprint: Hashable
    is_library_code: bool
    programs: OrderedDict[tuple[Use, Hashable], Any] = field(default_factory=OrderedDict)
    """Least recently used first. A program that could not be built is its reason, as text."""
    _uses: dict[Hashable, Use] = field(default_factory=dict)

    def witness_of(self, purpose: Hashable) -> Witness | None:
        return self._uses[purpose].witness if purpose in self._uses else None

    def use(self, purpose: Hashable, witness: Witness | None) -> Use:
        """A new one for a new witness, so that no program of the old is found again."""
        built = {use for use, _ in self.programs}
        for key, use in list(self._uses.items()):
            if use not in built or (key == purpose and use.witness is not witness):
                del self._uses[key]
        return self._uses.setdefault(purpose, Use(witness))


_caches: WeakKeyDictionary[nn.Module, Cache] = WeakKeyDictionary()


def cache_for(models: Sequence[nn.Module], logits: Sequence[Tensor]) -> Cache:
    """`logits` are the models' answers to a probe image, which show changes outside the weights."""
    is_trusted, owner = all(map(is_library_code, models)), models[0]
    modules = list(map(modules_of, models))  # a quick GPU waits for each such walk, at every call
    settings = map(_numbers_in if is_trusted else _hash_of_settings, modules)
    fresh = Cache((*map(_fingerprint, modules, logits), *settings), is_trusted)
    if not isinstance(owner, Hashable):
        return fresh
    if owner not in _caches or _caches[owner].fingerprint != fresh.fingerprint:
        _caches[owner] = fresh
    return _caches[owner]


def forget(model: nn.Module) -> None:
    """Free what was built for this model."""
    _caches.pop(model, None)


def _fingerprint(modules: Sequence[nn.Module], logits: Tensor) -> Hashable:
    # Version counters would be cheaper, but miss writes through `.data`.
    structure: list[int] = []
    tensors: list[Any] = []
    for module in modules:
        structure += id(module), *chain(*hooks_of(module))
        tensors += filter(_has_norm, (*module._parameters.values(), *module._buffers.values()))
    norms: list[float] = []
    with torch.no_grad():
        for _, together in groupby(tensors, key=attrgetter("device")):  # `cuda()` misses lists
            norms += torch.stack(torch._foreach_norm([*together])).tolist()
    versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
    return tuple(structure), tuple(versions), tuple(norms), tuple(logits.flatten().tolist())


def _has_norm(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.layout is not torch.strided:
        return False
    return tensor.is_floating_point() and tensor.numel() > 0


def _numbers_in(modules: Sequence[nn.Module]) -> Hashable:
    """A library's thresholds, which a probe image may not reach."""
    attributes = (each for module in modules for each in vars(module).values())
    return tuple(each for each in attributes if type(each) in _NUMBERS)


def _hash_of_settings(modules: Sequence[nn.Module]) -> Hashable:
    """A user's masks and thresholds. Their numbers may be counters, so a witness has those."""
    buffers = (each for module in modules for each in module._buffers.values())
    return tensors_hash(*filter(_has_plain_values, (*buffers, *held_by(modules))))


def _has_plain_values(each: object) -> bool:
    is_strided = isinstance(each, Tensor) and each.layout is torch.strided
    return is_strided and not (each.is_meta or each.is_nested)  # type: ignore[attr-defined]
