"""Clocks that wait for the GPU."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from lpaa.bench import predict
from lpaa.engine import engine
from lpaa.engine.engine import Engine
from lpaa.engine.workers import Workers, worker_count
from lpaa.models import inspected


def seconds(function: Callable[[], Any]) -> float:
    _wait()
    started = time.perf_counter()
    function()
    _wait()
    return time.perf_counter() - started


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def share_outside_model(
    function: Callable[[], Any], device: torch.device, *, checks: bool = False
) -> float:
    with model_clock(device, checks=checks) as in_model:
        whole = seconds(function)
        return round(1 - in_model() / whole, 3)


@contextmanager
def model_clock(device: torch.device, *, checks: bool = False) -> Iterator[Callable[[], float]]:
    """Yield a function that gives the seconds spent in the surrogate so far.

    With `checks`, that includes its passes in the checks before a run. While the cores work
    apart, what each does outside the surrogate counts against it, over their number.
    """
    spans, places, cores = [], [], worker_count()
    if checks:
        places += [(Engine, "exact_gradient"), (predict, "logits_for")]
        places += [(engine, "probe"), (inspected, "probe")]

    def now() -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def clocked(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start, result = now(), function(*args)
            is_alone = threading.current_thread() is threading.main_thread()
            spans.append((start, now(), sign if is_alone else sign / cores))
            return result

        return timed

    def checked_apart(running: Engine, *args: Any) -> Any:
        # The check that the model has not changed would wait for the first gradient.
        if running._path:
            running._kept  # noqa: B018
        return evaluate(running, *args)

    def apart(workers: Workers, work: Any, items: Any, fold: Any, meanwhile: Any) -> None:
        on_cores(workers, clocked(work, -1), items, clocked(fold, -1), meanwhile)

    def total() -> float:
        if device.type != "cuda":
            return sum((end - start) * weight for start, end, weight in spans)
        _wait()
        return sum(start.elapsed_time(end) for start, end, _ in spans) / 1000

    on_cores, evaluate = clocked(Workers.fold), clocked(Engine.evaluate)
    with ExitStack() as stack:
        stack.enter_context(patch.object(Workers, "fold", apart))
        stack.enter_context(patch.object(Engine, "evaluate", checked_apart))
        for owner, name in places:
            stack.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        yield total
