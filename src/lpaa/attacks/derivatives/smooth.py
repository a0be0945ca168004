"""A ReLU whose derivative is smooth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpaa.attacks.derivatives import Derivative
from lpaa.engine.outputs import operation_name
from lpaa.errors import require_number


@dataclass(frozen=True, kw_only=True)
class SmoothReLU(Derivative):
    """ReLU's derivative becomes sigmoid(sharpness * h / std(h)), with std per image and layer.

    The idea of a smoothed derivative is BPA's (Wang, Tong and He, NeurIPS 2023).
    """

    sharpness: float = 4.0

    def __post_init__(self) -> None:
        require_number("sharpness", self.sharpness)

    @contextmanager
    def __call__(self, models: Sequence[nn.Module]) -> Iterator[None]:
        with _SwapReLU(self.sharpness) as mode:
            yield
        self.require(mode.found, "ReLUs")


class _SwapReLU(TorchFunctionMode):
    """Catches every spelling of ReLU, so that no model needs code of its own."""

    def __init__(self, sharpness: float) -> None:
        super().__init__()
        self.sharpness, self.found = sharpness, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        in_place = name == "relu_"
        if args and (in_place or name == "relu"):
            self.found = True
            return _SmoothReLU.apply(args[0], self.sharpness, kwargs.get("inplace", in_place))
        return func(*args, **kwargs)


class _SmoothReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, sharpness: float, inplace: bool) -> Tensor:
        image = tuple(range(1, h.ndim))
        # Two quick reductions: PyTorch's own `std` is slower than the convolution before it.
        centred = h - h.mean(image, keepdim=True)
        spread = torch.linalg.vector_norm(centred, dim=image, keepdim=True)
        scale = sharpness * (h.shape[1:].numel() - 1) ** 0.5 / spread.clamp(min=1e-20)
        ctx.save_for_backward(torch.sigmoid(h * scale))
        if inplace:
            ctx.mark_dirty(h)
            return h.relu_()
        return h.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        return gradient * slope, None, None
