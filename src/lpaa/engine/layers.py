"""The two operations with constant weights that a traced graph is rewritten in terms of."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]


def pairs(*settings: list[int]) -> list[Pair]:
    """PyTorch lets one number stand for both axes."""
    return [(setting[0], setting[-1]) for setting in settings]


def by_channel(values: Tensor, axes: int) -> Tensor:
    """Shaped to broadcast along the second of this many axes."""
    return values.view(-1, *[1] * (axes - 2))


@dataclass(frozen=True, eq=False)
class Affine:
    """x * scale + shift, by channel of an (N, C, H, W) or (N, C) tensor."""

    scale: Tensor
    shift: Tensor | None = None

    def then(self, after: Self) -> Self:
        return replace(self, scale=self.scale * after.scale, shift=after.apply_to(self.shift))

    def apply_to(self, shift: Tensor | None) -> Tensor | None:
        if shift is None:
            return self.shift
        return shift * self.scale + (0 if self.shift is None else self.shift)

    def to(self, dtype: torch.dtype) -> Self:
        shift = None if self.shift is None else self.shift.to(dtype)
        return replace(self, scale=self.scale.to(dtype), shift=shift)

    def __call__(self, x: Tensor) -> Tensor:
        scale = by_channel(self.scale, x.ndim)
        if self.shift is None:
            return x * scale
        return torch.addcmul(by_channel(self.shift, x.ndim), x, scale)


@dataclass(frozen=True, eq=False)
class Layer:
    """relu(weights applied to x + bias + residual), where all but the weights are optional.

    Weights are (out, in) for a matrix product and (out, in / groups, kh, kw) for a convolution.
    """

    weight: Tensor
    bias: Tensor | None = None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    backward_to: Pair | None = None
    """If set, this is the convolution's input gradient, which has this height and width."""
    relu: bool = False
    bare_shape: torch.Size | None = None
    """If set, this takes rows of bytes, and gives their unscaled sums in this shape."""
    zero_level: int | None = None
    """If set, this takes padded images of bytes, of which this one is 0, and gives their sums."""

    def __post_init__(self) -> None:
        if self.bias is not None:  # oneDNN and our loops assume that it is dense
            object.__setattr__(self, "bias", self.bias.contiguous())

    @property
    def is_convolution(self) -> bool:
        return self.weight.ndim == 4

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:] == (1, 1) and self.padding == (0, 0)

    @property
    def is_product(self) -> bool:
        """Whether it multiplies each pixel by one matrix."""
        return self.is_pointwise and self.groups == 1

    @property
    def is_plain(self) -> bool:
        """Whether it has no bias, groups or dilation."""
        return self.bias is None and self.groups == 1 and self.dilation == (1, 1)

    def then(self, after: Affine) -> Self:
        weight = self._scaled(after.scale, first_axis=self.backward_to is None)
        return replace(self, weight=weight, bias=after.apply_to(self.bias))

    def with_input_scaled(self, scale: Tensor) -> Self:
        return replace(self, weight=self._scaled(scale, first_axis=self.backward_to is not None))

    def _scaled(self, scale: Tensor, *, first_axis: bool) -> Tensor:
        scale = by_channel(scale, self.weight.ndim)
        if first_axis:
            return self.weight * scale[:, None]
        by_group = self.weight.unflatten(0, (self.groups, -1))
        return (by_group * scale.unflatten(0, (self.groups, 1, -1))).flatten(0, 1)

    def to(self, dtype: torch.dtype) -> Self:
        weight = self.weight.to(dtype)
        if self.is_convolution:
            weight = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
        bias = None if self.bias is None else self.bias.to(dtype)
        return replace(self, weight=weight, bias=bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The portable kernel."""
        if not self.is_convolution:
            out = F.linear(x, self.weight, self.bias)
        elif self.backward_to is None:
            geometry = self.stride, self.padding, self.dilation, self.groups
            out = F.conv2d(x, self.weight, self.bias, *geometry)
        else:
            # Rows and columns past the last window, which the forward pass never read.
            unread = [
                (self.backward_to[axis] + 2 * self.padding[axis] - self.reach(axis))
                % self.stride[axis]
                for axis in (0, 1)
            ]
            out = F.conv_transpose2d(
                x, self.weight, self.bias, self.stride, self.padding, unread, self.groups,
                self.dilation,
            )  # fmt: skip
        return finish(out, residual, self.relu)

    def bias_or_zeros(self) -> Tensor:
        return self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias

    def reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.weight.shape[2 + axis] - 1) + 1


def finish(out: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """The end of a layer, for kernels that cannot fuse it."""
    if residual is not None:
        out += residual
    return out.relu_() if relu else out
