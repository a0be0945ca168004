"""Whole methods against their formulas and against torchattack, in float64."""

import pytest
from helpers import (
    ALPHA,
    EPS,
    gradient,
    momentum_steps,
    project,
    sample_keys,
    small_batch,
    small_net,
    unit,
)
from torch.testing import assert_close

import lpaa

MODEL = small_net()
X, Y = small_batch()


def plain(step, delta, momentum):
    return gradient(MODEL, X + delta, Y)


def lpa(phase, n=4, p=0.95, beta=35):
    def direction(step, delta, momentum):
        masks = [
            sample_keys(X, "LPA", step, i, phase).bernoulli(1 - p, 3, 12, 12) for i in range(n)
        ]
        return sum(gradient(MODEL, (X + beta * delta * m).clamp(0, 1), Y) for m in masks) / n

    return direction


def gmipi():
    _, momentum = momentum_steps(X, plain, 5, 10 * ALPHA)
    return momentum.clamp(-3 * ALPHA, 3 * ALPHA), momentum


def lpapi(delta, momentum=0):
    delta, momentum = momentum_steps(X, lpa("lpapi"), 5, 3.2 / 255, delta, momentum)
    return delta.clamp(-3 * ALPHA, 3 * ALPHA), momentum


def from_prior(prior, momentum=0):
    def direction(step, delta, momentum):
        return lpa("attack")(step, prior if step == 0 else delta, momentum)

    return X + momentum_steps(X, direction, momentum=momentum)[0]


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("ours", "theirs"), [(lpaa.MIFGSM, "MIFGSM"), (lpaa.IFGSM, "IFGSM")])
def test_equals_torchattack(ours, theirs, targeted):
    torchattack = pytest.importorskip("torchattack")
    peer = getattr(torchattack, theirs)(small_net(), device="cpu", eps=EPS, targeted=targeted)

    assert_close(ours(targeted=targeted)(MODEL, X, Y), peer(X, Y).detach(), atol=1e-12, rtol=0)


def test_lpaa_is_the_papers_method():
    assert_close(lpaa.LPAA(n=4)(MODEL, X, Y), from_prior(lpapi(gmipi()[0])[0]))


def test_each_phase_of_pi_works_alone():
    assert_close(lpaa.LPAA(n=4, init="gmipi")(MODEL, X, Y), from_prior(gmipi()[0]))
    assert_close(lpaa.LPAA(n=4, init="lpapi")(MODEL, X, Y), from_prior(lpapi(0)[0]))


def test_keep_init_leaves_the_prior_in_delta():
    delta, _ = momentum_steps(X, lpa("attack"), delta=lpapi(gmipi()[0])[0])

    assert_close(lpaa.LPAA(n=4, keep_init=True)(MODEL, X, Y), X + delta)


def test_carry_momentum_hands_it_from_phase_to_phase():
    assert_close(lpaa.LPAA(n=4, carry_momentum=True)(MODEL, X, Y), from_prior(*lpapi(*gmipi())))


def test_gmi_keeps_the_look_aheads_momentum_and_not_its_delta():
    delta, _ = momentum_steps(X, plain, momentum=gmipi()[1])

    assert_close(lpaa.GMI()(MODEL, X, Y), X + delta)


def test_lpa_without_mask_gain_or_init_is_mifgsm():
    assert_close(lpaa.LPAA(p=0, beta=1, init=None)(MODEL, X, Y), lpaa.MIFGSM()(MODEL, X, Y))


def test_the_gradient_flows_back_through_a_view():
    class Mirror(lpaa.View):
        def __call__(self, points, draw):
            return points.flip(3)

    found = lpaa.Attack(views=(Mirror(),), steps=1)(MODEL, X, Y)

    direction = unit(gradient(MODEL, X.flip(3), Y).flip(3))
    assert_close(found, X + project(X, EPS * direction.sign()))


def test_an_ensemble_climbs_the_loss_of_its_mean_logits_and_counts_each_member():
    other = small_net(1)

    result = lpaa.MIFGSM().run([MODEL, other], X, Y)

    def direction(step, delta, momentum):
        return gradient(lambda points: (MODEL(points) + other(points)) / 2, X + delta, Y)

    assert_close(result.images, X + momentum_steps(X, direction)[0])
    assert result.gradients_per_image == 20


@pytest.mark.parametrize(
    ("name", "cost"), [("lpaa", 305), ("dim+lpa+pi", 305), ("lpa", 200), ("pi", 115), ("gmi", 15)]
)
def test_the_count_is_what_the_model_saw(name, cost):
    model, seen = small_net(), []
    model.register_forward_hook(lambda _, __, out: seen.append(len(out) * out.requires_grad))

    result = lpaa.get_attack(name).run(model, X, Y)

    assert result.gradients_per_image == sum(seen) / len(X) == cost


def test_names_and_methods_build_the_same_attack():
    assert lpaa.get_attack("dim+lpa+pi", eps=0.1) == lpaa.DIM(eps=0.1).with_lpa().with_pi()
    assert lpaa.MIFGSM().with_lpa().with_pi() == lpaa.LPAA()


def test_step_sizes_follow_the_budget():
    assert lpaa.LPAA(eps=8 / 255, steps=4).step_size == pytest.approx(2 / 255)
