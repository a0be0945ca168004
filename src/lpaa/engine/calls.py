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


def floats_in(arguments: Any) -> list[Tensor]:
    return [each for each in tensors_in(arguments) if each.is_floating_point()]


def floats_written(name: str, args: Any, result: Any) -> list[Tensor]:
    """A call's results. One that works in place on a view also writes to what that views."""
    if name == "__setitem__" or (args and isinstance(result, Tensor) and result is args[0]):
        return floats_in([args[0], args[0]._base])
    return floats_in([result])
