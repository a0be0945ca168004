"""Defences against their descriptions. Checkpoints are made here, with the authors' keys."""

import argparse
import io
import json
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import seeded, small_batch, small_classifier
from PIL import Image
from torch.testing import assert_close

import lpaa
from lpaa.defenses.hgd_classifiers import MEMBERS, classifier_from

X = (small_batch(2, (3, 16, 24), dtype=torch.float32)[0] * 255).round() / 255
IDS = ["a", "b"]


def test_bit_reduction_rounds_to_the_nearest_level():
    levels = torch.tensor([0, 8, 9, 246, 247, 255]).view(1, 1, 1, -1)

    found = lpaa.get_defense("bit")(levels / 255, IDS) * 255

    assert found.flatten().tolist() == pytest.approx([0, 0, 17, 238, 255, 255])


@pytest.mark.parametrize(("name", "quality"), [("jpeg", 75), ("jpeg:quality=30", 30)])
def test_jpeg_is_pillows(name, quality):
    pixels = (X[1] * 255).round().byte().permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)

    found = lpaa.get_defense(name)(X, IDS)[1].permute(1, 2, 0) * 255

    assert np.array_equal(found.round(), np.array(Image.open(file)))


def test_resize_pad_draws_the_authors_sizes_per_image_and_vote():
    ramp = torch.linspace(0, 0.4, 299).expand(1, 1, 299, 299)
    defense, sides, mirrored = lpaa.get_defense("resize-pad"), set(), set()

    for vote in range(150):
        view = defense(ramp, ["a"], vote)[0, 0]
        inside = view[view != 0.5]
        sides.add(len(inside) ** 0.5)
        mirrored.add(bool(inside[0] > inside[-1]))

    assert (view.shape, sides, mirrored) == ((331, 331), set(range(310, 331)), {False, True})
    assert torch.equal(defense(X, IDS)[1:], defense(X[1:], IDS[1:]))


def test_resize_pad_sums_probabilities():
    answers = iter(torch.tensor([[0.99, 0.01], [0.3, 0.7], [0.3, 0.7]]).log()[:, None])

    logits = lpaa.get_defense("resize-pad:votes=3").logits(lambda _: next(answers), X[:1], ["a"])

    assert logits.exp()[0].tolist() == pytest.approx([0.53, 0.47])


