"""A program holds what a user's code did once. That code may since have changed, or be random."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from lpaa.engine.callers_model import held_by, modules_of
from lpaa.engine.calls import operation_name
from lpaa.engine.state import must_surface, uncompiled
from lpaa.engine.surrogate import Unsupported
from lpaa.errors import first_line

_TOLERANCE = 0.005  # of a result's length, since a GPU adds in no fixed order
_GENERATORS = np.random.Generator, np.random.RandomState
_UNUSED = random.Random(0)


class Unsteady(Unsupported):
    """No fast path can stand in for this model."""


class Witness(NamedTuple):
    """One run of a user's code."""

    result: Tensor
    calls: str
    """Its operations and their numbers, which show a threshold that this run did not reach."""

    def repeats(self, other: "Witness") -> bool:
        return self.calls == other.calls and not _differ(self.result, other.result)


def steady_witness(
    run: Callable[[], Tensor], models: Sequence[nn.Module], earlier: Witness | None = None
) -> Witness:
    """What a run of these models gives every time. That is `earlier` itself, if it still holds."""

    def watched() -> tuple[Witness, bool]:
        """Also whether it drew a number, since a rare draw may show in no result."""
        before = _numpy_states(models)
        try:
            with uncompiled(), _Calls() as calls, _python_draws() as draws:
                result = run()
        except Exception as error:  # it may still run as it is
            if must_surface(error):
                raise
            raise Unsteady(first_line(error)) from error
        return Witness(result, repr(calls.seen)), bool(draws) or _numpy_states(models) != before

    first, has_drawn = watched()
    if earlier and first.repeats(earlier) and not has_drawn:
        return earlier
    second, has_drawn_again = watched()  # once may have been an import, or another thread
    if (has_drawn and has_drawn_again) or _differ(first.result, second.result):
        raise Unsteady("it draws random numbers, or varies from call to call")
    return earlier if earlier and second.repeats(earlier) else second


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.seen.append(operation_name(func))
        map_aggregate((args, kwargs), lambda x: isinstance(x, Number) and self.seen.append(x))
        return func(*args, **kwargs)


def _differ(first: Tensor, second: Tensor) -> bool:
    first, second = (each.cpu().nan_to_num().double() for each in (first, second))
    return bool((first - second).norm() > _TOLERANCE * first.norm())


@contextmanager
def _python_draws() -> Iterator[list[object]]:
    """This thread's. The generator's state would show a Dask worker's other threads too."""
    draws, state = list[object](), random.getstate()

    def watch(_: object, event: str, function: object) -> None:
        if event == "c_call" and isinstance(getattr(function, "__self__", None), random.Random):
            draws.append(function)

    is_free = sys.getprofile() is None  # a profiler could not be put back
    try:
        if is_free:
            sys.setprofile(watch)
        _UNUSED.random()  # at a debugger's prompt, nothing is seen
        is_seen = bool(draws)
        draws.clear()
        yield draws
    finally:
        if is_free:
            sys.setprofile(None)
    if not is_seen and random.getstate() != state:
        draws.append(random)


def _numpy_states(models: Sequence[nn.Module]) -> bytes:
    """PyTorch's draws need no watching, since a trace refuses them."""
    held = [each for each in held_by(modules_of(*models)) if type(each) in _GENERATORS]
    return pickle.dumps((np.random.get_state(legacy=False), held))
