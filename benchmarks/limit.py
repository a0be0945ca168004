"""The hardware's limit: a gradient's multiplications at the rate of a large matrix product."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import seconds
from lpaa.engine.attention import UnfusedAttention
from lpaa.engine.layers import Layer
from lpaa.engine.paths import PATHS


def fastest_possible(model: nn.Module, image: Tensor, precision: str) -> float:
    """Seconds per gradient, if nothing else took any time."""
    with FlopCounterMode(display=False) as forward, UnfusedAttention():
        logits = model(point := image[None].clone().requires_grad_())
    with FlopCounterMode(display=False) as backward:
        logits.backward(torch.ones_like(logits), inputs=[point])
    return sum(
        counter.get_total_flops() / _rate(precision, image.device, counter is backward)
        for counter in (forward, backward)
    )


@cache
def _rate(precision: str, device: torch.device, backward: bool) -> float:
    path, side = PATHS.get(precision, PATHS["fused"]), 8192 if device.type == "cuda" else 3072
    matrix = torch.randn(side, side, device=device).to(path.dtype)
    kernel = path.kernels(device, backward=backward).layer(Layer(matrix), matrix.shape, path.dtype)
    return 2 * side**3 / min(seconds(lambda: kernel(matrix)) for _ in range(6))
