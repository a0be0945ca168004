"""Thin groups as fewer, wider ones. oneDNN is up to 200 times slower off multiples of 8."""

from dataclasses import replace

import torch

from lpaa.engine.layers import Layer

_WIDEST = 32  # of a merged group, most of whose weights are zeros


def fills_vectors(layer: Layer, merged: int = 1) -> bool:
    widths = layer.weight.shape[1], len(layer.weight) // layer.groups
    return layer.groups == merged or not any(merged * width % 8 for width in widths)


def with_full_groups(layer: Layer) -> Layer:
    """The same function. Depthwise layers have kernels of their own, and stay."""
    inputs = layer.weight.shape[1]
    counts = (count for count in range(1, _WIDEST // inputs + 1) if layer.groups % count == 0)
    merged = next((count for count in counts if fills_vectors(layer, count)), 1)
    if inputs == 1 or merged == 1:
        return layer
    blocks = layer.weight.unflatten(0, (layer.groups // merged, merged, -1))
    # (group, out, in, height, width, block, block) to (group, block, out, block, in, height, width)
    diagonal = torch.diag_embed(blocks.movedim(1, -1)).permute(0, 5, 1, 6, 2, 3, 4)
    weight = diagonal.flatten(3, 4).flatten(0, 2)
    return replace(layer, weight=weight, groups=layer.groups // merged)
