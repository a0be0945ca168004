"""Layers before a head that reads one token run on that token alone, to the same result."""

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

IMAGES, TOKENS = 2, 5
with seeded(0):
    UP, DOWN, BIAS = torch.randn(12, 8) / 3, torch.randn(8, 12) / 3, torch.randn(12)
    POSITIONS = torch.randn(TOKENS, 8)


def block(x, activation=F.gelu):
    return x + F.linear(activation(F.linear(F.layer_norm(x, [8]), UP, BIAS)), DOWN)


def mixed(x):
    return x + x.mean(1, keepdim=True)


def read_twice(x):
    x = block(mixed(x))
    return x[:, 0] + x.mean(1)


def two_tokens(x):
    x = block(mixed(x))
    return x[:, 0] * x[:, 1]


def written_through_a_view(x):
    x = block(mixed(x))
    x[:, 0] += x[:, 1]
    return x[:, 0]


ALONE, ALL = IMAGES, IMAGES * TOKENS
# A head, and the rows that its products then take, forward and backward.
HEADS = {
    "first": (lambda x: block(mixed(x))[:, 0], [ALONE] * 4),
    "last": (lambda x: block(mixed(x), F.relu)[:, -1], [ALONE] * 4),
    "normed": (lambda x: F.layer_norm(block(mixed(x)), [8])[:, 2], [ALONE] * 4),
    "never mixed": (lambda x: block(x)[:, 0], [ALONE] * 4),
    "two blocks": (lambda x: block(mixed(block(x)))[:, 0], [ALL] * 2 + [ALONE] * 4 + [ALL] * 2),
    "ensemble": (lambda x: block(mixed(x))[:, 0] + block(mixed(-x))[:, 0], [ALONE] * 8),
    "scaled by token": (lambda x: (block(mixed(x)) * POSITIONS)[:, 1], [ALL] * 4),
    "normed over tokens": (lambda x: F.layer_norm(block(x), [TOKENS, 8])[:, 0], [ALL] * 4),
    "regrouped": (lambda x: block(x).view(IMAGES, 8, TOKENS)[:, 0], [ALL] * 4),
    "tokens first": (lambda x: block(x.transpose(0, 1).contiguous())[:, 0], [TOKENS] * 4),
    "read by strides": (lambda x: block(x)[:, 0].as_strided((IMAGES, 8), (40, 1)), [ALL] * 4),
    "read twice": (read_twice, [ALL] * 4),
    "two tokens": (two_tokens, [ALL] * 4),
    "written through a view": (written_through_a_view, [ALL] * 4),
}


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_unread_tokens_are_left_out_and_no_others(name, portable):
    head, rows = HEADS[name]
    with seeded(1):
        traced, x = torch.randn(2, IMAGES, TOKENS, 8)

    def both_passes(x):
        result = head(leaf := x.detach().requires_grad_())
        return result, *torch.autograd.grad(result.square().sum(), leaf)

    graph = trace(both_passes, traced)
    rewrite(graph)
    assert [value_of(n).shape[0] for n in graph.nodes if isinstance(n.target, Layer)] == rows

    kernels = Kernels() if portable else PATHS["fused"].kernels(x.device, backward=False)
    lower(graph, kernels, kernels)
    for found, expected in zip(Program(graph)(x), both_passes(x), strict=True):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
