import pytest
import torch
from helpers import EPS, Apply, gradient, small_batch, small_net
from torch import nn

import lpaa
from lpaa.engine.probes import probe

X, Y = small_batch()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lpaa", {"eps": 16}, "write 16/255"),
        ("lpaa", {"eps": 0}, "above 0"),
        ("lpaa", {"eps": float("nan")}, "eps must be a number"),
        ("lpaa", {"alpha": 1.6}, "1.6/255"),
        ("lpaa", {"steps": 2.5}, "whole number"),
        ("lpaa", {"p": 95}, "from 0 to 1"),
        ("lpaa", {"clip": "no"}, "true or false"),
        ("lpaa", {"init": "best"}, "one of none, random"),
        ("mifgsm", {"beta": 35}, "no setting 'beta'"),
        ("lpa+", {}, "No attack is named ''"),
        ("gmi+pi", {}, "each has its own init"),
        ("dim+dim", {}, "twice"),
    ],
)
def test_bad_settings(name, settings, message):
    with pytest.raises(lpaa.InputError, match=message):
        lpaa.get_attack(name, **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": X * 255}, r"lie in \[0, 1\]"),
        ({"images": X - 0.5}, r"lie in \[0, 1\]"),
        ({"images": X * torch.nan}, r"lie in \[0, 1\]"),
        ({"images": (X * 255).byte()}, "images / 255"),
        ({"images": X[0]}, r"image\[None\]"),
        ({"images": X.permute(0, 2, 3, 1)}, "cannot take images of shape"),
        ({"labels": [0, 1, 5]}, "Label 5, of image 2"),
        ({"labels": [0, 1, -100]}, "Label -100"),
        ({"labels": [0, 1]}, "3 whole numbers"),
        ({"ids": ["a", "b", "a"]}, "'a' is repeated"),
        ({"model": "resnet50"}, "load_model"),
        ({"precision": "half"}, "one of auto"),
    ],
)
def test_bad_calls_fail_before_any_gradient(changes, message):
    call = {"model": small_net(), "images": X, "labels": Y} | changes

    with pytest.raises(lpaa.InputError, match=message):
        lpaa.LPAA().run(**call, on_gradients=lambda _: pytest.fail("took a gradient"))


def test_a_model_without_gradients_is_named_as_such():
    class Detached(nn.Sequential):
        def forward(self, images):
            return super().forward(images.detach())

    with pytest.raises(lpaa.InputError, match="no gradient"):
        lpaa.MIFGSM()(Detached(*small_net()), X, Y)


def test_a_zero_gradient_warns_and_a_nan_one_fails():
    model = small_net()
    model[0].weight.data.zero_()
    with pytest.warns(UserWarning, match="is zero"):
        assert torch.equal(lpaa.MIFGSM()(model, X, Y), X)

    model[0].weight.data.fill_(torch.nan)
    with pytest.raises(lpaa.InputError, match="not finite"):
        lpaa.MIFGSM()(model, X, Y)


def test_a_random_start_hides_no_zero_gradient_and_a_rule_no_nan():
    class Scaled(lpaa.Rule):
        def __call__(self, state, direction):
            return direction / direction.abs().amax()

    model = small_net()
    model[0].weight.data.zero_()

    with pytest.warns(UserWarning, match="is zero"):
        lpaa.PGD()(model, X, Y)
    with pytest.raises(lpaa.InputError, match="a step that is not finite"):
        lpaa.get_attack(Scaled())(model, X, Y)


def own(kind, call, **members):
    return type("Mine", (kind,), {"__call__": lambda self, *given: call(*given), **members})()


CHANGED_BY = {
    "filter": lambda change: own(lpaa.Filter, change),
    "estimator": lambda change: own(
        lpaa.Estimator, lambda step: change(step.mean_gradient(step.attack.sampler))
    ),
    "rule": lambda change: own(lpaa.Rule, lambda _, direction: change(direction).sign()),
    "view": lambda change: own(lpaa.View, lambda points, _: change(points)),
    "sampler": lambda change: own(lpaa.Sampler, lambda rows: change(rows.images + rows.delta)),
    "init": lambda change: own(lpaa.Init, lambda _, chunk: lpaa.Start(change(chunk.images * 0))),
}


