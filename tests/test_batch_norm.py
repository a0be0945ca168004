"""Norms in the layouts whose gradient PyTorch scrambles on a CPU, against finite differences."""

import copy

import pytest
import timm
import torch
from helpers import seeded, small_batch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lpaa
from lpaa.engine.engine import Engine


class ThroughTokens(nn.Module):
    """Tokens lie channels-last, before the norm or after it."""

    def __init__(self, norm, *, before):
        super().__init__()
        self.first, self.norm, self.head = nn.Conv2d(3, 8, 1), norm, nn.Linear(8, 5)
        self.mix, self.before = nn.Linear(8, 8), before

    def forward(self, x):
        x = self.first(x)
        if self.before:
            x = self.mix(x.flatten(2).mT).mT.view(x.shape)
            return self.head(self.norm(x).contiguous().sin().mean((2, 3)))
        return self.head(self.mix(self.norm(x).flatten(2).mT.contiguous()).sin().mean(1))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def assert_is_the_slope(model, precision, shape=(3, 4, 6), reference=None):
    images, labels = small_batch(1, shape, dtype=torch.float32)
    engine = Engine(
        model.eval(), lpaa.Objective(), images.shape[1:], workload=0, precision=precision
    )
    gradient = engine.evaluate(images, labels).gradient.double()

    exact, step = copy.deepcopy(reference or model).double(), 1e-6 * gradient / gradient.norm()
    ahead, behind = (lpaa.Objective()([exact], images + each, labels) for each in (step, -step))
    assert engine.precision == precision
    assert (ahead - behind).item() / 2e-6 == pytest.approx(gradient.norm().item(), rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("kind", "tracks"),
    [(nn.BatchNorm2d, True), (nn.InstanceNorm2d, False), (nn.InstanceNorm2d, True)],
)
def test_one_images_gradient_through_a_norm(kind, tracks, before, precision):
    with seeded(0):
        model = ThroughTokens(kind(8, track_running_stats=tracks), before=before)

    assert_is_the_slope(model, precision)


@pytest.mark.parametrize("form", ["checkpointed", "exported"])
def test_a_norm_is_found_in_any_form_of_model(form):
    with seeded(0):
        plain = ThroughTokens(nn.BatchNorm2d(8), before=False).eval()
    if form == "checkpointed":
        model = Checkpointed(plain)
    else:
        model = torch.export.export(plain, (torch.rand(1, 3, 4, 6),)).run_decompositions().module()
        model.eval = model.train = lambda *_: model

    assert_is_the_slope(model, "fp32", reference=plain)


@pytest.mark.parametrize("precision", ["fp32", "fused"])
def test_one_images_gradient_through_xcit(precision):
    with seeded(0):
        model = timm.create_model("xcit_nano_12_p16_224", num_classes=5, depth=1)

    assert_is_the_slope(model, precision, (3, 64, 64))
