"""Views transform a probe before the surrogate sees it. The gradient flows through them."""

from abc import ABC, abstractmethod

from torch import Tensor

from lpaa.attacks.part import Part
from lpaa.attacks.step import Draw


class View(Part, ABC):
    copies: int = 1
    """Views of each probe. Counts multiply along a chain of views."""
    own_gradients: int = 0
    """How many gradients it takes itself to make one copy."""

    @abstractmethod
    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        """Transform (N, C, H, W) points, each by its own draw, keeping their shape."""
