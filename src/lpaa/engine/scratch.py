"""Memory that a thread's layers take turns with. Allocating would give up Python's lock."""

import math
import threading
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._floats = self._bytes.new_empty(2, 0, dtype=torch.float32)
        self._views: dict[Hashable, tuple[Tensor, ...]] = {}

    def tensors(
        self, shape: Sequence[int], strides: Sequence[int], floats: int
    ) -> tuple[Tensor, ...]:
        """Bytes of this shape, and two rows of floats."""
        if (key := (shape, strides, floats)) not in self._views:
            if len(self._bytes) < math.prod(shape):
                self._bytes, self._views = self._bytes.new_empty(math.prod(shape)), {}
            if self._floats.shape[1] < floats:
                self._floats, self._views = self._floats.new_empty(2, floats + -floats % 16), {}
            self._views[key] = self._bytes.as_strided(shape, strides), *self._floats[:, :floats]
        return self._views[key]

    def floats(self, count: int) -> Tensor:
        return self.tensors((0,), (1,), count)[1]


scratch = _Scratch()
