"""Run folders: what is saved, going on after a stop, and never mixing runs."""

import json
import shutil
from functools import partial

import pytest
import timm
import torch
from helpers import files_in, small_classifier, write_data

import lpaa
from lpaa.data.images import read_image
from lpaa.data.run_folder import RunFolder
from lpaa.engine import paths

ATTACK = lpaa.LPAA(n=2, steps=3)


def run(data, out, attack=ATTACK, model=None, **options):
    return lpaa.run_attack(attack, model or small_classifier(), data, out, **options)


def test_the_files_are_the_python_result_rounded(data, tmp_path):
    out = run(data, tmp_path / "run", precision="fp32")

    images = lpaa.load_data(data)
    clean = images.images(16)
    expected = ATTACK(small_classifier(), clean, images.labels, ids=images.ids, precision="fp32")
    saved = lpaa.load_data(out)
    assert ((saved.images(16) - expected).abs() <= 0.5001 / 255).all()
    assert ((saved.images(16) - clean) * 255).round().abs().max() == 16
    assert read_image(out / "clean/p0.png").equal(read_image(data / "images/p0.png"))
    assert (out / "labels.csv").read_text() == (data / "labels.csv").read_text()
    manifest = json.loads((out / "manifest.json").read_text())
    # 5 + 5 * 2 + 3 * 2
    assert (manifest["gradients_per_image"], manifest["images"]) == (21, 6)
    assert (manifest["format_version"], manifest["precision"]) == (1, "fp32")


def test_an_interrupted_run_goes_on_and_saves_the_same_bytes(tmp_path, monkeypatch):
    data, perturb, calls = write_data(tmp_path / "data", 10), lpaa.Attack.perturb, []
    monkeypatch.setattr("lpaa.engine.paths.chunk_size", lambda *_: 4)
    unbroken = run(data, tmp_path / "unbroken")

    def stop_at_the_second_chunk(self, engine, images, labels, ids, truth):
        calls.append(ids[0])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return perturb(self, engine, images, labels, ids, truth)

    monkeypatch.setattr(lpaa.Attack, "perturb", stop_at_the_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        run(data, tmp_path / "run")
    assert lpaa.score(tmp_path / "run", small_classifier()).attrs["images"] == 4
    resumed = run(data, tmp_path / "run")

    assert calls == ["p0", "p4", "p4", "p8"]
    assert files_in(resumed, "*/*.png") == files_in(unbroken, "*/*.png")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": lpaa.LPAA(n=2, steps=3, seed=1)}, "seed was 0, and is now 1"),
        ({"attack": lpaa.LPAA(n=3, steps=3)}, "sampler.n was 2, and is now 3"),
        ({"model": small_classifier(1)}, "surrogates"),
        ({"size": 20}, "size"),
        ({"precision": "fused"}, "precision was fp32"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_lost(data, tmp_path, changes, message):
    out = run(data, tmp_path / "run", precision="fp32")
    before = files_in(out)

    with pytest.raises(lpaa.InputError, match=message):
        run(data, out, **changes)

    assert files_in(out) == before


def test_more_images_extend_a_run_but_changed_or_fewer_do_not(data, tmp_path):
    images, out = lpaa.load_data(data), tmp_path / "run"
    run(images[:2], out)
    assert len(lpaa.load_data(run(images[:5], out))) == 5

    with pytest.raises(lpaa.InputError, match="leaves out"):
        run(images[:3], out)
    shutil.copy(data / "images/p1.png", data / "images/p0.png")
    with pytest.raises(lpaa.InputError, match="has changed"):
        run(images, out)


def test_a_folder_of_other_files_is_never_written_to(data):
    before = files_in(data)

    with pytest.raises(lpaa.InputError, match="not an lpaa run"):
        run(data, data)

    assert files_in(data) == before


def test_two_attacks_cannot_share_a_folder(data, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(lpaa.InputError, match="Another"):
        run(data, tmp_path / "run")


def test_a_name_that_looks_like_a_formula_stays_text(data, tmp_path):
    (data / "images/p0.png").rename(data / "images/=1+1.png")
    (data / "labels.csv").write_text((data / "labels.csv").read_text().replace("p0", "=1+1"))

    out = run(data, tmp_path / "run")

    assert (out / "labels.csv").read_text().splitlines()[1].startswith("./=1+1.png")
    assert lpaa.load_data(out).ids[0] == "=1+1"


def test_a_lost_file_is_named_by_the_score_and_made_again_by_the_attack(data, tmp_path):
    run = lpaa.run_attack(lpaa.DIM(), small_classifier(), data, tmp_path / "run")
    before = files_in(run, "images/*")
    (run / "images/p1.png").unlink()

    with pytest.raises(lpaa.InputError, match=r"p1\.png is missing"):
        lpaa.score(run, small_classifier())
    lpaa.run_attack(lpaa.DIM(), small_classifier(), data, run)

    assert files_in(run, "images/*") == before


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_small_trial_does_not_hold_a_longer_run_on_the_exact_path(data, tmp_path, precision):
    arguments, images = (lpaa.MIFGSM(), small_classifier()), lpaa.load_data(data)
    lpaa.run_attack(*arguments, images[:1], tmp_path / "run", precision=precision)

    run = lpaa.run_attack(*arguments, images, tmp_path / "run")

    paths = json.loads((run / "manifest.json").read_text())["precision"].split("+")
    assert (paths[0], len(paths)) == ("fp32", 2 if precision == "auto" else 1)


@pytest.mark.skipif(not paths.is_x86(), reason="needs an x86 CPU")
def test_a_trial_in_integers_grows_into_the_unbroken_run(data, tmp_path, monkeypatch, request):
    monkeypatch.setattr(paths, "_cpu_has_vnni", lambda: False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # a lone image would have all the threads, and sum in another order
    torch.manual_seed(0)
    model, images = timm.create_model("resnet10t").eval(), lpaa.load_data(data)
    options = {"size": 64, "precision": "int8", "force": True}

    run(images[:1], tmp_path / "grown", model=model, **options)
    grown, unbroken = (
        run(images, tmp_path / name, model=model, **options) for name in ("grown", "unbroken")
    )

    assert RunFolder(grown).manifest()["precision"] == "int8"
    assert len(files_in(grown, "images/*.png")) == len(images)
    assert files_in(grown, "**/*.png") == files_in(unbroken, "**/*.png")
