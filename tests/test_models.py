"""Every form of MODEL gives what its own library gives."""

import argparse
import io
import json
import pickle
import zipfile

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from helpers import Apply, Touches, gradient, seeded, small_batch, small_net
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torchvision.transforms.functional import normalize

import lpaa
from lpaa.data.images import read_image
from lpaa.demo.run import PHOTOS
from lpaa.engine.forward import fused_forward
from lpaa.models.identity import describe, is_same_network
from lpaa.models.inspected import Inspected
from lpaa.models.specs import IMAGENET, Spec

X, Y = small_batch(5, dtype=torch.float32)


def net(seed=0):
    return small_net(seed, torch.float32)


def test_settings_read_the_same_as_text_and_as_keywords():
    text = "a, b.onnx,size=20x30,mean=imagenet,std=0.5,1/4,1,background=true"
    stated = {"size": (20, 30), "mean": IMAGENET["mean"], "std": [0.5, 0.25, 1], "background": True}

    assert (
        Spec.parse(text) == Spec.parse("a, b.onnx", **stated) == Spec.parse(str(Spec.parse(text)))
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18,sise=3", "no setting 'sise'"),
        ("resnet18,mean=123.7", "123.7/255"),
        ("resnet18,std=0", "std must be"),
        ("resnet18,checkpoint=gone.pt", "no file gone.pt"),
        ("weights.pth", "resnet18,checkpoint=weights.pth"),
        ("microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("torchvision:resnet5", "Did you mean resnet50"),
        ("torchvision:resnet50.V3", "IMAGENET1K_V2"),
        ("nets.py", "nets.py:function"),
        ("nets.py:fourth", "defines no 'fourth'"),
        ("nets.py:torch", "failed"),
        ("gone.onnx", "no file"),
    ],
)
def test_a_wrong_name_gets_its_cure(work, name, message):
    with pytest.raises(lpaa.InputError, match=message):
        lpaa.load_model(name)


@pytest.mark.parametrize("wrap", ["plain", "safetensors", "lightning"])
@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_fine_tuned_checkpoint_brings_its_class_count(work, library, wrap):
    network = torchvision.models.resnet18(num_classes=7).eval()
    file, weights = "w.safetensors" if wrap == "safetensors" else "w.pt", network.state_dict()
    if wrap == "lightning":
        inner = {f"model._orig_mod.{key}": tensor for key, tensor in weights.items()}
        weights = {"state_dict": inner, "epoch": 3, "best": np.float64(0.9)}
    (save_file if wrap == "safetensors" else torch.save)(weights, file)

    model = lpaa.load_model(f"{library}:resnet18,checkpoint={file},size=12")

    assert_close(model(X), network(normalize(X, **IMAGENET)))


def test_torchvision_records_its_weights_and_takes_their_preprocessing(work, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    network = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(work))
    (work / "hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), work / "hub/checkpoints" / weights.url.rpartition("/")[2])
    images = torch.rand(1, 3, 224, 224)

    model = lpaa.load_model("torchvision:squeezenet1_1")

    assert (model.name, model.size) == ("torchvision:squeezenet1_1.IMAGENET1K_V1", (224, 224))
    assert_close(model(images), network(weights.transforms(resize_size=224)(images)))


def test_a_grey_checkpoint_needs_its_own_statistics(work):
    network = timm.create_model("resnet10t", in_chans=1, num_classes=2).eval()
    torch.save(network.state_dict(), "w.pt")

    with pytest.raises(lpaa.InputError, match="for 1 channels"):
        lpaa.load_model("resnet10t,checkpoint=w.pt")
    model = lpaa.load_model("resnet10t,checkpoint=w.pt,mean=0,std=1,size=12")
    assert Inspected(model, (12, 12)).shape == (1, 12, 12)


def test_a_checkpoint_runs_no_code(work):
    torch.save({"state_dict": {"centres": torch.ones(8, 3)}, "extra": Touches()}, "w.pt")
    torch.save([net(), Touches()], "whole.pt")

    assert lpaa.load_model("nets.py:first,checkpoint=w.pt").network.centres.eq(1).all()
    with pytest.raises(lpaa.InputError, match="will not run"):
        lpaa.load_model("resnet18,checkpoint=whole.pt")
    assert not (work / "touched").exists()


def test_a_function_gets_unit_images_unless_told_otherwise(work):
    (work / "layers.py").write_text("from torch.nn import Flatten")
    (work / "m.py").write_text("from layers import Flatten\ndef build():\n    return Flatten()")

    assert_close(lpaa.load_model("m.py:build")(X), X.flatten(1))
    stated = lpaa.load_model("m.py:build,mean=0.5,std=1/255,bgr=true,background=true")
    assert_close(stated(X), ((X[:, [2, 1, 0]] - 0.5) * 255).flatten(1)[:, 1:])


def test_a_functions_half_model_runs_in_float32_whatever_its_code_says(work):
    (work / "m.py").write_text(
        "import torch\n"
        "class Half(torch.nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.half())\n"
        "def build():\n"
        "    return Half(*torch.load('net.pt', weights_only=False)).half()"
    )
    torch.save(net(), work / "net.pt")
    model, wide = lpaa.load_model("m.py:build"), net().half().float()

    assert_close(model(X), wide(X))
    assert_close(lpaa.load_model(model)(X), wide(X))
    assert_close(lpaa.FGSM()(model, X, Y), lpaa.FGSM()(wide, X, Y))
    for precision in ("fused", "bf16"):
        assert lpaa.FGSM().run(model, X, Y, precision=precision).precision == precision
    stated = lpaa.load_model("m.py:build,mean=imagenet,std=imagenet")
    assert_close(stated(X), wide(normalize(X, **IMAGENET)))


def test_nothing_is_normalised_twice():
    once = lpaa.load_model(net(), mean="imagenet", std="imagenet")

    for model in (once, lpaa.load_model(once), lpaa.load_model(once, **IMAGENET)):
        assert_close(model(X), net()(normalize(X, **IMAGENET)))


class InDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.dropout = net(), nn.Dropout()

    def forward(self, images):
        logits = self.dropout(self.net(images.to(torch.float32) * torch.ones(1)))
        return {"features": images.chunk(2, 2)[1].amax(1), "logits": logits.view(len(images), -1)}


def export(model, file="m.pt2", example=X[:2], dynamic=False):
    shapes = ({0: torch.export.Dim.AUTO},) if dynamic else None
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=shapes), file)
    return file