class Weights(dict):
    """A checkpoint that grows as a formula reads it."""

    def get(self, key, make):
        if key not in self:
            self[key] = make()
        return self[key]

    def conv(self, key, h, outputs, size=3, stride=1, bias=True, gain=1):
        shape = outputs, h.shape[1], size, size
        scale = gain / (size * h.shape[1] ** 0.5)
        weight = self.get(f"{key}.weight", lambda: torch.randn(shape) * scale)
        bias = self.get(f"{key}.bias", lambda: torch.randn(outputs) / 10) if bias else None
        return F.conv2d(h, weight, bias, stride, size // 2)

    def unit(self, key, h, outputs, stride=1):
        h = self.conv(f"{key}.conv", h, outputs, stride=stride, bias=False)
        names = "running_mean", "running_var", "weight", "bias"
        starts = dict(zip(names, (-0.5, 0.5, 0.5, -0.5), strict=True))
        norm = [
            self.get(f"{key}.bn.{n}", lambda n=n: starts[n] + torch.rand(outputs)) for n in names
        ]
        return F.batch_norm(h, *norm).relu()


def nrp(weights, images):
    h = weights.conv("conv_first", images, 64)
    for block in range(23):
        inner = h
        for dense in (1, 2, 3):
            key, seen = f"RRDB_trunk.{block}.RDB{dense}.conv", [inner]
            for conv in (1, 2, 3, 4):
                seen.append(F.leaky_relu(weights.conv(f"{key}{conv}", torch.cat(seen, 1), 32), 0.2))
            inner = inner + 0.2 * weights.conv(f"{key}5", torch.cat(seen, 1), 64)
        h = h + 0.2 * inner
    return weights.conv("trunk_conv", h, 3, gain=0.01)


def small_nrp(weights, images):
    h = F.leaky_relu(weights.conv("conv_first", images, 64), 0.1)
    for block in range(23):
        inner = weights.conv(f"recon_trunk.{block}.conv1", h, 64).relu()
        h = h + weights.conv(f"recon_trunk.{block}.conv2", inner, 64, gain=0.2)
    return weights.conv("conv_last", h, 3)


@pytest.mark.parametrize(("formula", "parameters"), [(nrp, 16_550_275), (small_nrp, 1_702_211)])
def test_nrp(tmp_path, formula, parameters):
    with seeded(0):
        expected = formula(weights := Weights(), X).clamp(0, 1)
    torch.save(dict(weights), file := tmp_path / "a,b.pth")

    found = lpaa.get_defense(f"nrp:weights={file}")(X, IDS) * 255

    assert sum(tensor.numel() for tensor in weights.values()) == parameters
    assert expected.std() > 0.05
    assert_close(found, expected * 255, atol=0.51, rtol=0)
    assert_close(found, found.round())
    assert not torch.equal(lpaa.get_defense("nrp", weights=file, dynamic=True)(X, IDS) * 255, found)


def denoised(weights, prefix, images):
    h, skips = images, []
    for stage, width in enumerate((64, 128, 256, 256, 256)):
        for unit in range(3 if stage else 2):
            h = weights.unit(
                f"{prefix}fwd.{stage}.{unit}", h, width, 2 if stage and not unit else 1
            )
        skips.append(h)
    for stage, width in ((3, 256), (2, 256), (1, 128), (0, 64)):
        h = F.interpolate(h, skips[stage].shape[2:], mode="bilinear", align_corners=True)
        h = torch.cat([h, skips[stage]], 1)
        for unit in range(3 if stage else 2):
            h = weights.unit(f"{prefix}back.{stage}.{unit}", h, width)
    return images + weights.conv(f"{prefix}final", h, 3, size=1, bias=False)


def test_one_hgd_denoiser_works_on_normalised_images_of_299_pixels(tmp_path):
    images = F.interpolate(X[:1], 299, mode="bilinear")
    with seeded(0):
        expected = denoised(weights := Weights(), "net.denoise.0.", 2 * images - 1) / 2 + 0.5
    checkpoint = {"state_dict": dict(weights), "args": argparse.Namespace(lr=0.1)}
    file = tmp_path / "denoise_inres_014.ckpt"
    torch.save(checkpoint, file, _use_new_zipfile_serialization=False)  # as in 2017

    found = lpaa.get_defense("hgd", weights=file)(X[:1], ["a"])

    assert sum(t.numel() for key, t in weights.items() if "running" not in key) == 11_033_984
    assert_close(found, expected, atol=1e-4, rtol=0)


def resnext_key(key):
    inner = {
        "conv1": "0.0.0.0", "bn1": "0.0.0.1", "conv2": "0.0.0.3", "bn2": "0.0.0.4",
        "conv3": "0.0.1", "bn3": "0.0.2", "downsample": "0.1",
    }  # fmt: skip
    if block := re.fullmatch(r"layer(\d)\.(\d+)\.(\w+)\.(.+)", key):
        return f"features.{int(block[1]) + 3}.{block[2]}.{inner[block[3]]}.{block[4]}"
    return key.replace("conv1", "features.0").replace("bn1", "features.1")


def inception_keys(keys):
    """Number branches and their convolutions in timm's order."""
    blocks = {}
    for key in keys:
        block, name, *rest = key.split(".")
        if not block.startswith("Mixed"):
            yield re.sub(r"_\dx\d", "", key).lower().replace("fc.", "classif.")
            continue
        branches = blocks.setdefault(block, {})
        branches.setdefault(stem := name.split("_")[0], {}).setdefault(name, len(branches[stem]))
        number, position = list(branches).index(stem), branches[stem][name]
        place = f"{number}{'_' if block[-2:] in ('7b', '7c') else '.'}{position}"
        place = "3.1" if name == "branch_pool" else "0" if name == stem else place
        yield ".".join([block, f"branch{place}", *rest])


def as_published(member):
    """A random classifier, and its weights under the keys of its HGD checkpoint."""
    with seeded(0):
        network = timm.create_model(member.architecture, num_classes=member.classes).eval()
    own = {k: t for k, t in network.state_dict().items() if "num_batches" not in k}
    renames = {"resnext101_64x4d": map(resnext_key, own), "inception_v3": inception_keys(own)}
    keys = renames.get(member.architecture, own)
    return network, {f"net.{key}": t for key, t in zip(keys, own.values(), strict=True)}


def test_hgds_inception_leaves_padding_out_of_its_averages(monkeypatch):
    member, images = MEMBERS["denoise_incepv3_012.ckpt"], F.interpolate(X[:1], 107)
    network, weights = as_published(member)

    found = classifier_from(member, dict(reversed(weights.items())), "file")(images)

    assert not torch.allclose(found, network(images))
    pool = F.avg_pool2d
    monkeypatch.setattr(F, "avg_pool2d", lambda *a, **k: pool(*a, **k, count_include_pad=False))
    assert_close(found, network(images))


def test_the_published_hgd_sums_four_pairs_and_drops_background_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("lpaa.defenses.hgd._SIZE", (75, 75))
    images, expected = F.interpolate(X[:1], 75), 0
    for number, (file, member) in enumerate(MEMBERS.items()):
        halves, published = number in (1, 2), as_published(member)[1]
        mean, std = ([0.5], [0.5]) if halves else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        normalised = (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
        with seeded(number):
            prefix = "net.denoise.0." if number < 2 else "net.denoise."
            cleaned = denoised(weights := Weights(), prefix, normalised)
        logits = classifier_from(member, published, file)(cleaned)
        for key in [key for key in published if re.match(r"net\.(fc|classif)\.", key)]:
            published[key] = published[key] / logits.std()
        expected += logits[:, int(halves) :] / logits.std()
        torch.save({"state_dict": weights | published}, tmp_path / file)

    found = lpaa.get_defense("hgd", weights=tmp_path).own_classifier.eval()(images)

    assert_close(found, expected, atol=1e-3, rtol=1e-3)


class RunsCode:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint ran code",)


@pytest.mark.parametrize("name", ["nrp", "hgd"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": X}, "lacks"),
        ([1], "no state dict"),
        ({"x": RunsCode()}, "not a checkpoint"),
        ({"conv_first.bias": X, "net.denoise.final.weight": X}, "size mismatch"),
    ],
)
def test_a_defence_never_runs_untrained(tmp_path, name, content, message):
    torch.save(content, file := tmp_path / "denoise_res_015.ckpt")

    with pytest.raises(lpaa.InputError, match=message):
        lpaa.get_defense(name, weights=file)
    with pytest.raises(lpaa.InputError, match=r"github\.com"):
        lpaa.get_defense(name)


def test_scores_behind_defences(cli, data, tmp_path, small_models):
    run = lpaa.run_attack(lpaa.MIFGSM(), small_classifier(), data, tmp_path / "run")
    options = ["--target", "resnet18", "--defense", "none", "--defense", "bit:bits=1"]

    scores = json.loads(cli("score", run, *options, "--json")[1])

    files = [run / "images" / f"{id_}.png" for id_ in lpaa.load_data(data).ids]
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    answers = small_classifier(1)((pixels > 127).float()).argmax(1)
    assert [row["defense"] for row in scores["targets"]] == [None, "bit:bits=1"]
    assert scores["targets"][1]["fooled_all"] == (answers != lpaa.load_data(data).labels).sum()
    assert scores["defenses"][1]["mean_black_box_all"] == scores["targets"][1]["success_all"]
    assert "Defence: bit:bits=1" in cli("score", run, *options)[1]


def test_a_defence_sees_clean_and_adversarial_images_alike(data, tmp_path):
    run = lpaa.run_attack(lpaa.MIFGSM(), small_classifier(), data, tmp_path / "run")
    model, seen = small_classifier(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].unique())))

    lpaa.score(run, model, defenses="bit:bits=2")

    assert seen[-2:] == [4, 4]
