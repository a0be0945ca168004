"""Keyed randomness: a draw depends on its key alone, never on a batch, device or generator."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpaa.engine.cuda import elementwise
from lpaa.engine.jit import Index, Integers, row_kernel
from lpaa.engine.paths import is_x86

# SplitMix64 (Steele, Lea and Flood, 2014), as signed integers because PyTorch has no others.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None))


def _mix[Words: (Tensor, NDArray[np.int64], Index)](words: Words) -> Words:
    """SplitMix64's finaliser, in place."""
    for shift, factor in _ROUNDS:
        high = words >> shift
        high &= (1 << (64 - shift)) - 1  # undo the sign extension
        words ^= high
        if factor:
            words *= factor
    return words


def _words(states: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
    """Each state's first words.

    The finaliser is many passes over memory, unless it is one kernel or stays in a cache.
    """
    starts = sent_to(device, torch.from_numpy(states))[..., None]
    if device.type == "cpu" and is_x86():
        words = starts.new_empty(*states.shape, count)
        _fill(states.size, count, starts, words)
        return words
    counters = torch.arange(1, count + 1, device=device) * _INCREMENT
    if device.type != "cuda":
        words = starts + counters
        for part in words.view(-1).split(2**17) if words.is_cpu else [words]:
            _mix(part)
        return words
    rounds = "".join(f"w ^= w >> {shift}; w *= {factor or 1}; " for shift, factor in _ROUNDS)
    mixed_sum = elementwise(f"unsigned long long w = x; w += y; {rounds}return w;", "xy")
    return mixed_sum(starts, counters)


@row_kernel
def _fill(row: Index, count: Index, states: Integers, words: Integers) -> None:
    state = states[row]
    for number in count:
        words[row * count + number] = _mix(state + (number + 1) * _INCREMENT)


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        # From ordinary memory, a large copy would wait for all the GPU's work so far.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _hash(*parts: object) -> int:
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(frozen=True)
class Keys:
    """An array of keys. Each draw has that array's shape, followed by the shape asked for.

    A key gives the same numbers every time. Derive another with `at` for another purpose.
    """

    states: NDArray[np.int64]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def for_images(cls, seed: int, ids: Sequence[object], like: Tensor) -> Self:
        return cls(np.array([_hash(seed, id_) for id_ in ids], np.int64), like.device, like.dtype)

    def at(self, *purpose: object) -> Self:
        return replace(self, states=_mix(self.states ^ _hash(*purpose)))

    def each(self, indices: NDArray[np.int64]) -> Self:
        """Child keys by number. The indices broadcast against the keys."""
        return replace(self, states=_mix(self.states + (indices + 1) * _INCREMENT))

    def __getitem__(self, index: Any) -> Self:
        return replace(self, states=self.states[index])

    def flatten(self) -> Self:
        return replace(self, states=self.states.reshape(-1))

    def on_host(self) -> Self:
        """The same keys, drawing float64 on the CPU: for choices that steer Python code."""
        return replace(self, device=torch.device("cpu"), dtype=torch.float64)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform on [0, 1), in steps of 2**-24, so that float32 and float64 draws are equal."""
        return self._around(0.5, 2**-24, shape)

    def symmetric(self, *shape: int) -> Tensor:
        """Uniform on (-1, 1)."""
        return self._around(2**-24, 2**-23, shape)

    def normal(self, *shape: int) -> Tensor:
        return self.symmetric(*shape).erfinv_().mul_(math.sqrt(2))

    def integers(self, count: int, *shape: int) -> NDArray[np.int64]:
        """Uniform on 0 to count - 1, on the host."""
        return (self.on_host().uniform(*shape) * count).long().numpy()

    def permutation(self, count: int) -> NDArray[np.int64]:
        """A shuffle of 0 to count - 1, on the host."""
        return self.on_host().uniform(count).numpy().argsort(kind="stable")

    def bernoulli(self, probability: float, *shape: int) -> Tensor:
        """True with this probability, rounded to a multiple of 2**-16."""
        outcomes = round(probability * 2**16)
        if outcomes == 0:
            return torch.zeros(self.states.shape + shape, dtype=torch.bool, device=self.device)
        return self._integers(shape, torch.int16) <= outcomes - 2**15 - 1

    def _around(self, middle: float, step: float, shape: tuple[int, ...]) -> Tensor:
        """Up to 2**23 steps to either side."""
        steps = self._integers(shape, torch.int32)
        steps >>= 8
        return steps.new_full((), middle, dtype=self.dtype).add(steps, alpha=step)

    def _integers(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        words = math.ceil(count * dtype.itemsize / 8)
        drawn = _words(np.asarray(self.states, order="C"), words, self.device)
        return drawn.view(dtype)[..., :count].reshape(self.states.shape + shape)
