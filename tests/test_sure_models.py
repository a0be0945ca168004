"""Gradients as faint as those of a long targeted attack's last steps."""

import pytest
import torch
from helpers import gradient, small_batch
from test_fast_paths import architecture, needs_vnni, needs_x86

import lpaa
from lpaa.engine.check import agreement
from lpaa.engine.engine import Engine

PATHS = ["int8", "int8-backward", "bf16", pytest.param("int8-mixed", marks=needs_vnni)]


def sure_of_class_4(lead):
    model = architecture("convnext_atto")
    model.head.fc.bias.data[4] += lead
    return model


def evaluated(model, precision, images, labels):
    options = {"workload": 0, "core_rows": 2, "precision": precision}
    engine = Engine(model, lpaa.Objective(), images.shape[1:], **options)
    found = engine.evaluate(images, labels)
    assert engine.precision == precision
    return found


@needs_x86
@pytest.mark.parametrize("precision", PATHS)
@pytest.mark.parametrize("lead", [50, 90])
def test_rounding_keeps_a_faint_gradient_beside_a_usual_one(precision, lead):
    model, labels = sure_of_class_4(lead), torch.tensor([4, 0])
    images = small_batch(2, (3, 64, 64), dtype=torch.float32)[0]

    found = evaluated(model, precision, images, labels)

    # Where the label leads by this much, cross-entropy is the others' odds.
    points = images[:1].double().requires_grad_()
    logits = model.double()(points)
    odds = (logits[0, :4] - logits[0, 4]).exp().sum()
    expected = torch.autograd.grad(odds, points)[0], gradient(model, images.double(), labels)[1:]
    assert agreement(found.gradient, torch.cat(expected)).min() > 0.95
    assert float(found.loss[0]) == pytest.approx(float(odds.detach()), rel=0.5, abs=0)


@needs_x86
def test_a_gradient_that_float32_cannot_hold_is_zero_and_no_residue():
    model, images = sure_of_class_4(200), small_batch(1, (3, 64, 64), dtype=torch.float32)[0]

    assert not evaluated(model, "int8", images, torch.tensor([4])).gradient.any()
