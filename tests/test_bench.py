"""A suite's grid in one process: what it reuses, and what it refuses."""

import shutil
from collections import Counter

import pandas as pd
import pytest
from helpers import files_in, write_colour

import lpaa
from lpaa.bench.grid import store, units, workbench
from lpaa.bench.grid.entries import entries_of
from lpaa.bench.grid.suite import load_suite

SUITE = {
    "attacks": ["mifgsm", "dim"],
    "surrogates": ["nets.py:first"],
    "targets": ["nets.py:first", "nets.py:second"],
    "eps": "10/255",
    "images_per_unit": 8,
}


@pytest.fixture
def done(monkeypatch):
    """How many images have been attacked and scored since it was last cleared."""
    counts, perturb, predict = Counter(), lpaa.Attack.perturb, units.predict

    def attacked(self, engine, images, *rest):
        counts["attacked"] += len(images)
        return perturb(self, engine, images, *rest)

    def scored(model, files, *rest):
        counts["scored"] += len(files)
        return predict(model, files, *rest)

    monkeypatch.setattr(lpaa.Attack, "perturb", attacked)
    monkeypatch.setattr(units, "predict", scored)
    return counts


@pytest.fixture
def no_pages(monkeypatch):
    monkeypatch.setattr("lpaa.bench.report.write._texts", lambda results: {})


def bench(changes=None, out="out", **options):
    return lpaa.benchmark(SUITE | (changes or {}), data="data", out=out, **options)


def test_each_set_is_an_ordinary_run_with_the_same_score(work):
    table = bench({"defenses": ["none", "bit:bits=3"], "attacks": ["admix"], "seeds": [3]})

    run = work / "out" / table["run"][0]
    alone = lpaa.run_attack(lpaa.Admix(eps=10 / 255, seed=3), "nets.py:first", "data", "alone")
    scores = lpaa.score(run, SUITE["targets"], defenses=["none", "bit:bits=3"])
    assert files_in(run, "*/*.png") == files_in(alone, "*/*.png")
    columns = ["white_box", "success", "success_all", "clean_accuracy", "gradients_per_image"]
    assert (
        table.sort_values("target", kind="stable")[columns].values.tolist()
        == scores[columns].values.tolist()
    )
    outcomes = pd.read_csv("out/outcomes.csv").groupby(["defense", "target"], sort=False)
    assert outcomes["fooled"].sum().tolist() == table["fooled_all"].tolist()


def test_running_again_does_only_what_is_missing(work, done, no_pages):
    more_targets = {"targets": [*SUITE["targets"], "nets.py:third"]}
    for changes, limit, attacked, scored in [
        ({}, 10, 2 * 10, 2 * 3 * 10),
        ({}, 10, 0, 0),
        ({}, 5, 0, 0),
        ({}, 20, 2 * 10, 2 * 3 * 10),
        (more_targets, 20, 0, 3 * 20),
        ({"attacks": ["again", "tim"], "settings": {"again": {"attack": "dim"}}}, 20, 20, None),
    ]:
        done.clear()
        assert set(bench(changes, limit=limit)["images"]) == {limit}
        assert done["attacked"] == attacked
        # Attacks on so simple a model often make the same image, which is scored once.
        assert scored is None or scored * 2 // 3 <= done["scored"] <= scored


def test_a_changed_image_or_model_never_reuses_a_result(work, done, no_pages, monkeypatch):
    monkeypatch.setattr(store, "_SETTLED_NANOSECONDS", 0)
    shutil.copy("nets.py", "target.py")
    changes = {"targets": ["target.py:second"]}
    bench(changes)
    write_colour(work / "data/images/p09.png", 6)
    (work / "target.py").write_text((work / "nets.py").read_text().replace("0.004", "0.02"))
    done.clear()

    again = bench(changes).drop(columns="seconds_per_image")

    assert done["attacked"] == 2 * 8
    assert again.equals(bench(changes, out="fresh").drop(columns="seconds_per_image"))
    assert files_in(work / "out", "runs/*/*/*.png") == files_in(work / "fresh", "runs/*/*/*.png")


def test_each_model_is_loaded_once_and_a_finished_grid_loads_no_file(work, monkeypatch, no_pages):
    import torch
    from helpers import colours

    def export(seed):
        program = torch.export.export(colours(seed=seed), (torch.rand(1, 3, 12, 12),))
        torch.export.save(program, "m.pt2")

    export(1)
    loads = Counter()
    monkeypatch.setattr(store, "_SETTLED_NANOSECONDS", 0)
    monkeypatch.setattr(
        workbench, "load_model", lambda s: loads.update([s.name]) or lpaa.load_model(s)
    )
    changes = {"targets": ["m.pt2", "nets.py:first"], "defenses": ["none", "jpeg"]}

    assert not bench(changes)["white_box"][0]
    assert loads == {"m.pt2": 1, "nets.py:first": 1}
    bench(changes)
    assert loads["m.pt2"] == 1
    export(0)
    assert bench(changes)["white_box"][0]


