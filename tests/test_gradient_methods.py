"""The baselines that choose where to probe, against their formulas or torchattack, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ALPHA,
    EPS,
    engine_for,
    gradient,
    momentum_steps,
    project,
    sample_keys,
    seeded,
    small_batch,
    small_net,
    unit,
)
from torch import nn
from torch.testing import assert_close

import lpaa
from lpaa.attacks.keys import Keys
from lpaa.attacks.pool import Partners

MODEL = small_net()
X, Y = small_batch()
KEYS = Keys.for_images(0, range(3), X)


def g(points, view=lambda points: points):
    return gradient(MODEL, points, Y, view)


def noise(step, sample, radius):
    return radius * EPS * sample_keys(X, "Uniform", step, sample).symmetric(3, 12, 12)


def check(attack, direction, **options):
    assert_close(attack(MODEL, X, Y), X + momentum_steps(X, direction, **options)[0])


def peer(name, monkeypatch, draws, **settings):
    """torchattack's result, with our draws in place of its own."""
    draws = iter(draws)
    attack = getattr(pytest.importorskip("torchattack"), name)
    model = small_net()
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda *_: next(draws))
    return attack(model, device="cpu", eps=EPS, **settings)(X, Y).detach()


@pytest.mark.parametrize("targeted", [False, True])
class TestEqualsTorchattack:
    def test_fgsm(self, targeted, monkeypatch):
        expected = peer("FGSM", monkeypatch, [], targeted=targeted)

        assert_close(lpaa.FGSM(targeted=targeted)(MODEL, X, Y), expected)

    def test_pgd(self, targeted, monkeypatch):
        start = EPS * KEYS.at("start").symmetric(3, 12, 12)
        expected = peer("PGD", monkeypatch, [start], targeted=targeted)

        assert_close(lpaa.PGD(targeted=targeted)(MODEL, X, Y), expected)

    @pytest.mark.parametrize(("ours", "theirs"), [(lpaa.VMI, "VMIFGSM"), (lpaa.VNI, "VNIFGSM")])
    def test_variance_tuning(self, ours, theirs, targeted, monkeypatch):
        draws = (noise(step, sample, 1.5) for step in range(10) for sample in range(20))
        expected = peer(theirs, monkeypatch, draws, n=20, targeted=targeted)

        assert_close(ours(targeted=targeted)(MODEL, X, Y), expected)


def test_ni():
    check(lpaa.NI(decay=0.8), lambda _, delta, m: g(X + delta + ALPHA * 0.8 * m), decay=0.8)


def test_emi():
    last = [0]

    def direction(step, delta, momentum):
        estimate = sum(g(X + delta + c * ALPHA * last[0]) for c in np.linspace(-7, 7, 11)) / 11
        last[0] = unit(estimate)
        return estimate

    check(lpaa.EMI(), direction)


def lpa_probe(step, sample, delta):
    kept = sample_keys(X, "LPA", step, sample).bernoulli(0.05, 3, 12, 12)
    return (X + 35 * delta * kept).clamp(0, 1)


@pytest.mark.parametrize(
    ("name", "probe"),
    [("gra", lambda step, i, delta: X + delta + noise(step, i, 3.5)), ("gra+lpa", lpa_probe)],
)
def test_gra(name, probe):
    delta, momentum, factor = 0 * X, 0 * X, 0 * X + 1 / 0.94
    for step in range(10):
        centre, around = g(X + delta), sum(g(probe(step, i, delta)) for i in range(20)) / 20
        s = F.cosine_similarity(centre.flatten(1), around.flatten(1), eps=0).view(-1, 1, 1, 1)
        before, momentum = momentum, momentum + unit(s * centre + (1 - s) * around)
        factor = torch.where(momentum.sign() != before.sign(), 0.94 * factor, factor)
        delta = project(X, delta + ALPHA * factor * momentum.sign())

    assert_close(lpaa.get_attack(name)(MODEL, X, Y), X + delta)


def test_pgn():
    def direction(step, delta, momentum):
        points = [X + delta + noise(step, i, 3) for i in range(20)]
        return sum(0.7 * g(p) + 0.3 * g(p - ALPHA * unit(g(p))) for p in points)

    check(lpaa.PGN(balance=0.3), direction)


def test_mef():
    h = [0] * 20

    def direction(step, delta, momentum):
        a = [g(X + delta + noise(step, i, 2) + 0.15 * EPS * h[i]) for i in range(20)]
        h[:] = [unit(a[i]) - 0.9 * h[i] for i in range(20)]
        return sum(a)

    check(lpaa.MEF(), direction, decay=0.5)


