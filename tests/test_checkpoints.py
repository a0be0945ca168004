"""Weights as training scripts really save them, against the networks that they came from."""

import argparse
import io
import zipfile
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import Touches, seeded, small_batch, small_net
from torch import nn
from torch.testing import assert_close
from torchvision.transforms.functional import normalize

import lpaa
from lpaa.models.checkpoints import read_checkpoint
from lpaa.models.specs import IMAGENET
from lpaa.models.weights import trained, unwrapped

pytestmark = pytest.mark.usefixtures("work")

X = small_batch(2, (3, 32, 32), dtype=torch.float32)[0]
NET, OTHER = small_net(0, torch.float32), small_net(1, torch.float32)
WEIGHTS, AVERAGED = NET.state_dict(), OTHER.state_dict()
OLD = {"_use_new_zipfile_serialization": False}


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


class CfgNode(dict):
    """As yacs keeps its settings."""


def under(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def loaded(saved, key=None, **options):
    torch.save(saved, path := Path("w.pt"), **options)
    weights = unwrapped(read_checkpoint(path, key).weights, WEIGHTS)
    return trained(lambda: small_net(2, torch.float32), weights, path)


@pytest.mark.parametrize(
    "extra",
    [
        np.eye(2),
        np.float64(1) > 0,
        torch.__version__,
        defaultdict(list, loss=[0.5]),
        AttributeDict(rate=0.1),
        CfgNode(rate=0.1),
        deque([1, 2], maxlen=5),
        {"cat", "dog"},
        Path("data"),
        torch.optim.Adam(OTHER.parameters()).state_dict(),
    ],
    ids=lambda extra: type(extra).__name__,
)
@pytest.mark.parametrize("options", [{}, OLD])
def test_what_lies_beside_the_weights_does_not_matter(extra, options, caplog):
    assert_close(loaded({"net": WEIGHTS, "extra": extra}, **options)(X), NET(X))
    assert not caplog.text


def test_the_format_before_zip_files(work):
    shared = torch.arange(24.0).view(4, 6)
    weights = {
        "whole": nn.Parameter(shared), "part": shared[1:, 2::2].T, "half": shared.half(),
        "count": torch.tensor(7), "mask": shared > 3, "none": torch.ones(0, 3),
    }  # fmt: skip
    beside = [np.eye(2), argparse.Namespace(rate=0.1), defaultdict(list, a=[1]), Touches(), NET]
    torch.save({"state_dict": weights, "beside": beside}, file := work / "w.pt", **OLD)

    assert_close(read_checkpoint(file).weights, weights, atol=0, rtol=0)
    assert not (work / "touched").exists()


@pytest.mark.parametrize("options", [{}, OLD])
def test_a_file_that_is_cut_short_anywhere_is_refused(work, options):
    torch.save(WEIGHTS, file := work / "w.pt", **options)
    content = file.read_bytes()

    for length in (*range(0, len(content), 97), *range(len(content) - 9, len(content))):
        file.write_bytes(content[:length])
        with pytest.raises(lpaa.InputError, match="damaged"):
            read_checkpoint(file)


def test_a_checkpoint_from_numpy_1(work):
    torch.save({"model": WEIGHTS, "best": np.float64(0.9)}, content := io.BytesIO())
    with zipfile.ZipFile(content) as new, zipfile.ZipFile("old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))

    assert_close(read_checkpoint(work / "old.pt").weights, WEIGHTS)


@pytest.mark.parametrize(
    "saved",
    [
        torch.optim.swa_utils.AveragedModel(NET).state_dict(),
        {"state": {"model": WEIGHTS, "step": 3}},
        {"model": {"state_dict": WEIGHTS}, "metrics": {"accuracy": torch.tensor(0.9)}},
        {"state_dict": under("net.", WEIGHTS) | {"criterion.weight": torch.ones(5)}},
        {key.replace("0.", "0.module."): tensor for key, tensor in WEIGHTS.items()},
    ],
)
def test_weights_are_found_in_their_wrappers(saved):
    assert_close(loaded(saved)(X), NET(X))


@pytest.mark.parametrize(
    ("others", "key"),
    [
        ({"model_ema": AVERAGED}, "model_ema"),
        ({"best": AVERAGED}, "best"),
        ({"ema": {"decay": 0.99, "module": AVERAGED}}, "ema.module"),
    ],
)
def test_other_weights_are_named_and_can_be_chosen(others, key, caplog):
    saved = others | {"model": WEIGHTS}

    assert_close(loaded(saved)(X), NET(X))
    assert f"Using model. For the other, add key={key}." in caplog.text
    assert_close(loaded(saved, key)(X), OTHER(X))


def test_a_key_settles_what_is_ambiguous():
    flat = {"state_dict": under("student.", WEIGHTS) | under("teacher.", AVERAGED)}

    for saved, message in (({"a": WEIGHTS, "b": AVERAGED}, "key=a"), (flat, "unknown teacher")):
        with pytest.raises(lpaa.InputError, match=message):
            loaded(saved)
    assert_close(loaded(flat, "state_dict.teacher")(X), OTHER(X))
    with pytest.raises(lpaa.InputError, match=r"first is state_dict\.student"):
        loaded(flat, "teacher")


def test_a_key_is_part_of_a_models_name():
    torch.save({"a": {"centres": torch.ones(8, 3)}, "b": {"centres": torch.zeros(8, 3)}}, "w.pt")

    model = lpaa.load_model("nets.py:first", checkpoint="w.pt", key="b")

    assert model.name == "nets.py:first,checkpoint=w.pt,key=b"
    assert not model.network.centres.any()
    with pytest.raises(lpaa.InputError, match="Give checkpoint= too"):
        lpaa.load_model("nets.py:first,key=b")


def save_as_timm(network, saving=None, **options):
    options = argparse.Namespace(**{"gp": None, "img_size": 32} | options)
    saved = {"arch": options.model, "state_dict": network.state_dict(), "args": options}
    torch.save(saved, "w.pt", **saving or {})


@pytest.mark.parametrize(
    ("name", "layers"),
    [("efficientnet_b0.ra4_e3600_r224_in1k", {}), ("test_vit", {"dynamic_img_size": True})],
)
def test_timms_own_checkpoint_brings_its_tag_and_keeps_its_position_embedding(name, layers):
    with seeded(0):
        network = timm.create_model(name, **layers).eval()
    save_as_timm(network, model=name, model_kwargs=layers)

    model = lpaa.load_model(name.partition(".")[0], checkpoint="w.pt")

    assert model.mean.flatten().tolist() == [0.5] * 3
    assert_close(model(X), network(2 * X - 1))


@pytest.mark.parametrize("saving", [{}, OLD])
def test_timms_own_checkpoint_brings_the_options_that_it_was_trained_with(saving):
    with seeded(0):
        network = timm.create_model("test_resnet", global_pool="max", act_layer="gelu").eval()
    save_as_timm(
        network, saving, model="test_resnet", mean=[0.1] * 3, std=[0.2] * 3, gp="max",
        model_kwargs={"act_layer": "gelu", "checkpoint_path": "gone.pt"},
    )  # fmt: skip

    model = lpaa.load_model("test_resnet,checkpoint=w.pt")

    assert_close(model(X), network((X - 0.1) / 0.2))
    assert_close(lpaa.load_model("test_resnet,checkpoint=w.pt,mean=0")(X), network(X / 0.2))


def test_timms_weights_from_before_zip_files(work, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(work))
    network = timm.create_model("legacy_seresnet18").eval()
    cached = work / "hub" / "checkpoints" / network.pretrained_cfg["url"].rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(network.state_dict(), cached, **OLD)

    model = lpaa.load_model("legacy_seresnet18", size=32)

    assert_close(model(X), network(normalize(X, **IMAGENET)))


@pytest.mark.parametrize(
    ("name", "options"), [("mnasnet0_5", {}), ("googlenet", {"aux_logits": False})]
)
@pytest.mark.filterwarnings("ignore")
def test_torchvisions_odd_networks(name, options):
    network = torchvision.models.get_model(name, num_classes=5, **options).eval()
    nn.init.normal_([*network.parameters()][-1])
    torch.save(dict(network.state_dict()), "w.pt")

    model = lpaa.load_model(f"torchvision:{name}", checkpoint="w.pt", size=32, **IMAGENET)

    assert_close(model(X), network(normalize(X, **IMAGENET)))


def test_a_layer_that_is_named_like_a_loss_never_stays_random(work):
    network = nn.ModuleDict({"loss3_classifier": nn.Linear(4, 5, bias=False)})

    with pytest.raises(lpaa.InputError, match=r"lacks loss3_classifier\.weight"):
        trained(lambda: network, {}, work)
