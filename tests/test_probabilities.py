"""However a model turns its logits into probabilities, it is attacked and scored as they are."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, engine_for, seeded, small_batch
from torch import nn
from torch.testing import assert_close

import lpaa
from lpaa.models.inspected import Inspected

X = small_batch(3, dtype=torch.float32)[0]
X = torch.cat([X, 1 - X])  # so that logits come in pairs of opposite sign
SOME = torch.tensor([3, 0, 4])


def linear(outputs, spread=1.0):
    """Its outputs on X have this deviation, about a mean of 0."""
    with seeded(0), torch.no_grad():
        net = nn.Sequential(nn.Flatten(), nn.Linear(432, outputs))
        net[1].weight *= spread / net(X).std()
        net[1].bias -= net(X).mean(0)
    return net


def summed_into_zeros(z):
    total = z.new_zeros(len(z), 1)
    for _ in range(2):
        total += z.sigmoid()
    return total / 2


def filled_in(z):
    views = torch.empty(2, len(z), 1)
    views[0] = z.sigmoid()
    views[1].copy_(z.sigmoid())
    return views.mean(0)


def flipped_through_a_view(z):
    probability = (-z).sigmoid().clone()
    probability[:, 0].neg_().add_(1)
    return probability


BINARY = [
    summed_into_zeros,
    filled_in,
    lambda z: (z.expand(-1, 2).sigmoid() * torch.tensor([0.75, 0.25])).sum(1),
    lambda z: torch.ones_like(z) - (-z).sigmoid(),
    lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1),
    lambda z: torch.cat([z, 2 * z], 1).softmax(1)[:, 1],
    lambda z: torch.cat([z, 2 * z], 1).softmax(1).clamp(1e-7, 1 - 1e-7),
    lambda z: z.sigmoid().clamp(min=1e-6, max=1 - 1e-6),
    lambda z: 100 * z.sigmoid(),
    F.logsigmoid,
]
BY_HAND = [
    flipped_through_a_view,
    lambda z: 1 / (1 + (-z).exp()),
    lambda z: torch.cat([z, 2 * z], 1).log_softmax(1).exp()[:, 1],
]


@pytest.mark.parametrize("last", BINARY + BY_HAND)
def test_a_binary_models_probability(last):
    single = linear(1)

    model = Inspected(nn.Sequential(single, Apply(last)), (12, 12))

    assert_close(model(X).softmax(1)[:, 1:], single(X).sigmoid())


@pytest.mark.parametrize("last", BINARY)
@pytest.mark.parametrize("precision", ["fp32", "fused"])
def test_a_sure_binary_model_keeps_its_gradient(last, precision):
    single = linear(1, spread=25)
    logits = single(X)[:, 0]
    assert logits.min() < -20 < 20 < logits.max()
    engine = engine_for(nn.Sequential(single, Apply(last)), precision=precision)

    found = engine.evaluate(X, (logits > 0).long()).gradient

    towards_zero = -logits.sign().view(-1, 1, 1, 1) * single[1].weight.view(3, 12, 12)
    cosines = F.cosine_similarity(found.double().flatten(1), towards_zero.flatten(1), eps=0)
    assert cosines.min() > 0.9999
    assert engine.precision == precision


@pytest.mark.parametrize(
    "last",
    [
        lambda z: z.sigmoid().mean(1, keepdim=True).div(4).add(0.5).logit(),
        lambda z: (z.softmax(1) * (0.5 + z / 1000)).sum(1, keepdim=True),
        lambda z: F.linear(z.sigmoid(), torch.full((1, 5), 0.1)),
        lambda z: z.sigmoid() @ torch.tensor([[0.3], [0.2], [0.2], [0.2], [-1e-9]]),
        lambda z: (z[:, :1] + 1).sigmoid() - z[:, :1].sigmoid(),
        lambda z: (z[:, :1] / 99 + 2).sigmoid() - 0.5,
        lambda z: torch.vmap(lambda row: row.sigmoid() * row.abs())(z / 99).mean(1, keepdim=True),
    ],
    ids=["logit", "attention", "layer", "product", "margin", "shift", "vmap"],
)
def test_a_logit_between_0_and_1_is_no_probability(last):
    model = nn.Sequential(linear(5), Apply(last))

    assert_close(Inspected(model, (12, 12))(X).diff(), model(X))


@pytest.mark.parametrize(
    ("last", "logits"),
    [
        (lambda z: z.softmax(1).index_select(1, SOME), lambda z: z[:, SOME]),
        (lambda z: torch.ops.aten.index(z.softmax(1), [None, SOME]), lambda z: z[:, SOME]),
        (lambda z: torch.cat([each.sigmoid() for each in z.split(1, 1)], dim=1), lambda z: z),
        (lambda z: z.softmax(1) @ torch.eye(5)[:, SOME], lambda z: z[:, SOME]),
        (lambda z: (z.softmax(1, torch.float64) @ torch.eye(5).double()).float(), lambda z: z),
        (lambda z: z.softmax(1) + z.softmax(1), lambda z: z),
    ],
)
def test_probabilities_need_not_sum_to_1(last, logits):
    net = linear(5)

    found = Inspected(nn.Sequential(net, Apply(last)), (12, 12))(X)

    assert_close(found.log_softmax(1), logits(net(X)).log_softmax(1))


def test_a_softmax_over_stacked_views_is_not_attention():
    net, attack = linear(5), lpaa.Sprint(gradients=3)
    stacked = Apply(lambda x: torch.stack([net(x), net(x.flip(3))]).softmax(-1).mean(0))
    apart = Apply(lambda x: (net(x).softmax(1) + net(x.flip(3)).softmax(1)) / 2)
    labels = apart(X).argmax(1)

    found, expected = (
        attack(each.eval(), X, labels, precision="fp32") for each in (stacked, apart)
    )

    assert (found == expected).float().mean() > 0.99
