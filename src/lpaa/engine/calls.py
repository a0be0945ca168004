"""What a mode sees of a call to PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate


def operation_name(func: Callable[..., Any]) -> str:
    """The same for `F.relu`, `Tensor.relu` and an exported program's `aten.relu.default`."""
    return getattr(func, "__name__", "").partition(".")[0]


def tensors_in(arguments: Any) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return [each for each in found if isinstance(each, Tensor)]
