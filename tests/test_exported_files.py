"""Files as engineers really export them, against the modules that they came from."""

import pytest
import torch
from helpers import Apply, gradient, seeded, small_batch
from onnxruntime.quantization import QuantType, quantize_dynamic
from timm.layers import DropPath, ScaledStdConv2d, drop_path
from torch import nn
from torch.testing import assert_close
from torchvision.ops import StochasticDepth

import lpaa
from lpaa.models.inspected import Inspected

pytestmark = pytest.mark.usefixtures("work")

X = small_batch(5, dtype=torch.float32)[0]


def net(seed=0):
    with seeded(seed):
        return nn.Sequential(nn.Conv2d(3, 4, 5), nn.Tanh(), nn.Flatten(), nn.Linear(256, 5)).eval()


NET = net()


def pt2(*layers, example=X[:2], training=False):
    program = torch.export.export(nn.Sequential(*layers).train(training), (example,))
    NET.eval()
    torch.export.save(program, "m.pt2")
    return Inspected(lpaa.load_model("m.pt2"), (12, 12))


def onnx(last, **options):
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
    torch.onnx.export(nn.Sequential(NET, Apply(last)).eval(), (X[:1],), "m.onnx", **free | options)
    return "m.onnx"


def answers(file, images=X):
    return Inspected(lpaa.load_model(file), (12, 12))(images)


class Drops(nn.Module):
    def forward(self, images):
        return drop_path(images, 0.2, self.training)


class Noisy(nn.Module):
    def forward(self, images):
        noisy = images + torch.randn_like(images) if self.training else images
        return nn.functional.dropout(noisy, 0.1, self.training)


@pytest.mark.parametrize("layer", [DropPath(0.2), StochasticDepth(0.2, "row"), Drops(), Noisy()])
def test_stochastic_depth_that_was_exported_on_is_refused(layer):
    with pytest.raises(lpaa.InputError, match=r"m\.pt2: it was exported in train mode"):
        pt2(layer, NET, training=True)

    assert_close(pt2(layer, NET)(X), NET(X))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("tracks", [False, True])
def test_instance_norms_run_as_in_eval_mode(tracks, training):
    norm = nn.InstanceNorm2d(3, track_running_stats=tracks)

    found = pt2(norm, NET, training=training)(X)

    assert_close(found, NET(norm.eval()(X)))


def test_standardised_weights_are_no_batch_statistics():
    with seeded(0):
        layer = ScaledStdConv2d(3, 3, 3)

    assert_close(pt2(layer, NET)(X), NET(layer(X)))
    with pytest.raises(lpaa.InputError, match="depend on its neighbours"):
        pt2(nn.BatchNorm2d(3, track_running_stats=False), NET)


def test_a_pt2_of_bytes_and_channels_last():
    pixels = (X * 255).byte()
    first = Apply(lambda images: images.permute(0, 3, 1, 2).float() / 255)

    model = pt2(first, NET, example=pixels[:2].permute(0, 2, 3, 1))

    assert_close(model(pixels / 255), NET(pixels / 255))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["m.pt2", "m.onnx"])
def test_bytes_are_scaled_once_whatever_is_stated(file):
    pixels, first = (X * 255).byte(), Apply(lambda images: images.float() / 255)
    pt2(first, NET, example=pixels[:2])
    torch.onnx.export(nn.Sequential(first, NET).eval(), (pixels[:2],), "m.onnx", dynamo=False)

    for stated in ("", ",std=1/255", ",mean=0,std=1"):
        assert_close(answers(file + stated, pixels / 255), NET(pixels / 255))
    with pytest.raises(lpaa.InputError, match="takes bytes"):
        answers(f"{file},mean=imagenet,std=imagenet")


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("offset", [-1, 30])
def test_a_fixed_batch_keeps_the_logit_behind_its_sigmoid(batch, offset):
    binary = nn.Sequential(NET, Apply(lambda logits: logits[:, :1] + offset))

    model = pt2(binary, nn.Sigmoid(), example=X[:batch])

    assert_close(model(X).diff(), binary(X))
    attack, labels = lpaa.FGSM(loss="logit"), torch.ones(5, dtype=torch.long)
    found = attack(model.model, X, labels, precision="fused")
    assert_close(found, attack(binary, X, labels))


def test_a_fixed_batch_may_be_normalised_in_place():
    model = pt2(Apply(lambda images: images.sub_(0.5)), NET, example=X[:1].clone())

    labels = torch.arange(5)
    assert_close(gradient(model, X, labels), gradient(lambda x: NET(x - 0.5), X, labels))


@pytest.mark.parametrize("last", [lambda z: z.topk(3), lambda z: (*z.softmax(1).max(1), z)])
def test_a_pt2_of_top_scores_is_refused(last):
    with pytest.raises(lpaa.InputError, match="top scores and their classes"):
        pt2(NET, Apply(last))


def test_a_maximum_over_views_is_no_top_score():
    def last(logits):
        return torch.stack([logits, -logits]).max(0)[0]

    assert_close(pt2(NET, Apply(last))(X), NET(X).abs())


def test_a_pt2_may_compute_with_its_sizes():
    def last(images):
        side = images.shape[2]
        return images.sum((2, 3)) / torch.sym_float(torch.sym_max(side, images.shape[3]))

    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    torch.export.save(
        torch.export.export(Apply(last), (X[..., :9],), dynamic_shapes=[free]), "m.pt2"
    )

    assert_close(answers("m.pt2"), X.sum((2, 3)) / 12)


def test_a_half_pt2_that_casts():
    half = net().half()

    assert_close(pt2(Apply(torch.Tensor.half), half)(X), half.float().eval()(X))


def test_logits_are_found_behind_a_list():
    last = Apply(lambda logits: {"hidden": [-logits, None, (logits * 2,)], "logits": logits})

    assert_close(pt2(NET, last)(X), NET(X))
    with pytest.raises(lpaa.InputError, match="none is 'logits'"):
        pt2(NET, Apply(lambda logits: {"out": logits}))


@pytest.mark.filterwarnings("ignore")
class TestOnnx:
    @pytest.mark.parametrize(
        "last",
        [
            lambda logits: logits.view(1, -1),
            lambda logits: logits.view(1, 5),
            lambda logits: logits.squeeze(0),
        ],
    )
    def test_scores_are_found(self, last):
        assert_close(answers(onnx(last)), NET(X))

    def test_a_confidence_is_passed_over_but_not_a_binary_score(self):
        def last(logits):
            return logits.amax(1), logits

        assert_close(answers(onnx(last, output_names=["confidence", "scores"])), NET(X))
        assert answers(onnx(last, output_names=["score", "features"])).shape == (5, 2)

    def test_percentages_become_logits(self):
        found = answers(onnx(lambda logits: logits.softmax(1) * 100))

        assert_close(found.softmax(1), NET(X).softmax(1))

    @pytest.mark.parametrize("last", [lambda z: tuple(z.topk(3)), lambda z: (*z.max(1), z)])
    def test_top_scores_are_refused(self, last):
        with pytest.raises(lpaa.InputError, match="without topk"):
            answers(onnx(last, dynamic_axes=None))

    def test_dynamic_quantisation_sees_each_image_alone(self):
        quantize_dynamic(onnx(torch.clone), "q.onnx", weight_type=QuantType.QUInt8)
        images = X * torch.linspace(0.2, 1, 5).view(5, 1, 1, 1)

        alone = torch.cat([answers("q.onnx", image[None]) for image in images])

        assert torch.equal(answers("q.onnx", images), alone)
