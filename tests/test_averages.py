"""A product before an average over pixels runs once for each image, to the same result."""

import pytest
import torch
import torch.nn.functional as F
from helpers import seeded

from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernels, lower
from lpaa.engine.paths import PATHS
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.trace import trace, value_of

SIDE = 8  # as many as channels, so that a confusion of axes raises no error
with seeded(0):
    WEIGHT, BIAS, SCALE = torch.randn(8, 8) / 3, torch.randn(8), torch.randn(8, 1, 1)
    WINDOW, BY_PIXEL = torch.randn(8, 8, 3, 3) / 9, torch.randn(SIDE, SIDE)


def linear(x):
    return F.linear(F.gelu(x).permute(0, 2, 3, 1).contiguous(), WEIGHT, BIAS).permute(0, 3, 1, 2)


def pointwise(x, **settings):
    return F.conv2d(F.gelu(x), WEIGHT[..., None, None], BIAS, **settings)


def pooled(x):
    return F.adaptive_avg_pool2d(x, 1)


def read_twice(x):
    return pooled(x := linear(x)) + x.amax((2, 3), keepdim=True)


def written_through_a_view(x):
    x = pointwise(x)
    x[:, :, 0] *= 3
    return pooled(x)


# A head, and how many of its products, forward and backward, then take each image once.
HEADS = {
    "linear": (lambda x: pooled(linear(x)), 2),
    "pointwise": (lambda x: pointwise(x).mean((3, 2)), 2),
    "scaled branch": (lambda x: pooled(x + linear(x) * SCALE), 2),
    "scale first": (lambda x: pooled(SCALE * linear(x) + x), 2),
    "two branches": (lambda x: pooled(pointwise(x) + linear(-x)), 4),
    "added to itself": (lambda x: pooled((y := pointwise(x)) + y), 0),
    "one pixel": (lambda x: pooled(pointwise(x[:, :, :1]) + x), 0),
    "activated": (lambda x: pooled(pointwise(x).relu()), 0),
    "scaled by pixel": (lambda x: pooled(linear(x) * BY_PIXEL), 0),
    "padded": (lambda x: pooled(pointwise(x, padding=1)), 0),
    "strided": (lambda x: pooled(pointwise(x, stride=2)), 0),
    "window": (lambda x: pooled(F.conv2d(x, WINDOW)), 0),
    "along lines": (lambda x: linear(x).mean(3), 0),
    "over channels": (lambda x: linear(x).mean((1, 2)), 0),
    "over everything": (lambda x: linear(x).mean((), keepdim=True), 1),  # its gradient is even
    "across a line": (lambda x: pooled(F.linear(x.contiguous(), WEIGHT)), 0),
    "other order": (lambda x: pooled(F.linear(x.contiguous(), WEIGHT).permute(0, 2, 3, 1)), 0),
    "read twice": (read_twice, 0),
    "written through a view": (written_through_a_view, 0),
}


@pytest.mark.parametrize(("images", "portable"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("name", HEADS)
def test_only_products_that_treat_pixels_alike_take_their_average(name, images, portable):
    head, count = HEADS[name]
    with seeded(1):
        traced, x = torch.randn(2, images, 8, SIDE, SIDE)

    def both_passes(x):
        result = head(leaf := x.detach().requires_grad_())
        return result, *torch.autograd.grad(result.square().sum(), leaf)

    graph = trace(both_passes, traced)
    rewrite(graph)
    sizes = [value_of(n).shape.numel() for n in graph.nodes if isinstance(n.target, Layer)]
    assert sizes.count(images * 8) == count

    kernels = Kernels() if portable else PATHS["fused"].kernels(x.device, backward=False)
    lower(graph, kernels, kernels)
    for found, expected in zip(Program(graph)(x), both_passes(x), strict=True):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
