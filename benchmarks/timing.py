"""Clocks that wait for the GPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from lpaa.engine.engine import Engine


def seconds(function: Callable[[], Any]) -> float:
    _wait()
    started = time.perf_counter()
    function()
    _wait()
    return time.perf_counter() - started


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def model_clock(device: torch.device) -> Iterator[Callable[[], float]]:
    """Yield a function that gives the seconds spent in the surrogate so far."""
    spans, evaluate = [], Engine.evaluate

    def now() -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def timed(*args: Any) -> Any:
        start, result = now(), evaluate(*args)
        spans.append((start, now()))
        return result

    def total() -> float:
        if device.type != "cuda":
            return sum(end - start for start, end in spans)
        _wait()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000

    with patch.object(Engine, "evaluate", timed):
        yield total