def blurred(direction, size):
    k = torch.exp(-(torch.linspace(-3, 3, size, dtype=torch.float64) ** 2) / 2)
    kernel = torch.outer(k, k) / k.sum() ** 2
    return F.conv2d(direction, kernel.expand(3, 1, size, size), padding=size // 2, groups=3)


def test_tim():
    check(lpaa.TIM(), lambda _, delta, __: blurred(g(X + delta), 15))


def test_sim_with_ni_and_tim():
    def direction(step, delta, momentum):
        ahead = X + delta + ALPHA * momentum
        return blurred(sum(g(ahead / 2**i) / 2**i for i in range(5)), 7)

    check(lpaa.get_attack("sim+ni+tim", kernel=7), direction)


def test_admix():
    pool = small_batch(3, seed=5)[0]

    # With a pool of three, every step's partners are all of them.
    def direction(step, delta, momentum):
        return sum(g((X + delta + 0.2 * other) / 2**i) / 2**i for other in pool for i in range(5))

    check(lpaa.Admix(pool=pool), direction)


def test_partners_are_distinct_and_never_the_image_or_of_its_class():
    images = small_batch(8)[0]
    pool = lpaa.Pool(images.flip(0), labels=[0, 0, 1, 1, 2, 2, 3, 3], ids=list("hgfedcba"))
    # The image has the pixels of a, the id of c, and the class of g and h.
    allowed = pool.allowed(3, ["c"], torch.tensor([0]), images[:1].float())

    seen = set()
    for step in range(20):
        keys = KEYS.at(step)[np.zeros(3, int)]
        drawn = Partners(pool, allowed).draw(keys, np.zeros(3, int), np.arange(3))
        numbers = {int((images == each).all((1, 2, 3)).nonzero()) for each in drawn}
        assert len(numbers) == 3
        seen |= numbers

    assert seen == {1, 3, 4, 5}


def test_the_default_pool_is_the_calls_images_in_the_order_of_their_ids():
    images, labels, order = small_batch(5)[0], torch.arange(5), [3, 0, 4, 1, 2]

    shuffled = lpaa.Admix(steps=2)(MODEL, images[order], labels[order], ids=order)

    assert_close(shuffled, lpaa.Admix(steps=2, pool=images)(MODEL, images, labels)[order])
    with pytest.raises(lpaa.InputError, match="pool has 2 for image 0"):
        lpaa.Admix()(MODEL, images[:3], labels[:3])


def test_anda_follows_the_running_mean_of_raw_gradients():
    def shifted(dx, dy):
        theta = torch.tensor([[1, 0, dx], [0, 1, dy]], dtype=torch.float64).expand(3, 2, 3)
        grid = F.affine_grid(theta, X.shape, align_corners=False)
        return lambda points: F.grid_sample(points, grid, align_corners=False)

    delta, seen, shifts = 0 * X, [], np.linspace(-0.3, 0.3, 5)
    for _ in range(10):
        seen += [g(X + delta, shifted(dx, dy)) for dx in shifts for dy in shifts]
        delta = project(X, delta + ALPHA * torch.stack(seen).mean(0).sign())

    assert_close(lpaa.ANDA()(MODEL, X, Y), X + delta)


def test_the_logit_recipe():
    delta = momentum = 0 * X
    for _ in range(12):
        point = (X + delta).requires_grad_()
        (slope,) = torch.autograd.grad(MODEL(point)[range(3), Y].sum(), point)
        momentum = momentum + blurred(slope, 5)
        delta = project(X, delta + 2 / 255 * momentum.sign())

    assert_close(lpaa.Logit(steps=12, probability=0)(MODEL, X, Y), X + delta)


def test_patchout():
    def direction(step, delta, momentum):
        kept = sample_keys(X, "PatchOut", step, 0).permutation(9) < 6  # 9 × 130 / 196
        mask = torch.from_numpy(kept.reshape(3, 1, 3, 3).repeat(4, 2).repeat(4, 3))
        delta = delta.clone().requires_grad_()
        loss = F.cross_entropy(MODEL(X + delta * mask), Y, reduction="sum")
        return torch.autograd.grad(loss + 0.1 * delta.flatten(1).norm(dim=1).sum(), delta)[0]

    check(lpaa.get_attack("patchout", patch=4), direction)


def test_an_l2_attack_takes_normalised_steps_within_the_ball():
    def length(tensor):
        return tensor.flatten(1).norm(dim=1).view(-1, 1, 1, 1)

    delta = momentum = 0 * X
    for _ in range(10):
        momentum = momentum + unit(g(X + delta))
        delta = delta + 0.3 * momentum / length(momentum)
        delta = (X + delta * (1.2 / length(delta)).clamp(max=1)).clamp(0, 1) - X

    assert_close(lpaa.MIFGSM(norm="l2", eps=1.2, alpha=0.3)(MODEL, X, Y), X + delta)


def test_the_costs_are_the_papers():
    costs = {
        "fgsm": 1, "pgd": 10, "ni": 10, "vmi": 210, "vni": 210, "emi": 110, "gra": 210, "pgn": 400,
        "mef": 200, "ops": 2010, "tim": 10, "sim": 50, "admix": 150, "sia": 200, "bsr": 200,
        "ssm": 200, "decowa": 400, "l2t": 864, "anda": 250, "mumodig": 70, "logit": 300,
        "admix+lpa+pi": 305, "pgn+pi": 505, "gra+lpa+pi": 315, "dim+tim+sim": 50,
    }  # fmt: skip

    assert {name: lpaa.get_attack(name).cost for name in costs} == costs


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("gap", [-30, 0, 20, 60])
def test_cross_entropys_gradient_stays_right_when_the_model_is_sure(gap, precision):
    images, _ = small_batch(2, dtype=torch.float32)
    with seeded(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 5))
    model[1].bias.data[0] += gap
    weight, others = model[1].weight.double(), model(images).double().softmax(1)[:, 1:]
    expected = others @ (weight[1:] - weight[0])

    found = engine_for(model, precision=precision).evaluate(images, torch.zeros(2).long()).gradient

    assert (found.flatten(1) - expected).norm() < 1e-4 * expected.norm()