def test_ensembles_seeds_budgets_sweeps_groups_and_another_tools_folder(work):
    theirs = lpaa.run_attack(lpaa.FGSM(eps=20 / 255), "nets.py:first", "data", "theirs")
    (work / "suites").mkdir()
    (work / "suites/my.toml").write_text("""
        attacks = ["lpa"]
        surrogates = ["../nets.py:first", ["../nets.py:first", "../nets.py:second"]]
        targets = ["../nets.py:second", "../nets.py:third"]
        defenses = ["none", "jpeg"]
        seeds = [0, 1]
        eps = ["4/255", "16/255"]
        limit = 8
        settings.lpa.steps = 2
        sweeps.lpa.n = [1, 3]
        groups = {Last = ["../nets.py:third"], Defended = ["jpeg"]}
        [[folders]]
        path = "../theirs/images"
        label = "Their method"
        surrogate = "../nets.py:first"
        eps = "16/255"
    """)

    table = lpaa.benchmark("suites/my.toml", "data", "out")

    assert len(table) == (2 * 2 * 2 * 2 + 1) * 2 * 2
    assert set(table["gradients_per_image"].dropna()) == {2, 6, 4, 12}
    assert table[table["white_box"]][["surrogate", "target"]].drop_duplicates().values.tolist() == [
        ["../nets.py:first + ../nets.py:second", "../nets.py:second"]
    ]
    assert set(pd.read_csv("out/means.csv")["group"]) == {"Mean", "Behind jpeg", "Last", "Defended"}
    text = (work / "out/results.md").read_text()
    assert "Their method is over its budget: it changes pixels by up to 20 levels" in text
    assert "Partial" not in text
    assert theirs.is_dir()


def test_a_folder_that_lacks_images_is_never_the_best(work):
    data = lpaa.load_data("data")[:5]
    lpaa.run_attack(lpaa.FGSM(), "nets.py:first", data, "theirs")
    folder = {"path": "theirs/images", "label": "Few", "surrogate": "nets.py:first"}

    bench({"attacks": ["fgsm", "mifgsm"], "folders": [folder], "eps": "16/255"})

    text = (work / "out/results.md").read_text()
    rows = {
        name: [row for row in text.splitlines() if f"| {name} " in row] for name in ("Few", "fgsm")
    }
    assert "100.0" in rows["Few"][0]
    assert "**" not in "".join(rows["Few"])
    assert "**" in rows["fgsm"][0]
    assert "Few has only 5 of the images" in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"atacks": []}, "Did you mean attacks"),
        ({"seeds": ["one"]}, "seeds.0"),
        ({"attacks": ["mifgsm", "lpab"]}, "No attack is named 'lpab'"),
        ({"attacks": ["dim", "dim"]}, "twice"),
        ({"attacks": ["pna"]}, "finds none"),
        ({"settings": {"lpaa": {"n": 2}}}, "not among its attacks"),
        ({"settings": {"dim": {"beta": 2}}}, "In the attack dim.*no setting 'beta'"),
        ({"sweeps": {"dim": {"steps": 3}}}, "must be a list"),
        ({"eps": 16}, "write 16/255"),
        ({"targets": []}, "no targets"),
        ({"targets": ["gone.onnx", "lost.pt2"]}, "gone.onnx.\n.*lost.pt2"),
        ({"defenses": ["jpg"]}, "No defence is named"),
        ({"groups": {"CNN": ["resnet"]}}, "not among the targets"),
        ({"reference": "lpaa"}, "reference must be"),
        ({"folders": [{"path": "gone", "surrogate": "nets.py:first"}]}, "no folder"),
        ({"folders": [{"path": "data", "surrogate": "nets.py:first", "eps": 16}]}, "16/255"),
        ({"folders": [{"path": "data", "surrogate": []}]}, "surrogate"),
    ],
)
def test_mistakes_are_named_before_any_work(work, changes, message):
    with pytest.raises(lpaa.InputError, match=message):
        bench(changes)

    assert not (work / "out").exists()


def test_other_files_and_other_processes_are_left_alone(work, no_pages):
    with pytest.raises(lpaa.InputError, match="not an lpaa bench"):
        bench(out="data")
    with store.Store("out").locked("0-of-1"), pytest.raises(lpaa.InputError, match="Another"):
        bench()