@pytest.mark.parametrize("dynamic", [False, True])
def test_pt2_takes_any_batch_and_gives_the_same_attack(work, dynamic):
    model = lpaa.load_model(export(net(), dynamic=dynamic))
    attack = lpaa.get_attack("mifgsm", lpaa.SmoothReLU(), steps=1)

    assert model.size == (12, 12)
    assert_close(model(X), net()(X))
    result = attack.run(model, X, Y, precision="fused")
    assert result.precision == "fused"
    assert (result.images != attack(net(), X, Y)).float().mean() < 0.01


def test_pt2_from_training_mode_runs_in_eval_mode(work):
    assert_close(lpaa.load_model(export(InDict().train()))(X), net()(X))


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext"])
def test_pt2_of_real_networks(work, name):
    network, images = timm.create_model(name).eval(), torch.rand(3, 3, 160, 160)

    assert_close(
        lpaa.load_model(export(network, example=images[:2], dynamic=True))(images), network(images)
    )


def edited(file, name, edit):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(content := io.BytesIO(), "w") as new:
        for each in old.namelist():
            new.writestr(each, edit(old.read(each)) if each.endswith(name) else old.read(each))
    file.write_bytes(content.getvalue())


def test_pt2_runs_no_code(work):
    file = work / export(net(), dynamic=True)
    edited(file, "sample_inputs/model.pt", lambda _: pickle.dumps(Touches()))
    edited(
        file,
        "model.json",
        lambda text: text.replace(b"Symbol(", b"open('touched','w') and Symbol("),
    )
    assert_close(lpaa.load_model(file)(X), net()(X))

    for target in (
        b"torch.os.system",
        b"torch.ops.aten.from_file.default",
        b"torch.ops.aten.save.default",
    ):
        edited(
            work / export(net()),
            "model.json",
            lambda t, to=target: t.replace(b"torch.ops.aten.tanh.default", to),
        )
        with pytest.raises(lpaa.InputError, match="not a plain tensor operation"):
            lpaa.load_model(file)
    edited(
        work / export(net()),
        "config.json",
        lambda text: text.replace(b'pickle": false', b'pickle": true'),
    )
    with pytest.raises(lpaa.InputError, match="will not run"):
        lpaa.load_model(file)
    assert not (work / "touched").exists()


class FromBytesLast(nn.Sequential):
    def forward(self, images):
        return super().forward(images.permute(0, 3, 1, 2) / 255).softmax(1)


def test_onnx_in_either_layout_is_known_as_the_same_network(work):
    torch.onnx.export(net(), (X[:2],), "first.onnx", verbose=False)
    pixels = (X * 255).byte()
    torch.onnx.export(
        FromBytesLast(net()).eval(), (pixels[:1].permute(0, 2, 3, 1),), "last.onnx", verbose=False
    )
    first, last = (Inspected(lpaa.load_model(f"{name}.onnx"), (1, 1)) for name in ("first", "last"))

    assert_close(first(X), net()(X))
    assert_close(last(pixels / 255), net()(pixels / 255).log_softmax(1))
    assert is_same_network(first.identity, Inspected(net(), (12, 12)).identity)
    assert not is_same_network(first.identity, Inspected(net(1), (12, 12)).identity)
    assert {file.name for file in first.model.files} == {"first.onnx", "first.onnx.data"}
    with pytest.raises(lpaa.InputError, match="only be a target"):
        lpaa.MIFGSM()(first.model, X, Y)


