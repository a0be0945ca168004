"""Each part against arithmetic that can be done by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import first_step, small_batch, small_net
from torch import nn

import lpaa
from lpaa.attacks.budget import L2, LInf, unit
from lpaa.attacks.loop import State
from lpaa.attacks.rules import Momentum, Sign
from lpaa.attacks.samplers import LPA, Point


def image(*pixels):
    return torch.tensor(pixels, dtype=torch.float64).view(1, 1, 1, -1)


def pixels(tensor):
    return pytest.approx(tensor.flatten().tolist())


def rows_with(draws, delta):
    keys = SimpleNamespace(bernoulli=lambda probability, *shape: image(*draws) < probability)
    return SimpleNamespace(images=torch.full_like(delta, 0.5), delta=delta, keys=keys)


ROWS = rows_with([0.04, 0.5, 0.01, 0.0], image(0.01, 0.02, -0.01, 0.02))  # keep, drop, keep, keep


def test_point_is_the_perturbed_image():
    assert pixels(Point()(ROWS)) == [0.51, 0.52, 0.49, 0.52]


def test_lpa_stretches_kept_entries_and_drops_the_rest():
    # 0.5 + 35 * 0.01,  0.5,  0.5 - 35 * 0.01,  0.5 + 35 * 0.02
    assert pixels(LPA(clip=False)(ROWS)) == [0.85, 0.5, 0.15, 1.2]
    assert pixels(LPA()(ROWS)) == [0.85, 0.5, 0.15, 1.0]


def test_lpa_through_the_mask_is_the_chain_rule():
    gradient = image(1, 2, 3, 4)

    assert pixels(LPA().pull_back(ROWS, gradient)) == [1, 2, 3, 4]
    assert pixels(LPA(through_mask=True).pull_back(ROWS, gradient)) == [35, 0, 105, 0]
    assert pixels(LPA(through_mask=True, clip=False).pull_back(ROWS, gradient)) == [35, 0, 105, 140]


def test_unit_divides_each_image_by_its_own_size_and_leaves_zero():
    gradients = torch.cat([image(1, -3), image(10, 10), image(0, 0)])

    assert pixels(unit(gradients)) == [0.5, -1.5, 1, 1, 0, 0]


@pytest.mark.parametrize(("size", "divisor"), [("mean", 2), ("sum", 4), ("none", 1)])
def test_momentum_divides_by_the_size_asked_for(size, divisor):
    state = State(LInf(1), image(0, 0), image(0, 0), image(0, 0))

    Momentum(unit=size)(state, image(1, -3))

    assert pixels(state.momentum) == [1 / divisor, -3 / divisor]


def test_an_l2_budget_rescales_what_is_too_long_and_steps_along_the_direction():
    # The root mean square of (1, -7) is 5.
    assert pixels(L2(1).project(torch.cat([image(1, -7), image(0.1, 1)]))) == [0.2, -1.4, 0.1, 1]
    assert pixels(L2(1).steepest(torch.cat([image(1e-200, -7e-200), image(0, 0)]))) == [
        0.2,
        -1.4,
        0,
        0,
    ]


def test_momentum_can_outvote_the_gradient_and_sign_cannot():
    state = State(LInf(1), delta=image(0, 0), momentum=image(-2, 2), direction=image(0, 0))

    # 0.5 * (-2, 2) + (1, -3) / 2
    assert pixels(Momentum(decay=0.5)(state, image(1, -3))) == [-1, -1]
    assert pixels(state.momentum) == [-0.5, -0.5]
    assert pixels(Sign()(state, image(1, -3))) == [1, -1]


def test_cross_entropy_is_of_the_mean_logits_and_negated_when_targeted():
    members = [lambda _: torch.tensor([[0.0, 2 * math.log(3)]]), lambda _: torch.zeros(1, 2)]
    arguments = members, image(0), torch.tensor([0])

    # The mean logits, 0 and log 3, give class 0 a probability of 1/4.
    assert pixels(lpaa.Objective()(*arguments)) == [math.log(4)]
    assert pixels(lpaa.Objective(targeted=True)(*arguments)) == [-math.log(4)]


def test_ensembles_by_loss_and_by_weight_and_the_logit_loss():
    members = [lambda _: torch.tensor([[0.0, 4 * math.log(3)]]), lambda _: torch.zeros(1, 2)]

    def loss(**settings):
        return pixels(lpaa.Objective(**settings)(members, image(0), torch.tensor([0])))

    # Alone, the members give class 0 probabilities of 1/82 and 1/2.
    assert loss(ensemble="loss") == [(math.log(82) + math.log(2)) / 2]
    assert loss(ensemble="loss", weights=[1, 3]) == [(math.log(82) + 3 * math.log(2)) / 4]
    assert loss(weights=[1, 3]) == [math.log(4)]
    wanted = lpaa.Objective(loss="logit", targeted=True)(members, image(0), torch.tensor([1]))
    assert pixels(wanted) == [2 * math.log(3)]


@pytest.mark.parametrize("relu", [F.relu, torch.relu_, nn.ReLU(inplace=True), lambda h: h.relu()])
def test_smooth_relu_changes_the_derivative_alone(relu):
    h = image(-2, 0, 2).requires_grad_()  # the standard deviation is 2

    with lpaa.SmoothReLU()([]):
        out = relu(h.clone())

    assert pixels(out) == [0, 0, 2]
    slope = 1 / (1 + math.exp(-4))
    assert pixels(torch.autograd.grad(out.sum(), h)[0]) == [1 - slope, 0.5, slope]


def test_random_init_is_uniform_within_eta_steps():
    attack = lpaa.get_attack("random")
    step = first_step(attack, small_net(), *small_batch(2, (3, 40, 40)))

    prior = attack.init(attack, step.chunk).prior * 255

    assert (prior.min(), prior.mean(), prior.max()) == pytest.approx((-4.8, 0, 4.8), abs=0.1)


@pytest.mark.parametrize(("targeted", "direction"), [(False, 1), (True, -1)])
def test_on_a_linear_model_the_attack_reaches_the_best_corner(targeted, direction):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 2, bias=False)).double()
    model[1].weight.data = torch.tensor([[0.0, 0, 0], [1, -2, 3]]).double()

    found = lpaa.LPAA(eps=0.1, targeted=targeted)(model, image(0.5, 0.5, 0.95), [0])

    best = image(0.5, 0.5, 0.95) + 0.1 * direction * image(1, -1, 1)
    torch.testing.assert_close(found, best.clamp(0, 1))
