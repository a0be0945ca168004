"""Group norm's backward pass. On large channels-last images, PyTorch's takes ten times as long."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lpaa.engine.graphs import substitute
from lpaa.engine.trace import value_of


def replace_group_norm(node: Node) -> bool:
    if node.target is not torch.ops.aten.native_group_norm_backward.default:
        return False
    arguments: tuple[Any, ...] = node.args
    gradient, x, means, scales, weight, *_, pixels, _, wanted = arguments
    if len(value_of(x).shape) != 4 or pixels < 512 or wanted != [True, False, False]:
        return False
    substitute(node, _backward, gradient, x, means, scales, weight)
    return True


def _backward(
    gradient: Tensor, x: Tensor, means: Tensor, scales: Tensor, weight: Tensor | None
) -> tuple[Tensor]:
    images, groups = means.shape
    count = x.shape[1:].numel() // groups
    means, scales = (each.float()[..., None] for each in (means, scales))
    factors = scales if weight is None else scales * weight.view(groups, -1)

    def by_channel(values: Tensor) -> Tensor:
        spread = values.expand(images, groups, x.shape[1] // groups)
        return spread.reshape(images, -1, 1, 1).to(x.dtype)

    def group_mean(tensor: Tensor) -> Tensor:
        sums = tensor.sum((2, 3)).view(images, groups, -1)
        return (sums * factors).sum(2, keepdim=True) / count

    centred = x - by_channel(means)
    slope = group_mean(gradient * centred) * scales**2
    result = centred.mul_(by_channel(-slope)).addcmul_(gradient, by_channel(factors))
    return (result.sub_(by_channel(group_mean(gradient))),)