def test_a_changed_setting_or_source_is_another_model(work):
    before = describe(lpaa.load_model("nets.py:first"))
    assert describe(lpaa.load_model("nets.py:first")) == before
    (work / "nets.py").write_text((work / "nets.py").read_text().replace("-300", "-200"))

    assert describe(lpaa.load_model("nets.py:first")) != before
    assert describe(nn.LeakyReLU(0.1)) != describe(nn.LeakyReLU(0.2))


class Sure(nn.Sequential):
    def forward(self, images):
        return super().forward(images) * 3000


@pytest.mark.parametrize(
    "squash",
    [
        nn.Softmax(1),
        nn.Sigmoid(),
        Apply(lambda z: z.T.sigmoid().transpose(0, 1).reshape_as(z)),
        Apply(lambda z: z[..., None].softmax(1).squeeze_(2)),
        Apply(lambda z: z.clone().sigmoid_()),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "fused"])
def test_probabilities_are_attacked_as_their_logits_even_if_they_underflow(squash, precision):
    attack, logits = lpaa.MIFGSM(loss="logit"), Sure(net())

    found = attack(nn.Sequential(logits, squash), X, Y, precision=precision)

    assert found.equal(attack(logits, X, Y, precision=precision))
    assert not found.equal(X)


@pytest.mark.parametrize(
    "last",
    [
        nn.Identity(),
        nn.Sigmoid(),
        nn.Flatten(0),
        Apply(lambda z: z.sigmoid()[:, 0].clone()),
        Apply(lambda z: (z.sigmoid() + z.sigmoid()) / 2),
        Apply(lambda z: torch.cat([z, 2 * z], 1).softmax(1)[:, 1]),
        Apply(lambda z: z.expand(-1, 3).sigmoid().mean(1, keepdim=True)),
        Apply(lambda z: z.expand(-1, 3).sigmoid().max(1)[0]),
        Apply(lambda z: nn.functional.relu(z.sigmoid().clone(), inplace=True)),
        Apply(lambda z: z.neg().sigmoid().clone().neg_().add_(1)),
    ],
)
def test_a_single_output_is_two_classes(last):
    with seeded(0):
        single = nn.Sequential(nn.Flatten(), nn.Linear(432, 1))

    model = Inspected(nn.Sequential(single, last), (12, 12))

    assert model.classes == 2
    assert_close(model(X).softmax(1)[:, 1:], single(X).sigmoid())


def test_a_gated_logit_is_no_probability():
    def gated(images):
        return images.mean((1, 2, 3)) * torch.zeros(len(images)).sigmoid()

    assert_close(Inspected(Apply(gated), (12, 12))(X).diff()[:, 0], gated(X))


def test_a_softmax_under_torch_compile():
    model = torch.compile(nn.Sequential(net(), nn.Softmax(1)), fullgraph=True, backend="eager")

    assert_close(Inspected(model, (12, 12))(X), net()(X))


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = net(), wrap

    def forward(self, images):
        return self.wrap(self.net(images))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: {"logits": z},
        lambda z: (z, z * 0),
        lambda z: torchvision.models.InceptionOutputs(z, None),
        lambda z: z[..., None, None],
    ],
)
def test_logits_are_found_in_an_output(wrap):
    assert lpaa.FGSM()(Returns(wrap), X, Y).equal(lpaa.FGSM()(net(), X, Y))


@pytest.mark.parametrize(
    ("wrap", "named"),
    [(lambda z: {"out": z}, "dict"), (lambda z: "cat", "str"), (lambda z: z.argmax(1), "int64")],
)
def test_any_other_output_is_named(wrap, named):
    with pytest.raises(lpaa.InputError, match=named):
        lpaa.FGSM()(Returns(wrap), X, Y)


def test_a_model_of_another_size_gets_the_gradient_through_its_resize():
    model = lpaa.load_model(small_net(), size=(8, 20))
    images, labels = small_batch()

    assert_close(
        lpaa.MIFGSM()(model, images, labels), lpaa.MIFGSM()(nn.Sequential(model), images, labels)
    )


def test_the_fused_forward_pass_gives_the_models_logits():
    network, images = timm.create_model("test_resnet").eval(), torch.rand(3, 3, 160, 160)

    assert_close(
        fused_forward(network, images.shape[1:], 1000)(images), network(images), atol=1e-4, rtol=0
    )
    assert fused_forward(Returns(lambda z: z * z.sum().item()), images.shape[1:], 1000) is None


