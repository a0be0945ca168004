import pytest
import torch
from helpers import small_batch, small_net
from torch import nn

import lpaa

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
