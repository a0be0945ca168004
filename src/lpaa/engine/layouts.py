"""Models are written for PyTorch's usual layout, where `view` can flatten any map."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def in_usual_layout(images: Tensor) -> Tensor:
    """`contiguous` alone may leave grey images channels-last, and convolutions would follow."""
    return images.contiguous().view(-1).view(images.shape)


class ViewsThatCopy(TorchFunctionMode):
    """A view that channels-last tensors do not allow becomes a copy."""

    def __init__(self) -> None:
        super().__init__()
        self._versions: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as):
                raise
        copy = func(args[0].contiguous(), *args[1:], **(kwargs or {}))
        self._versions += [(each, each._version) for each in (args[0], copy)]
        return copy

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if any(each._version != version for each, version in self._versions):
            raise RuntimeError("it writes to a map that it has flattened with view")
