import json
import subprocess
import sys
from functools import partial

import pytest
from PIL import Image

import lpaa
from lpaa.catalogue import CATALOGUES
from lpaa.values import parse_settings

SURROGATE, TARGET = "resnet50.tv_in1k", "resnet18.a1_in1k"
A_FAST_PATH = """
import lpaa, torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 4), torch.nn.Flatten())
result = lpaa.LPAA().run(model, torch.rand(1, 3, 4, 4), torch.tensor([0]), precision="fused")
assert result.precision == "fused"
""".strip()


def test_attack_then_score(cli, data, tmp_path, small_models):
    out = tmp_path / "run"

    status, printed, _ = cli("attack", data, "--out", out, "--eps", "8/255", "--set", "n=2")
    assert (status, printed) == (0, f"{out}\n")

    scores = json.loads(cli("score", out, "--target", SURROGATE, TARGET, "--json")[1])
    assert (scores["images"], scores["max_change"], scores["gradients_per_image"]) == (6, 8, 35)
    white, black = scores["targets"]
    assert (white["white_box"], black["white_box"], white["clean_accuracy"]) == (True, False, 1)
    assert scores["mean_black_box_all"] == black["success_all"]

    table = cli("score", out, "--target", SURROGATE, "--target", TARGET)[1]
    for expected in (f"{SURROGATE} *", f"{white['fooled']}/6", "35 gradients per image", "95%"):
        assert expected in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", "16"], "write 16/255"),
        (["--eps", "0.1/255"], "cannot change an 8-bit file"),
        (["--surrogate", "resnet50.tv_in1"], "Did you mean resnet50.tv_in1k"),
        (["--attack", "lpab"], "No attack is named"),
        (["--set", "steps"], "NAME=VALUE"),
        (["--labels", "nowhere.csv"], "no label file"),
        (["--limit", "0"], "--limit must be"),
        (["--device", "cuda:99"], "no device"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(cli, data, tmp_path, arguments, message):
    status, printed, error = cli("attack", data, "--out", tmp_path / "run", *arguments)

    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [("gone.png,0", "no image"), ("bad.png,0", "Cannot read"), ("p5.png,5", "out of range")],
)
def test_a_bad_last_row_is_found_before_any_work(cli, data, tmp_path, small_models, row, message):
    (data / "images/bad.png").write_text("not a picture")
    (data / "labels.csv").write_text(f"filename,label\np0.png,0\n{row}\n")

    status, _, error = cli("attack", data, "--out", tmp_path / "run")

    assert status == 2
    assert message in error
    assert not (tmp_path / "run").exists()


def test_every_listed_setting_can_be_typed_back():
    for name, _, _, settings, _ in CATALOGUES["attacks"]().rows:
        typed = parse_settings(settings.removesuffix("pool").split())

        assert lpaa.get_attack(name, **typed).cost == lpaa.get_attack(name).cost


def test_list_shows_costs(cli):
    lines = cli("list", "attacks")[1].splitlines()

    assert next(line for line in lines if line.startswith("lpaa ")).split()[-1] == "305"


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [("import lpaa.cli.main", "torch"), (A_FAST_PATH, "pandas typer lpaa.data torch._dynamo")],
)
def test_imports_stay_light(code, unwanted):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "lpaa" in loaded
    assert not set(unwanted.split()) & set(loaded)


def test_an_error_is_the_last_thing_that_a_command_says(data, tmp_path):
    options = "--attack", "mifgsm", "--surrogate", "no_such_network", "--out", tmp_path / "run"

    done = subprocess.run(
        [sys.executable, "-m", "lpaa", "attack", data, *options], capture_output=True, text=True
    )

    assert done.returncode == 2
    assert "no_such_network" in done.stderr.splitlines()[-1]


@pytest.mark.pretrained
def test_the_demo_fools_models_that_it_never_attacked(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("lpaa.demo.run.TARGETS", (SURROGATE,))
    monkeypatch.setattr("lpaa.demo.run.LPAA", partial(lpaa.LPAA, n=3, lpapi_n=3))
    monkeypatch.setattr("lpaa.demo.run.Sprint", partial(lpaa.Sprint, gradients=10))

    assert cli("demo", "--out", tmp_path)[0] == 0

    target = lpaa.load_model(SURROGATE)
    for run in ("lpaa", "sprint"):
        scores = lpaa.score(tmp_path / run, target)
        assert (scores["white_box"][0], scores["clean_accuracy"][0]) == (False, 1)
        assert scores["success"][0] >= 2 / 3
    assert Image.open(tmp_path / "demo.png").width > 1000
