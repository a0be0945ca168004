"""A program holds what a user's code did once. That code may since have changed, or be random."""

import pickle
import random
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor, nn

from lpaa.engine.surrogate import Unsupported

_TOLERANCE = 0.005  # of a result's length, since a GPU adds in no fixed order
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


class Unsteady(Unsupported):
    """No fast path can stand in for this model."""


def steady_result(
    run: Callable[[], Tensor], models: Sequence[nn.Module], earlier: Tensor | None = None
) -> Tensor:
    """What a run of these models gives every time. That is `earlier` itself, if it still holds."""

    def watched() -> tuple[Tensor, bool]:
        """A rare draw may show in no result."""
        before = _generator_states(models)
        return run(), _generator_states(models) != before

    first, has_drawn = watched()
    if earlier is not None and not (has_drawn or _differ(first, earlier)):
        return earlier
    second, has_drawn_again = watched()  # once may have been an import, or another thread
    if (has_drawn and has_drawn_again) or _differ(first, second):
        raise Unsteady("it draws random numbers, or varies from call to call")
    return first


def _differ(first: Tensor, second: Tensor) -> bool:
    first, second = first.nan_to_num().double(), second.nan_to_num().double()
    return bool((first - second).norm() > _TOLERANCE * first.norm())


def _generator_states(models: Sequence[nn.Module]) -> bytes:
    """Not PyTorch's, since a trace refuses a model whose Python reads such a draw."""
    held = [
        each
        for model in models
        for module in model.modules()
        for each in vars(module).values()
        if type(each) in _GENERATORS
    ]
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), held))