def test_a_hugging_face_folder_brings_its_processor(work):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "num_labels": 5}
    with seeded(0):
        config = ViTConfig(image_size=12, patch_size=4, initializer_range=0.3, **sizes)
        network = ViTForImageClassification(config).eval()
    for part in (network, ViTImageProcessor(size={"height": 12, "width": 12})):
        part.save_pretrained("vit")

    model = Inspected(lpaa.load_model("hf:vit"), (99, 99))
    found = lpaa.FGSM(eps=0.1).run(model, X, Y, precision="fused")

    assert (model.shape, found.precision) == ((3, 12, 12), "fused")
    assert_close(model(X), network(2 * X - 1).logits)
    for file in ("vit/model.safetensors", "own.pt"):  # their keys differ
        torch.save(network.state_dict(), "own.pt")
        assert_close(lpaa.load_model(f"hf:vit,checkpoint={file}")(X), model(X))
    torch.save(network.state_dict() | {"classifier.bias": torch.ones(4)}, "other.pt")
    with pytest.raises(lpaa.InputError, match=r"lacks a fitting classifier\.bias"):
        lpaa.load_model("hf:vit,checkpoint=other.pt")
    signs = gradient(lambda images: network(2 * images - 1).logits, X, Y).sign()
    assert found.images.isclose((X + 0.1 * signs).clamp(0, 1)).float().mean() > 0.99


@pytest.mark.pretrained
def test_hugging_face_as_surrogate_and_target(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    repository = "microsoft/resnet-50"
    model = lpaa.load_model(f"hf:{repository}")
    out = lpaa.run_attack(lpaa.MIFGSM(steps=3), model, PHOTOS, tmp_path / "run")
    table = lpaa.score(out, model)

    files = sorted(out.glob("*/*.png"))
    pixels = AutoImageProcessor.from_pretrained(repository)(
        [Image.open(file) for file in files], do_resize=False, return_tensors="pt"
    )
    with torch.no_grad():
        theirs = AutoModelForImageClassification.from_pretrained(repository)(**pixels).logits
    assert_close(model(torch.stack([*map(read_image, files)]) / 255), theirs, atol=1e-3, rtol=0)
    right = theirs.argmax(1).view(2, 3) == lpaa.load_data(out).labels
    assert [table["clean_correct"][0], 3 - table["fooled_all"][0]] == right.sum(1).tolist()
    assert table["fooled"][0] > 0


@pytest.mark.pretrained
def test_an_onnx_export_of_the_surrogate_is_white_box(work, cli):
    model = lpaa.load_model("resnet18.tv_in1k")
    torch.onnx.export(model.network, (torch.rand(1, 3, 224, 224),), "m.onnx", verbose=False)
    out = lpaa.run_attack(lpaa.FGSM(eps=1 / 255), model, PHOTOS, "run")

    (row,) = json.loads(
        cli("score", out, "--target", "m.onnx,mean=imagenet,std=imagenet", "--json")[1]
    )["targets"]

    session, saved = onnxruntime.InferenceSession("m.onnx"), lpaa.load_data(out)
    inputs = normalize(saved.images(), **IMAGENET).numpy()
    theirs = [
        session.run(None, {session.get_inputs()[0].name: x[None]})[0].argmax() for x in inputs
    ]
    assert (row["white_box"], row["fooled_all"]) == (True, (saved.labels.numpy() != theirs).sum())


def test_each_file_gets_its_own_neighbours_and_their_edits_count(work):
    for version, factor in (("v1", 1), ("v2", 2)):
        (work / version).mkdir()
        (work / version / "factor.py").write_text(f"FACTOR = {factor}")
        (work / version / "m.py").write_text(
            f"import factor, torch, {version}.factor\nfrom .factor import FACTOR\n"
            "def build():\n    return torch.nn.Threshold(9, factor.FACTOR)"
        )
    first, second = (lpaa.load_model(f"{version}/m.py:build") for version in ("v1", "v2"))

    assert (first.network.value, second.network.value) == (1, 2)
    (work / "v2/factor.py").write_text("FACTOR = 2  # edited")
    assert lpaa.load_model("v2/m.py:build").source_sha256 != second.source_sha256


def test_a_wrapped_module_is_still_the_users(work):
    assert not lpaa.load_model(lpaa.load_model(net(), size=12)).published


def test_a_transformer_trained_at_another_size(work):
    network = timm.create_model("test_vit", img_size=32).eval()
    torch.save({"model": network.state_dict(), "args": argparse.Namespace(out=work)}, "w.pt")
    images = torch.rand(2, 3, 32, 32)

    assert_close(
        lpaa.load_model("test_vit,checkpoint=w.pt,size=32,mean=0,std=1")(images), network(images)
    )