@pytest.mark.parametrize("slot", ["filter", "estimator", "rule"])
@pytest.mark.parametrize("change", [lambda d: d[0], lambda d: d[:1], lambda d: d[..., 1:]])
def test_one_images_direction_is_not_given_to_the_others(slot, change):
    with pytest.raises(lpaa.InputError, match="Mine must give one result per image"):
        lpaa.get_attack(CHANGED_BY[slot](change))(small_net(), X, Y)


@pytest.mark.parametrize("slot", [slot for slot in CHANGED_BY if slot != "rule"])
def test_a_part_must_give_a_tensor(slot):
    with pytest.raises(lpaa.InputError, match="Mine must give a tensor; got ndarray"):
        lpaa.get_attack(CHANGED_BY[slot](lambda d: d.detach().numpy()))(small_net(), X, Y)


@pytest.mark.parametrize("slot", CHANGED_BY)
def test_a_part_may_work_in_another_dtype(slot):
    model, x = small_net(dtype=torch.float32), X.float()
    attack = lpaa.get_attack(CHANGED_BY[slot](torch.Tensor.double), steps=1)

    assert torch.equal(attack(model, x, Y), lpaa.FGSM()(model, x, Y))


@pytest.mark.parametrize("keepdim", [False, True])
def test_a_mean_over_probes_is_not_taken_for_probes(keepdim):
    def too_soon(step):
        sampler = lpaa.get_attack("lpa", n=2).sampler
        return step.mean_gradient(sampler, lambda rows, x: rows.gradient(x).mean(0, keepdim))

    with pytest.raises(lpaa.InputError, match="a gradient per probe and image"):
        lpaa.get_attack(own(lpaa.Estimator, too_soon))(small_net(), X, Y, batch_size=64)


def test_a_view_may_write_to_its_points():
    mask = X[0, 0] > 0.5
    in_place, pure = (
        lpaa.get_attack(CHANGED_BY["view"](change))(small_net(), X, Y)
        for change in (lambda x: x.mul_(mask), lambda x: x * mask)
    )

    assert torch.equal(in_place, pure)


def test_a_direction_may_be_grey_and_a_start_shared():
    grey = lpaa.get_attack(CHANGED_BY["filter"](lambda d: d.mean(1, keepdim=True)), steps=1)
    shared = own(lpaa.Init, lambda *_: lpaa.Start(momentum=torch.full(X.shape[1:], 1e9)))
    middle = X / 2 + 0.25

    signs = gradient(small_net(), middle, Y).mean(1, keepdim=True).sign()
    assert torch.allclose(grey(small_net(), middle, Y), middle + EPS * signs)
    assert torch.allclose(lpaa.Attack(init=shared)(small_net(), middle, Y), middle + EPS)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"sampler": lpaa.LPA}, "sampler takes an instance of lpaa.Sampler"),
        ({"filters": (abs,)}, "filters takes an instance of lpaa.Filter"),
        ({"views": own(lpaa.View, None)}, "views must be a tuple"),
        ({"sampler": own(lpaa.Sampler, None, n=0)}, "Mine's n must be a whole number"),
        ({"views": (own(lpaa.View, None, copies=2.0),)}, "Mine's copies must be a whole number"),
        ({"init": own(lpaa.Init, lambda _, chunk: chunk.images)}, "Mine must give an lpaa.Start"),
    ],
)
def test_a_misplaced_part_is_named(parts, message):
    with pytest.raises(lpaa.InputError, match=message):
        lpaa.Attack(**parts)(small_net(), X, Y)


def test_the_command_line_names_what_stops_a_gradient(cli, work):
    (work / "other.py").write_text(
        "import torch\n"
        "from helpers import Apply\n"
        "through = Apply(lambda images: torch.from_numpy(images.numpy()))\n"
        "def net(): return torch.nn.Sequential(through, torch.nn.Flatten())\n"
    )

    status, _, error = cli("attack", "data", "--surrogate=other.py:net", "--out=run", "--force")

    assert status == 2
    assert "cannot take its gradient: Can't call numpy()" in error


def test_scores_that_once_sum_to_one_are_no_probabilities():
    def halves(images):
        return images.mean((2, 3))[:, :2] / 2  # which sum to 1 on a white image

    model = Apply(halves)

    assert probe(model, (3, 12, 12)).model is model
