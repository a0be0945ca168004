"""A strided convolution's input gradient, with no product spent on the gaps between its pixels."""

from collections.abc import Callable

import torch
from torch import Tensor

from lpaa.engine.jit import LANES, Index, Pointer, kernel
from lpaa.engine.layers import Layer


def by_taps(layer: Layer) -> tuple[Layer, Callable[[Tensor], Tensor]] | None:
    """One 1 × 1 convolution gives what each pixel sends through each tap. A loop delivers it."""
    _, channels, *window = layer.weight.shape
    if layer.backward_to is None or layer.bias is not None or layer.groups > 1 or channels < LANES:
        return None
    geometry = *layer.backward_to, *window, *layer.stride, *layer.padding, *layer.dilation

    def deliver(sent: Tensor) -> Tensor:
        sent = sent.contiguous(memory_format=torch.channels_last)
        shape, layout = (len(sent), channels, *geometry[:2]), torch.channels_last
        out = torch.empty(shape, dtype=sent.dtype, device="cpu", memory_format=layout).zero_()
        _deliver(out, sent, len(sent), channels, *sent.shape[2:], *geometry)
        return out

    return Layer(layer.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]), deliver


@kernel
def _deliver(out: Pointer, sent: Pointer, images: Index, channels: Index, *geometry: Index) -> None:
    rows, columns, height, width, tall, wide, down, across, top, left, *dilation = geometry
    for image in images:
        for row in rows:
            for column in columns:
                pixel = (image * rows + row) * columns + column
                for i in tall:
                    for j in wide:
                        y = row * down - top + i * dilation[0]
                        x = column * across - left + j * dilation[1]
                        source = sent + ((pixel * tall + i) * wide + j) * channels
                        target = out + ((image * height + y) * width + x) * channels
                        for at in (channels * y.is_within(height) * x.is_within(width)).lanes():
                            target[at] += source[at]
