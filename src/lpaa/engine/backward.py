"""A convolution's input gradient as a forward convolution, so that one fast kernel does both."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lpaa.engine.layers import Layer, Pair


def flipped(layer: Layer) -> Layer | None:
    """At stride 1, the gradient is a convolution with transposed and mirrored weights."""
    if layer.backward_to is None or layer.stride != (1, 1):
        return None
    padding = (layer.reach(0) - 1 - layer.padding[0], layer.reach(1) - 1 - layer.padding[1])
    if min(padding) < 0:
        return None
    weight = layer.weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
    return replace(layer, weight=weight.flip(2, 3), padding=padding, backward_to=None)


def by_phase(layer: Layer) -> tuple[Layer, "Interleave"] | None:
    """At stride s, each of the s × s phases of the pixel grid has a small convolution of its own.

    They run as one, stacked along the channels, and `Interleave` puts the pixels in place.
    """
    if layer.backward_to is None or not layer.is_plain:
        return None
    rows, columns = layer.weight.shape[2:]
    phases = min(rows, layer.stride[0]), min(columns, layer.stride[1])
    weight = F.pad(layer.weight, (0, -columns % phases[1], 0, -rows % phases[0]))
    weight = weight.unflatten(3, (-1, phases[1])).unflatten(2, (-1, phases[0]))
    # (out, in, tap, phase, tap, phase) to (phase, phase, in, out, tap, tap)
    weight = weight.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
    stacked = Layer(weight, padding=(weight.shape[2] - 1, weight.shape[3] - 1))
    return stacked, Interleave(layer.stride, layer.padding, layer.backward_to, phases)


@dataclass(frozen=True)
class Interleave:
    stride: Pair
    padding: Pair
    size: Pair
    phases: Pair

    def __call__(self, stacked: Tensor) -> Tensor:
        count, _, rows, columns = stacked.shape
        source = stacked.unflatten(1, (*self.phases, -1)).permute(0, 4, 1, 5, 2, 3)
        (top, left), (height, width) = self.padding, self.size
        shape = (
            count,
            max(rows, -(-(top + height) // self.stride[0])),
            self.stride[0],
            max(columns, -(-(left + width) // self.stride[1])),
            self.stride[1],
            source.shape[-1],
        )
        grid = stacked.new_empty(shape) if source.shape == shape else stacked.new_zeros(shape)
        grid[:, :rows, : self.phases[0], :columns, : self.phases[1]] = source
        padded = grid.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        cropped = padded[:, :, top : top + height, left : left + width]
        return cropped.contiguous(memory_format=torch.channels_last)
