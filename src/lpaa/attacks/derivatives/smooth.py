"""A ReLU whose derivative is smooth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpaa.attacks.derivatives import Derivative
from lpaa.engine.calls import operation_name
from lpaa.errors import require_choice, require_number


@dataclass(frozen=True, kw_only=True)
class SmoothReLU(Derivative):
    """ReLU's derivative becomes sigmoid(sharpness * h / std(h)), with std per image and layer.

    With `scale="output"`, the mean of ReLU's output stands for std(h). That keeps the slope narrow
    in a network whose units are mostly off.

    The idea of a smoothed derivative is BPA's (Wang, Tong and He, NeurIPS 2023).
    """

    sharpness: float = 4.0
    scale: Literal["std", "output"] = "std"

    def __post_init__(self) -> None:
        require_number("sharpness", self.sharpness)
        require_choice("scale", self.scale, ("std", "output"))

    @contextmanager
    def __call__(self, models: Sequence[nn.Module]) -> Iterator[None]:
        with _SwapReLU(self) as mode:
            yield
        self.require(mode.found, "ReLUs")


class _SwapReLU(TorchFunctionMode):
    """Catches every spelling of ReLU, so that no model needs code of its own."""

    def __init__(self, settings: SmoothReLU) -> None:
        super().__init__()
        self.settings, self.found = settings, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        in_place = name == "relu_"
        if args and (in_place or name == "relu"):
            self.found = True
            return _SmoothReLU.apply(args[0], self.settings, kwargs.get("inplace", in_place))
        return func(*args, **kwargs)


class _SmoothReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, settings: SmoothReLU, inplace: bool) -> Tensor:
        image, output = tuple(range(1, h.ndim)), h.relu()
        if settings.scale == "output":
            # `mean` would first copy bfloat16 to float32. A float16 sum would overflow.
            wide = torch.float32 if h.dtype == torch.float16 else None
            size, count = output.sum(image, keepdim=True, dtype=wide), h.shape[1:].numel()
        else:
            # Two quick reductions: PyTorch's own `std` is slower than the convolution before it.
            centred = h - h.mean(image, keepdim=True)
            size = torch.linalg.vector_norm(centred, dim=image, keepdim=True)
            count = max(h.shape[1:].numel() - 1, 1) ** 0.5
        factor = settings.sharpness * count / size.clamp(min=1e-20)
        ctx.save_for_backward(torch.sigmoid(h * factor))
        if inplace:
            ctx.mark_dirty(h)
            return h.relu_()
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        return gradient * slope, None, None
