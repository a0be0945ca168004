"""Keep what was built for a model for as long as that model lives and stays the same."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import tensors_of

_built: WeakKeyDictionary[nn.Module, tuple[Hashable, OrderedDict[Hashable, Any]]]
_built = WeakKeyDictionary()


def cache_for(models: Sequence[nn.Module], logits: Sequence[Tensor]) -> OrderedDict[Hashable, Any]:
    """`logits` are the models' answers to a probe image, which show changes outside the weights."""
    fingerprint = tuple(map(_fingerprint, models, logits))
    if not isinstance(models[0], Hashable):
        return OrderedDict()
    if models[0] not in _built or _built[models[0]][0] != fingerprint:
        _built[models[0]] = fingerprint, OrderedDict()
    return _built[models[0]][1]


def _fingerprint(model: nn.Module, logits: Tensor) -> Hashable:
    # Version counters would be cheaper, but miss writes through `.data`.
    tensors = [t.detach() for t in tensors_of(model) if t.is_floating_point() and t.numel()]
    norms = torch.stack(torch._foreach_norm(tensors)).tolist() if tensors else []
    structure = [
        (id(module), *module._forward_hooks, *module._forward_pre_hooks)
        + (*module._backward_hooks, *module._backward_pre_hooks)
        for module in model.modules()
    ]
    versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
    return tuple(structure), tuple(versions), tuple(norms), tuple(logits.flatten().tolist())
