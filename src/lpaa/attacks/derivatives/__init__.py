"""Changed derivatives: the surrogate's logits stay as they are, and its backward pass does not.

They catch operations, not layers of a known name, and refuse a model in which they catch none.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from lpaa.attacks.part import Part
from lpaa.errors import InputError


class NothingToChange(InputError):
    """The surrogate has none of the operations whose derivative was to change."""


class Derivative(Part, ABC):
    @abstractmethod
    def __call__(self, models: Sequence[nn.Module]) -> AbstractContextManager[Any]:
        """A context in which the models' forward passes record the changed derivative."""

    def require(self, found: object, what: str) -> None:
        if not found:
            raise NothingToChange(
                f"{type(self).__name__} changes the gradient of {what}, and finds none in this "
                "surrogate. Choose another surrogate or attack."
            )
