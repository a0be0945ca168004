"""Keep what was built for a model for as long as that model lives and stays the same."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lpaa.engine.library_code import hooks_of, is_library_code


@dataclass(frozen=True)
class Cache:
    fingerprint: Hashable
    programs: OrderedDict[Hashable, Any] = field(default_factory=OrderedDict)
    """Least recently used first. A program that could not be built is its reason, as text."""
    gradients: dict[Hashable, dict[int, Tensor]] = field(default_factory=dict)
    """The models' own, at the probe images."""
    witnesses: dict[Hashable, Tensor] = field(default_factory=dict)
    """One such gradient for each use of a user's code, from before its programs were built."""

    def keep_if_same(self, use: Hashable, witness: Tensor) -> None:
        """A user's code can change a backward pass, and leave no sign in weights or logits."""
        if self.witnesses.get(use, witness) is not witness:
            self.programs.clear()
            self.gradients.clear()
        self.witnesses[use] = witness


_caches: WeakKeyDictionary[nn.Module, Cache] = WeakKeyDictionary()


def cache_for(models: Sequence[nn.Module], logits: Sequence[Tensor]) -> Cache:
    """`logits` are the models' answers to a probe image, which show changes outside the weights."""
    fresh, owner = Cache(tuple(map(_fingerprint, models, logits))), models[0]
    if not isinstance(owner, Hashable):
        return fresh
    if owner not in _caches or _caches[owner].fingerprint != fresh.fingerprint:
        _caches[owner] = fresh
    return _caches[owner]


def forget(model: nn.Module) -> None:
    """Free what was built for this model."""
    _caches.pop(model, None)


def _fingerprint(model: nn.Module, logits: Tensor) -> Hashable:
    # Version counters would be cheaper, but miss writes through `.data`.
    structure: list[int] = [is_library_code(model)]
    tensors: list[Any] = []
    for module in model.modules():  # once: a quick GPU waits for this at every call
        structure += id(module), *chain(*hooks_of(module))
        tensors += filter(_has_norm, (*module._parameters.values(), *module._buffers.values()))
    with torch.no_grad():
        norms = torch.stack(torch._foreach_norm(tensors)).tolist() if tensors else []
    versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
    return tuple(structure), tuple(versions), tuple(norms), tuple(logits.flatten().tolist())


def _has_norm(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.layout is not torch.strided:
        return False
    return tensor.is_floating_point() and tensor.numel() > 0
