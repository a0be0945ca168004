"""A strided convolution's input gradient, with no product spent on the gaps between its pixels."""

import operator
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from lpaa.engine.jit import LANES, Index, Lanes, Pointer, kernel
from lpaa.engine.layers import Layer

Deliver = Callable[..., Tensor]
"""Takes what each pixel sends and, if that is still to be scaled, each pixel's step."""


def suits_taps(layer: Layer) -> bool:
    """Even at stride 1, if a mirrored layer would fill its vectors or its window with zeros."""
    if layer.backward_to is None or not layer.is_plain or layer.is_pointwise:
        return False
    is_one_window = layer.padding == (0, 0) and layer.weight.shape[2:] == layer.backward_to
    return is_one_window or layer.weight.shape[1] <= 4


def by_taps(layer: Layer) -> tuple[Layer, Deliver] | None:
    """One 1 × 1 convolution gives what each pixel sends through each tap. A loop delivers it."""
    if layer.backward_to is None or not layer.is_plain:
        return None
    (_, channels, tall, wide), (height, width) = layer.weight.shape, layer.backward_to
    (down, across), (top, left), line = layer.stride, layer.padding, width * channels
    senders = range(-(-tall // down))
    geometry = height, tall, down, top, line, wide * channels, across * channels, left * channels

    def deliver(sent: Tensor, steps: Tensor | None = None) -> Tensor:
        sent, images = sent.contiguous(memory_format=torch.channels_last), len(sent)
        out = sent.new_zeros(images * height * line + LANES)
        _deliver(out, sent, steps, senders, images, *sent.shape[2:], *geometry)
        return out.as_strided((images, channels, height, width), (height * line, 1, line, channels))

    return Layer(layer.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]), deliver


@kernel
def _deliver(
    out: Pointer, sent: Pointer, steps: Pointer | None, senders: range,
    images: Index, rows: Index, columns: Index, height: Index, tall: Index, down: Index, top: Index,
    line: Index, run: Index, across: Index, left: Index,
) -> None:  # fmt: skip
    """A line takes a `run` of taps from each pixel of a few rows, its `senders`.

    Distances along it count channels. Part of a vector is slow to store, so a run adds zeros to
    what follows it, past `out` too.
    """
    for image in images:
        for y in height:
            sources = []
            for back in senders:
                row = (y + top) // down - back
                tap = y + top - row * down
                sends = (row.is_within(rows) * tap.is_within(tall)).as_float()
                pixel = (image * rows + row.within(rows)) * columns
                sources.append((pixel, sent + (pixel * tall + tap.within(tall)) * run, sends))
            phase = y + top - (y + top) // down * down
            for column in columns * phase.is_within(tall):  # a window may leave lines out
                x = column * across - left
                first, end = x.within(line + 1), (x + run).within(line + 1)
                target, skipped = out + (image * height + y) * line + first, first - x
                terms = [
                    (
                        taps + column * tall * run + skipped,
                        sends * steps[pixel + column] if steps else sends,
                    )
                    for pixel, taps, sends in sources
                ]
                # The next row's: a CPU does not foresee short runs that lie so far apart.
                for taps, _ in terms:
                    for part in (0, LANES // 2):
                        (taps + columns * tall * run + part).prefetch()
                for at in (end - first).lanes():
                    target[Lanes(at.start)] += reduce(operator.add, [t[at] * s for t, s in terms])
