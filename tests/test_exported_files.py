"""Files as engineers really export them, against the modules that they came from."""

import io
import zipfile

import numpy as np
import pytest
import torch
from helpers import Apply, seeded, small_batch
from onnxruntime.quantization import QuantType, quantize_dynamic
from timm.layers import DropPath, ScaledStdConv2d
from torch import nn
from torch.testing import assert_close
from torchvision.ops import StochasticDepth

import lpaa
from lpaa.models.checkpoints import read_checkpoint, trained, unwrapped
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


@pytest.mark.parametrize("layer", [DropPath(0.2), StochasticDepth(0.2, "row")])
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

    def test_a_top_list_is_refused(self):
        with pytest.raises(lpaa.InputError, match="without topk"):
            answers(onnx(lambda logits: tuple(logits.topk(3))))

    def test_dynamic_quantisation_sees_each_image_alone(self):
        quantize_dynamic(onnx(torch.clone), "q.onnx", weight_type=QuantType.QUInt8)
        images = X * torch.linspace(0.2, 1, 5).view(5, 1, 1, 1)

        alone = torch.cat([answers("q.onnx", image[None]) for image in images])

        assert torch.equal(answers("q.onnx", images), alone)


def test_a_checkpoint_from_numpy_1_with_ema_weights(work, caplog):
    weights, averaged = NET.state_dict(), net(1).state_dict()
    saved = {"model_ema": averaged, "model": weights, "best": np.float64(0.9)}
    torch.save(saved, content := io.BytesIO())
    with zipfile.ZipFile(content) as new, zipfile.ZipFile("old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))

    assert_close(read_checkpoint(work / "old.pt"), weights)
    assert "holds model and model_ema. Using model." in caplog.text


def test_a_checkpoint_of_an_averaged_model(work):
    saved = torch.optim.swa_utils.AveragedModel(NET).state_dict()

    weights = unwrapped(saved, NET.state_dict())

    assert_close(trained(lambda: net(1), weights, work)(X), NET(X))