def test_a_dry_run_writes_nothing_and_counts_what_is_missing(work, cli, no_pages):
    assert bench(dry_run=True)["gradients"].sum() == 2 * 24 * 10
    assert not (work / "out").exists()
    bench(limit=4)
    assert bench(dry_run=True)["gradients"].sum() == 2 * 20 * 10

    command = "bench", "paper-init", "--data", "data", "--out", "out", "--dry-run"
    status, printed, _ = cli(*command, "--surrogate", "nets.py:first", "--target", "nets.py:second")
    assert status == 0
    assert f"{24 * (200 + 200 + 205 + 300 + 305):,}" in printed


def test_the_sweep_suite_is_three_by_three_around_the_papers_setting():
    attacks = [entry.build() for entry in entries_of(load_suite("paper-sweep"))]

    assert len({(each.sampler.p, each.sampler.beta) for each in attacks}) == 9
    assert attacks[4] == lpaa.LPAA()


def test_a_change_that_no_hash_sees_is_refused(work, no_pages, monkeypatch):
    source = (work / "nets.py").read_text()
    (work / "nets.py").write_text("import os" + source.replace("-300", "-int(os.environ['SCALE'])"))
    monkeypatch.setenv("SCALE", "300")
    bench()
    lpaa.run_attack(lpaa.FGSM(), "nets.py:first", "data", "run")
    monkeypatch.setenv("SCALE", "200")

    for call in (bench, lambda: lpaa.run_attack(lpaa.FGSM(), "nets.py:first", "data", "run")):
        with pytest.raises(lpaa.InputError, match="other logits"):
            call()


def test_a_replaced_target_keeps_its_settings_and_its_group(work, no_pages):
    target = "nets.py:second,size=8"

    table = bench(
        {"targets": [target, "nets.py:third"], "groups": {"G": [target]}}, targets=[target]
    )

    assert set(table["target"]) == {target}
    assert store.Store("out").grid()["groups"] == {"G": [0]}


def test_a_report_never_replaces_results_with_blanks(work):
    bench({"attacks": ["fgsm"]})
    before = (work / "out/results.csv").read_text()
    shutil.rmtree("out/runs")

    with pytest.raises(lpaa.InputError, match="have gone"):
        lpaa.report("out")
    assert (work / "out/results.csv").read_text() == before


def test_two_functions_of_one_file_never_share_scores(work, no_pages):
    with (work / "nets.py").open("a") as file:
        file.write(
            "class Signed(Colours):\n"
            "    def forward(self, images): return self._sign * super().forward(images)\n"
            "def up(): model = Signed(); model._sign = 1; return model\n"
            "def down(): model = Signed(); model._sign = -1; return model\n"
        )

    table = bench({"attacks": ["fgsm"]}, targets=["nets.py:up", "nets.py:down"], force=True)

    assert table["clean_accuracy"].tolist() == [1, 0]


def test_the_result_files_follow_images_that_are_put_back(work):
    run = work / "out" / bench({"attacks": ["fgsm"]})["run"][0]
    before = (work / "out/results.csv").read_text()
    shutil.copytree(run / "images", "kept")

    for source, is_as_before in (run / "clean", False), ("kept", True):
        shutil.copytree(source, run / "images", dirs_exist_ok=True)
        bench({"attacks": ["fgsm"]})

        assert ((work / "out/results.csv").read_text() == before) == is_as_before


def test_a_changed_image_costs_no_work_beyond_the_limit(work, done, no_pages):
    bench({"attacks": ["fgsm"]})
    write_colour(work / "data/images/p00.png", 0, seed=99)
    done.clear()

    bench({"attacks": ["fgsm"]}, limit=2)
    table = bench({"attacks": ["fgsm"]})

    assert done["attacked"] == 2
    assert table[["images", "gradients_per_image"]].values.tolist() == [[24, 1]] * 2


def test_replacements_are_checked_as_a_suites_own_lists_are(work, no_pages):
    table = bench(attacks=["fgsm"], surrogates=[["nets.py:first", "nets.py:third"]])

    assert set(table["surrogate"]) == {"nets.py:first + nets.py:third"}
    with pytest.raises(lpaa.InputError, match="Give names"):
        bench(attacks=[lpaa.FGSM()])
    with pytest.raises(lpaa.InputError, match="no images"):
        lpaa.benchmark(SUITE, lpaa.load_data("data")[:0], "out")


@pytest.mark.parametrize("text", ['{"rates": [1]}', "[]"])
def test_another_programs_grid_is_left_alone(work, text):
    (work / "out").mkdir()
    (work / "out/grid.json").write_text(text)

    for call in bench, lambda: lpaa.report("out"):
        with pytest.raises(lpaa.InputError, match="lpaa bench"):
            call()
    assert files_in(work / "out") == {"grid.json": text.encode()}
