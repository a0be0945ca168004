"""Each part against arithmetic that can be done by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import first_step, small_batch, small_net
from torch import nn

import lpaa
from lpaa.attacks.loop import State
from lpaa.attacks.rules import Momentum, Sign, unit
from lpaa.attacks.samplers import LPA, Point
from lpaa.attacks.views import ResizePad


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
    assert pixels(unit(gradients, "sum")) == [0.25, -0.75, 0.5, 0.5, 0, 0]


def test_momentum_can_outvote_the_gradient_and_sign_cannot():
    state = State(delta=image(0, 0), momentum=image(-2, 2))

    # 0.5 * (-2, 2) + (1, -3) / 2
    assert pixels(Momentum(decay=0.5)(state, image(1, -3))) == [-1, -1]
    assert pixels(state.momentum) == [-0.5, -0.5]
    assert pixels(Sign()(state, image(1, -3))) == [1, -1]


def test_cross_entropy_is_of_the_mean_logits_and_negated_when_targeted():
    members = [lambda _: torch.tensor([[0.0, 2 * math.log(3)]]), lambda _: torch.zeros(1, 2)]
    arguments = members, image(0), torch.tensor([0])

    # The mean logits, 0 and log 3, give class 0 a probability of 1/4.
    assert pixels(lpaa.CrossEntropy()(*arguments)) == [math.log(4)]
    assert pixels(lpaa.CrossEntropy(targeted=True)(*arguments)) == [-math.log(4)]


@pytest.mark.parametrize("relu", [F.relu, torch.relu_, nn.ReLU(inplace=True), lambda h: h.relu()])
def test_smooth_relu_changes_the_derivative_alone(relu):
    h = image(-2, 0, 2).requires_grad_()  # the standard deviation is 2

    with lpaa.SmoothReLU()():
        out = relu(h.clone())

    assert pixels(out) == [0, 0, 2]
    slope = 1 / (1 + math.exp(-4))
    assert pixels(torch.autograd.grad(out.sum(), h)[0]) == [1 - slope, 0.5, slope]


def test_resize_pad_equals_resize_then_pad_then_resize():
    points, _ = small_batch(2, (3, 40, 60))
    draws = torch.tensor([[0.4, 0.5, 0.9, 0.3], [0.6, 0.5, 0.9, 0.3]], dtype=torch.float64)
    keys = SimpleNamespace(on_host=lambda: SimpleNamespace(uniform=lambda _: draws))

    viewed = ResizePad()(points, SimpleNamespace(keys=keys))

    # Canvas 44 × 66. Sides 40 + ⌊0.5·4⌋ and 60 + ⌊0.5·6⌋. Top ⌊0.9·2⌋ = 1, left ⌊0.3·3⌋ = 0.
    padded = F.pad(F.interpolate(points[:1], (42, 63), mode="bilinear"), (0, 3, 1, 1))
    torch.testing.assert_close(viewed[:1], F.interpolate(padded, (40, 60), mode="bilinear"))
    assert torch.equal(viewed[1], points[1])  # 0.6 is above the probability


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
