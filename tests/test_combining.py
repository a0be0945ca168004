"""Attacks joined by name, and parts of a user's own."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import files_in, gradient, momentum_steps, small_batch, small_net, write_data
from torch.testing import assert_close

import lpaa

MODEL = small_net()
X, Y = small_batch()
EXAMPLE = Path(__file__).parents[1] / "examples/cutout.py"


def test_names_recipes_and_methods_build_the_same_attack():
    assert lpaa.get_attack("dim+tim+sim") == lpaa.get_attack(lpaa.DIM, "TIM", lpaa.SIM)
    assert lpaa.get_attack("admix+lpa+pi") == lpaa.Admix().with_lpa().with_pi()
    assert lpaa.get_attack("pgn+pi") == lpaa.PGN().with_pi()
    assert lpaa.get_attack("lpaa+gra") == lpaa.GRA().with_lpa().with_pi()


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("pgn+gra", {}, "each has its own sampler"),
        ("vmi+vni", {}, "each has its own estimator"),
        ("emi+lpa", {}, "each has its own sampler"),
        ("anda+ifgsm", {}, "each has its own rule"),
        ("logit+dim", {}, "each has its own ResizePad"),
        ("ifgsm+ni", {}, "needs momentum"),
        ("ifgsm+vni", {}, "needs momentum"),
        ("ifgsm+gmi", {}, "needs momentum"),
        ("anda+ni", {}, "does not scale"),
        ("l2t+lpa", {}, "no other view or sampler"),
        ("pna+tgr", {}, "which pna drops"),
        ("sia+bsr", {"copies": 2}, "blockoperators.copies, operators, shufflerotate.copies"),
        ("dim", {"pool": X}, "no setting 'pool'"),
        ("mifgsm", {"norm": "l2"}, "no default"),
        ("tim", {"kernel": 4}, "odd"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(name, settings, reason):
    with pytest.raises(lpaa.InputError, match=reason):
        lpaa.get_attack(name, **settings)


def test_with_lpa_refuses_what_the_name_would():
    with pytest.raises(lpaa.InputError, match="own sampler"):
        lpaa.EMI().with_lpa()


def test_a_setting_that_two_parts_have_is_named_with_its_part():
    assert lpaa.get_attack("sim+admix", **{"mixin.scales": 1}).cost == 10 * 5 * 3


def test_gras_first_step_is_whole_after_an_init_too():
    found = lpaa.get_attack("gra+gmi", steps=1, alpha=0.01, n=2)(MODEL, X / 2 + 0.25, Y)

    assert_close((found - X / 2 - 0.25).abs(), torch.full_like(X, 0.01))


def test_pi_takes_as_many_probes_as_its_host():
    assert lpaa.get_attack("pgn+pi", n=4).cost == 5 + 5 * 4 + 10 * 8


@pytest.mark.parametrize("host", ["pgn", "mef", "gra"])
def test_pi_in_front_of_a_sampler_takes_its_own_plain_mean(host):
    def first_step_of(name):
        attack = lpaa.get_attack(name, steps=1, alpha=1.6 / 255, keep_init=True)
        seen, model = [], small_net()
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
        attack(model, X[:1], Y[:1])
        return torch.cat(seen)[:106]  # a probe of the model, and PI's 105 gradients

    assert_close(first_step_of(f"{host}+pi"), first_step_of("pi"))


@dataclass(frozen=True)
class Brighter(lpaa.Sampler):
    lift: float = 0.1

    def __call__(self, rows):
        return rows.images + rows.delta + self.lift


class Cubed(lpaa.Estimator):
    def __call__(self, step):
        return step.mean_gradient(step.attack.sampler) ** 3


def test_a_users_sampler_and_estimator_run_in_the_one_loop():
    attack = lpaa.get_attack(Brighter(), Cubed(), lift=0.2)

    delta, _ = momentum_steps(X, lambda _, delta, __: gradient(MODEL, X + delta + 0.2, Y) ** 3)

    assert_close(attack(MODEL, X, Y), X + delta)


def test_the_example_view_blacks_out_one_box_of_each_point():
    seen, model = [], small_net()
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    attack = lpaa.get_attack(f"{EXAMPLE}:Cutout", box=0.5, steps=1)

    attack(model, X / 2 + 0.25, Y)

    black = torch.cat(seen[1:]) == 0
    assert black.flatten(1).sum(1).tolist() == [3 * 6 * 6] * 3 * 4
    assert len(black.unique(dim=0)) > 6
    assert len(EXAMPLE.read_text().splitlines()) < 30


def test_a_plugin_runs_on_the_command_line_and_an_edited_one_does_not_go_on(
    cli, data, tmp_path, small_models
):
    file, out = Path(shutil.copy(EXAMPLE, tmp_path / "Mine.py")), tmp_path / "run"
    command = "attack", data, "--out", out, "--attack", f"tim+{file}:Cutout", "--set", "copies=2"

    assert cli(*command, "--limit", 2)[0] == cli(*command, "--limit", 3)[0] == 0
    assert json.loads((out / "manifest.json").read_text())["gradients_per_image"] == 20

    file.write_text(file.read_text().replace("points * ~", "points * "))
    status, _, error = cli(*command)
    assert status == 2
    assert "source_sha256" in error


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no file"),
        ("", "defines no 'Part'"),
        ("1 / 0", "ZeroDivision"),
        ("Part = 3", "got 3"),
    ],
)
def test_a_bad_plugin_gets_a_message(tmp_path, source, message):
    if source is not None:
        (tmp_path / "mine.py").write_text(source)

    with pytest.raises(lpaa.InputError, match=message):
        lpaa.get_attack(f"{tmp_path}/mine.py:Part")


def test_the_command_lines_pool_does_not_depend_on_the_images_chosen(cli, tmp_path, small_models):
    data = write_data(tmp_path / "data", 8)
    rows = "".join(f"p{number}.png,{number % 5}\n" for number in range(8))
    (data / "labels.csv").write_text(f"filename,label\n{rows}")

    for limit in (1, 5):
        options = f"--attack admix --set steps=2 --precision fp32 --batch-size 1 --limit {limit}"
        assert cli("attack", data, "--out", tmp_path / str(limit), *options.split())[0] == 0

    assert files_in(tmp_path / "1", "images/p0.png") == files_in(tmp_path / "5", "images/p0.png")


def test_an_l2_run_is_saved_within_its_budget(cli, data, tmp_path, small_models):
    cli("attack", data, "--out", tmp_path / "run", "--attack", "dim", "--norm", "l2", "--eps", 1)

    scores = json.loads(cli("score", tmp_path / "run", "--target", "resnet18", "--json")[1])

    assert 0.8 < scores["max_l2"] <= 1


@pytest.mark.parametrize("options", ["--attack sgm", "--set weights=1,2"])
def test_an_objective_that_does_not_suit_the_surrogate_leaves_no_folder(
    cli, data, tmp_path, small_models, options
):
    assert cli("attack", data, "--out", tmp_path / "run", *options.split())[0] == 2
    assert not (tmp_path / "run").exists()
