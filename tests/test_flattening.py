"""Models that flatten a map with `view` or `squeeze`, as those written by hand often do."""

import pytest
import torch
from helpers import GPUS, Apply, engine_for, gradient, seeded, small_batch
from test_fast_paths import errors
from torch import nn
from torch.testing import assert_close

import lpaa
from lpaa.bench.predict import logits_for
from lpaa.engine.engine import Engine
from lpaa.engine.forward import FusedForward
from lpaa.models.inspected import Inspected


def flatten(maps):
    return maps.view(len(maps), -1)


def lenet(channels=3, flatten=flatten):
    with seeded(0):
        layers = nn.Conv2d(channels, 8, 5), nn.Tanh(), nn.MaxPool2d(2), Apply(flatten)
        return nn.Sequential(*layers, nn.Linear(128, 5)).eval()


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("channels", [1, 3])
def test_it_takes_a_fast_path(channels, device):
    found = errors(lenet(channels), "fused", (channels, 12, 12), device=device)

    assert found.max() < (1e-4 if device == "cpu" else 0.1)


def test_it_is_scored_on_fused_kernels():
    images, model = small_batch(3, dtype=torch.float32)[0], lenet()

    with torch.no_grad():
        assert_close(FusedForward(model, images.shape[1:])(images), model(images))


@pytest.mark.parametrize("through_view", [False, True])
def test_a_write_that_a_copy_would_lose_keeps_the_exact_path(through_view):
    def shared(maps):
        flat = flatten(maps)
        (flat if through_view else maps).mul_(1.01)
        return maps.flatten(1) if through_view else flat

    (images, labels), model = small_batch(2, dtype=torch.float32), lenet(flatten=shared)
    model[2] = nn.AvgPool2d(2)

    result = lpaa.FGSM().run(model, images, labels, precision="fused")

    assert result.precision == "fp32"


@pytest.mark.parametrize("defense", ["bit", "jpeg", "resize-pad", None])
def test_grey_images_reach_it_in_the_usual_layout(defense):
    model = lenet(1)
    pixels = (small_batch(2, (12, 12, 1))[0] * 255).byte().permute(0, 3, 1, 2)
    usual = pixels.clone(memory_format=torch.contiguous_format)
    chosen, forgiving = defense and lpaa.get_defense(defense), lenet(1, nn.Flatten())

    found = logits_for(model, pixels, chosen, "ab")

    assert_close(found, logits_for(forgiving, usual, chosen, "ab"))


def test_so_do_points_of_a_view():
    model, (images, labels) = lenet(1), small_batch(2, (1, 12, 12), dtype=torch.float32)
    engine = Engine(model, lpaa.Objective(), images.shape[1:], workload=0)

    found = engine.evaluate(images.clone(memory_format=torch.channels_last), labels).gradient

    assert_close(found, gradient(model, images, labels))


def pooling(flatten, *last):
    with seeded(0):
        layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), Apply(flatten)
        return nn.Sequential(*layers, nn.Linear(8, 5), *last).eval()


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("last", [nn.Identity(), nn.BatchNorm1d(5), nn.Softmax(1)])
def test_a_model_that_squeezes_takes_a_lone_image(last, precision):
    images, labels = small_batch(1, dtype=torch.float32)
    squeezing, usual = (pooling(each, last) for each in (torch.squeeze, nn.Flatten()))
    engine = engine_for(squeezing, precision=precision)

    found = engine.evaluate(images, labels)

    assert_close(found, engine_for(usual, precision="fp32").evaluate(images, labels))
    assert (engine.precision, engine.gradients) == (precision, 1)
    assert_close(Inspected(squeezing, (12, 12))(images), Inspected(usual, (12, 12))(images))


def test_so_does_its_export_with_a_batch_of_one(tmp_path):
    images, file = small_batch(3, dtype=torch.float32)[0], tmp_path / "net.pt2"
    torch.export.save(torch.export.export(pooling(torch.squeeze), (images[:1],)), file)

    assert_close(lpaa.load_model(str(file))(images), pooling(nn.Flatten())(images))


def test_it_may_draw_random_numbers():
    model = pooling(torch.squeeze, Apply(lambda logits: logits + torch.randn_like(logits)))

    assert Inspected(model, (12, 12)).classes == 5


@pytest.mark.parametrize("rows", [2, 3])
def test_a_model_of_one_batch_size_is_refused(rows):
    model = pooling(lambda maps: maps.view(rows, 8))

    with pytest.raises(lpaa.InputError, match="cannot take images"):
        lpaa.FGSM()(model, *small_batch(4, dtype=torch.float32))


def test_a_wrong_size_that_a_view_turns_into_rows_is_refused():
    model = lenet(flatten=lambda maps: maps.view(-1, 128))

    with pytest.raises(lpaa.InputError, match="4 rows for one image"):
        lpaa.FGSM()(model, *small_batch(2, (3, 20, 20), dtype=torch.float32))


def test_pairing_hides_no_batch_statistics():
    model = pooling(
        lambda maps: nn.functional.batch_norm(maps, None, None, training=True)[..., 0, 0]
    )

    with pytest.raises(lpaa.InputError, match="depend on its neighbours"):
        lpaa.FGSM()(model, *small_batch(2, dtype=torch.float32))
