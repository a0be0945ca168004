"""The hardware's limit: a gradient's multiplications at the rate of a large matrix product."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import seconds
from lpaa.engine import paths
from lpaa.engine.attention import UnfusedAttention
from lpaa.engine.groups import with_full_groups
from lpaa.engine.int8 import MOST_IMAGES
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernels, lower
from lpaa.engine.paths import PATHS
from lpaa.engine.products import quantised
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.trace import trace, value_of
from lpaa.engine.workers import Workers


def fastest_possible(model: nn.Module, image: Tensor, precision: str) -> float:
    """Seconds per gradient, if nothing else took any time. Attention is always in floats."""
    with FlopCounterMode(display=False) as forward, UnfusedAttention():
        logits = model(point := image[None].clone().requires_grad_())
    with FlopCounterMode(display=False) as backward:
        logits.backward(torch.ones_like(logits), inputs=[point])
    path, total = PATHS.get(precision, PATHS["fused"]), 0.0
    device = image.device
    has_bf16 = path.dtype == torch.bfloat16 and (image.is_cuda or paths._cpu_has_bf16())
    float_rate = _rate(PATHS["bf16" if has_bf16 else "fused"], device, backward=False)
    for counter, float_share in ((forward, path.float_share), (backward, 0)):
        attention = counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0)
        layers = counter.get_total_flops() - attention
        total += (attention + float_share * layers) / float_rate
        total += (1 - float_share) * layers / _rate(path, device, backward=counter is backward)
    return total


def integer_kernels(model: nn.Module, image: Tensor) -> float:
    """Seconds per gradient of oneDNN's byte-to-byte kernels alone, with a copy on each core.

    A backward layer has its forward layer's multiplications, so it is given that one's time.
    Attention, rounding, sums, masks and all else count as free.
    """
    with torch.no_grad(), UnfusedAttention():
        graph = trace(lambda point: [model(point)], image.repeat(MOST_IMAGES, 1, 1, 1))
    rewrite(graph)
    layers = [
        (with_full_groups(node.target), value_of(node.all_input_nodes[0]).shape)
        for node in graph.nodes
        if isinstance(node.target, Layer)
    ]
    workers = Workers()
    (kernels,) = workers.map(lambda _: [_bare_kernel(*layer) for layer in layers], [None])

    def passes() -> None:
        workers.map(lambda _: [kernel().shape for kernel in kernels], range(2 * workers.count))

    return min(seconds(passes) for _ in range(8)) / workers.count / MOST_IMAGES


def _bare_kernel(layer: Layer, shape: torch.Size) -> Callable[[], Tensor]:
    onednn, (integers, scales, _) = torch.ops.onednn, quantised(layer.weight, 63)
    x, zeros = (
        torch.randint(128, shape, dtype=torch.uint8),
        torch.zeros(len(scales), dtype=torch.long),
    )
    if not layer.is_convolution:
        weights = onednn.qlinear_prepack(integers, shape), scales, zeros, None
        return partial(
            onednn.qlinear_pointwise.default, x, 1.0, 0, *weights, 1.0, 0, None, "none", [], ""
        )
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    weights = onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, shape), scales, zeros, None
    x = x.contiguous(memory_format=torch.channels_last)
    return partial(
        onednn.qconv_pointwise.default,
        x,
        1.0,
        0,
        *weights,
        *geometry,
        1.0,
        0,
        None,
        "none",
        [],
        None,
    )


def _rate(path: paths.Path, device: torch.device, *, backward: bool) -> float:
    return _best_rate(path.kernels(device, backward=backward), path.dtype, device)


@cache
def _best_rate(kernels: Kernels, dtype: torch.dtype, device: torch.device) -> float:
    """Of many tries, since a slow spell would lower the limit."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device).to(dtype)
    graph = trace(lambda rows: [rows @ matrix], rows := matrix.clone())
    rewrite(graph)
    lower(graph, kernels, kernels)
    product = Program(graph)
    return 2 * side**3 / min(seconds(lambda: product(rows)) for _ in range(100))
