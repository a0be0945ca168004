"""Mistakes that would give a quietly wrong rate are put right, or refused before any work."""

import errno
import json
import os
from dataclasses import dataclass

import pytest
import torch
from helpers import colours, files_in, write_colour, write_colours
from PIL import Image
from torch import nn

import lpaa
from lpaa.data.images import read_image

ATTACK = lpaa.MIFGSM(steps=2)


def labels_of(run):
    return lpaa.load_data(run, label_base=0).labels.tolist()


def attack(model, data="data", out="run", **options):
    return lpaa.run_attack(ATTACK, model, data, out, **options)


class Then(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.net, self.before, self.after = colours(), before, after

    def forward(self, images):
        return self.after(self.net(self.before(images)))


def with_background():
    return Then(after=lambda z: torch.cat([z[:, :1] * 0 - 99, z], 1))


@pytest.mark.parametrize("limit", [1, 7, 24])
def test_labels_from_1_are_put_right_and_the_score_says_so(work, cli, limit):
    write_colours(work / "data", offset=1)

    assert (
        cli(
            "attack",
            "data",
            "--out",
            "run",
            "--surrogate",
            "nets.py:first",
            "--attack",
            "fgsm",
            "--limit",
            limit,
        )[0]
        == 0
    )

    assert labels_of("run") == [number % 8 for number in range(limit)]
    assert "labels.csv are counted from 1" in cli("score", "run", "--target", "nets.py:second")[1]


def test_a_stated_base_is_never_overruled(work):
    write_colours(work / "data", offset=1)
    (work / "data/labels.csv").write_text(
        (work / "data/labels.csv").read_text().replace(",8", ",3")
    )
    data = lpaa.load_data("data", label_base=0)

    with pytest.raises(lpaa.InputError, match="count from 1"):
        attack(colours(), data)
    assert labels_of(attack(colours(), data, force=True))[:2] == [1, 2]


def test_a_label_past_the_last_class_names_its_row(work):
    with (work / "data/labels.csv").open("a") as file:
        file.write("last.png,8,0\n")
    write_colour(work / "data/images/last.png", 0)

    with pytest.raises(lpaa.InputError, match=r"line 26: class 8 is out of range.* 0 to 7"):
        attack(colours())


def test_a_background_class_must_be_declared(work):
    declared, run = lpaa.load_model(with_background(), background=True), attack(colours())

    assert lpaa.score(run, [declared, colours(seed=1)])["clean_accuracy"].tolist() == [1, 1]
    for call in (
        lambda: lpaa.score(run, with_background()),
        lambda: attack(with_background(), out="other"),
        lambda: attack(with_background(), lpaa.load_data("data")[:2], out="other"),
        lambda: attack([colours(), with_background()], out="other"),
    ):
        with pytest.raises(lpaa.InputError, match="background=true"):
            call()


def test_another_class_order_is_refused_but_not_on_few_images(work, caplog):
    shuffled = Then(after=lambda z: z[:, [3, 6, 5, 0, 7, 2, 1, 4]])

    with pytest.raises(lpaa.InputError, match=r"0 of 24.*another order.*--classes.*--force"):
        attack(shuffled)
    assert not (work / "run").exists()
    attack(shuffled, lpaa.load_data("data")[:19])
    assert "another order" in caplog.text
    with pytest.raises(lpaa.InputError, match=r"0 of 24.*reorder its outputs"):
        lpaa.score(attack(colours(), out="good"), shuffled)
    assert lpaa.score("good", shuffled, force=True)["clean_accuracy"][0] == 0


def test_two_swapped_classes_are_refused_though_most_are_right(work):
    write_colours(work / "data", 48)
    swapped = Then(after=lambda z: z[:, [0, 1, 5, 3, 4, 2, 6, 7]])
    merged = Then(after=lambda z: z - 99 * torch.eye(8)[[2, 3]].sum(0))

    with pytest.raises(lpaa.InputError, match=r"36 of 48.*gets 48.*takes class 2 for class 5"):
        lpaa.score(attack(colours()), swapped)
    for weak in (merged, Then(after=lambda z: z[:, [0, 2, 3, 3, 4, 5, 6, 7]])):
        assert 0.6 < lpaa.score("run", weak)["clean_accuracy"][0] <= 0.75


def test_a_later_models_names_do_not_renumber_the_labels(work):
    for label, name in enumerate("abcdefgh"):
        write_colour(work / f"folders/{name}/a.png", label)
    named = lpaa.load_model(Then(after=lambda z: z[:, [1, 0, 2, 3, 4, 5, 6, 7]]))
    named.class_names = [*"bacdefgh"]

    with pytest.raises(lpaa.InputError, match="'a' as class 1, and an earlier model has it as 0"):
        attack([colours(), named], "folders")
    assert labels_of(attack([colours(), named], "folders", force=True)) == [*range(8)]


def test_a_model_that_always_names_the_commonest_class_is_refused(work):
    for number in range(32):
        write_colour(work / f"folders/{int(number > 7)}/{number}.png", int(number > 7))
    stuck = Then(after=lambda z: z[:, 1:2] / 1e4 + 5)

    with pytest.raises(lpaa.InputError, match=r"24 of 32.*every image class 1"):
        attack(stuck, "folders")


def test_a_model_that_seldom_names_the_rare_class_is_not_stuck(work):
    for number in range(100):
        write_colour(work / f"folders/{int(number < 20)}/{number}.png", 0)
    data = lpaa.load_data("folders")
    last_drawn = [item for item in data.shuffled() if item.label == "1"][-1]
    write_colour(last_drawn.path, 1)

    assert labels_of(attack(colours(classes=2), data)).count(1) == 20


def test_the_reading_of_numbered_folders_does_not_depend_on_a_limit(work):
    def eleventh_is_colour_2(logits):
        return torch.cat([logits, logits[:, :3] * 0 - 99], 1)[:, [0, 1, 8, 3, 4, 5, 6, 7, 9, 10, 2]]

    for name in range(11):
        (work / f"folders/{name}").mkdir(parents=True)
    for name, colour, count in [(0, 0, 10), (1, 1, 10), (10, 2, 8)]:
        for number in range(count):
            write_colour(work / f"folders/{name}/{number}.png", colour)
    model = Then(after=eleventh_is_colour_2)

    run = attack(model, lpaa.load_data("folders")[:21])

    assert labels_of(run)[-1] == 10
    assert lpaa.score(run, model, clean="folders")["clean_accuracy"][0] == 1


@pytest.mark.parametrize("numbers", [(1, 0), (2, 1), (18, 17)])
def test_numbers_beside_the_class_names_count_if_they_fit_the_model(work, numbers):
    names = ("dog", "fish") if numbers[0] < 3 else ("fish", "dog")
    rows = [f"p01.png,{names[0]},{numbers[0]}", f"p00.png,{names[1]},{numbers[1]}"]
    (work / "data/labels.csv").write_text("\n".join(["filename,class,class_id", *rows]))

    assert labels_of(attack(colours(classes=2))) == [1, 0]


def test_a_folder_of_runs_among_class_folders_is_no_class(work):
    for label, name in enumerate(["cat", "truck"]):
        write_colour(work / f"folders/{name}/a.png", label)

    for _ in range(2):
        data = lpaa.load_data("folders", classes="sorted")
        assert labels_of(attack(colours(classes=2), data, "folders/runs/a")) == [0, 1]


@pytest.mark.parametrize(
    ("model", "cure"),
    [
        (lambda: lpaa.load_model(colours(), mean="imagenet", std="imagenet"), "no mean or std"),
        (lambda: Then(lambda x: x / 2 + 0.5), "mean=0.5,std=0.5"),
        (lambda: Then(lambda x: x / 255), "std=1/255"),
    ],
)
def test_a_wrong_normalisation_is_named(work, model, cure):
    with pytest.raises(lpaa.InputError, match=f"{cure} after its name it gets 24"):
        attack(model())


@pytest.mark.parametrize("before", [lambda x: (x * 255).round() / 255, torch.Tensor.detach])
def test_dead_gradients_are_refused(work, before):
    with pytest.raises(lpaa.InputError, match="gradient"):
        attack(Then(before))
    assert not (work / "run").exists()


def test_one_dead_image_is_named_and_leaves_the_others_alone():
    images, labels = torch.full((2, 3, 4, 4), 0.5), [0, 0]
    images[1] = 0.1
    model = Then(lambda x: x.clamp(min=0.3))

    with pytest.warns(UserWarning, match="image 1 is zero"):
        found = ATTACK(model, images, labels)

    assert found[1].equal(images[1])
    assert found[:1].equal(ATTACK(model, images[:1], labels[:1]))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["0", "1", "10", "11", "2", "3", "4", "5"], range(8)),  # in text order
        (["3", "5", "7"], [3, 5, 7]),
        (
            [
                f"n0{n}"
                for n in (1440764, 1443537, 1751748, 2119789, 3995372, 4004767, 4005630, 4008634)
            ],
            range(8),
        ),
    ],
)
def test_the_model_decides_how_folders_are_numbered(work, names, classes):
    for name, label in zip(names, classes, strict=True):
        write_colour(work / "folders" / name / "same.png", label)

    assert labels_of(attack(colours(), "folders")) == list(classes)
    assert len(files_in(work / "run/images")) == len(names)


def test_folders_that_are_not_all_the_classes_need_the_models_names(work):
    write_colour(work / "folders/blue/a.png", 4)
    write_colour(work / "folders/Red/a.png", 1)
    model = lpaa.load_model(colours())

    with pytest.raises(lpaa.InputError, match="--classes FILE"):
        attack(model, "folders")
    model.class_names = ["black", "red, scarlet", "green", "yellow", "blue", "a", "b", "c"]
    assert labels_of(attack(model, "folders")) == [1, 4]


def test_a_targeted_run_says_how_to_give_targets(work):
    (work / "data/labels.csv").write_text("filename,label\np00.png,0\n")

    with pytest.raises(lpaa.InputError, match="targeted_label"):
        lpaa.run_attack(lpaa.MIFGSM(targeted=True), colours(), "data", "run")


def test_without_labels_only_changes_of_prediction_are_reported(work, cli):
    run = attack(colours(), lpaa.load_data("data", "none"))

    scores = json.loads(cli("score", run, "--target", "nets.py:second", "--json")[1])
    (row,) = scores["targets"]
    assert labels_of(run) == [number % 8 for number in range(24)]
    assert (row["clean_accuracy"], row["success"], scores["mean_black_box"]) == (None, None, None)
    changed = colours(seed=1)(lpaa.load_data(run).images(12)).argmax(1) != torch.tensor(
        labels_of(run)
    )
    assert row["prediction_changed"] == pytest.approx(changed.float().mean().item())
    printed = cli("score", run, "--target", "nets.py:second")[1]
    assert "changed" in printed
    assert "ccuracy" not in printed


@pytest.mark.parametrize("size", [None, 8])
def test_native_size_keeps_each_files_own(work, size):
    sizes = [(10, 30), (12, 12), (10, 30), (25, 9), (12, 12)]
    for label, each in enumerate(sizes):
        write_colour(work / f"mixed/{label}/a.png", label, each)
    model = lpaa.load_model(colours(), size=size)

    run = attack(model, "mixed", size="native")

    for label in range(5):
        clean, adversarial = (read_image(run / f"{k}/{label}/a.png") for k in ("clean", "images"))
        assert clean.equal(read_image(work / f"mixed/{label}/a.png"))
        assert (adversarial.int() - clean).abs().max() == 16
    table = lpaa.score(run, model)
    assert (table["success"][0], table.attrs["size"]) == (1, "native")


def test_mixed_sizes_need_a_size(work):
    write_colour(work / "data/images/p03.png", 3, (20, 20))

    with pytest.raises(lpaa.InputError, match="--size native"):
        attack(colours())


def test_a_grey_surrogate_saves_grey_images_that_colour_targets_take(work):
    grey = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(200, 3))

    run = attack(grey, lpaa.load_data("data", "none"))

    assert Image.open(run / "images/p00.png").mode == "L"
    assert len(lpaa.score(run, [grey, colours()], defenses=["jpeg", "resize-pad:votes=1"])) == 4


def test_the_budget_is_in_pixels_whatever_the_model_does_inside():
    images = torch.tensor([0.0, 1.0]).repeat(1, 3, 4, 2)

    found = (ATTACK(Then(lambda x: (x * 255).flip(1) / 200), images, [5]) * 255).round()

    assert set(found[..., ::2].unique().tolist()) <= set(range(17))
    assert set(found[..., 1::2].unique().tolist()) <= set(range(239, 256))
    assert (found - images * 255).abs().max() == 16


def test_a_full_disk_names_the_file_and_loses_nothing(work, cli, monkeypatch):
    command = "attack", "data", "--surrogate", "nets.py:first", "--attack", "dim", "--out"
    monkeypatch.setattr("lpaa.engine.paths.chunk_size", lambda *_: 4)
    cli(*command, "whole")
    fsync = os.fsync

    def fill(descriptor):
        if len(list(work.glob("run/chunks/*.json"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fill)
        status, _, error = cli(*command, "run")

    assert status == 2
    assert "run/" in error.splitlines()[-1]
    assert "No space" in error
    assert not list(work.glob("run/**/*.part"))
    assert "8 of 24 images are done" in cli(*command, "run")[2]
    assert files_in(work / "run", "*/*.png") == files_in(work / "whole", "*/*.png")


def test_a_run_never_writes_over_its_own_inputs(work):
    run = attack(colours())
    before = files_in(run)

    for data in (run, run / "clean"):
        with pytest.raises(lpaa.InputError, match="holds this run's inputs"):
            attack(colours(), data, run)
    assert files_in(run) == before


def test_results_among_the_images_do_not_become_images(work):
    attack(colours(), lpaa.load_data("data/images", "none"), "data/images/run")

    assert len(lpaa.load_data("data/images", "none")) == 24


def test_another_tools_folder_gets_its_true_change_and_the_same_rates(work, cli):
    run = attack(colours())
    (work / "theirs").mkdir()
    for file in run.glob("images/*"):
        (work / "theirs" / f"{file.stem}.JPEG").write_bytes(file.read_bytes())
    targets = ["nets.py:first", "nets.py:second"]

    ours, theirs = (
        lpaa.score(run, targets),
        lpaa.score("theirs", targets, clean="data", surrogates=colours()),
    )

    assert theirs.drop(columns="gradients_per_image").equals(
        ours.drop(columns="gradients_per_image")
    )
    Image.new("RGB", (12, 12), "black").save(work / "theirs/p00.JPEG")
    scores = json.loads(
        cli("score", "theirs", "--clean", "data", "--target", *targets, "--json")[1]
    )
    assert scores["max_change"] == read_image(work / "data/images/p00.png").max()
    write_colour(work / "theirs/stray.png", 0)
    assert "stray.png" in cli("score", "theirs", "--clean", "data", "--target", *targets)[2]


@pytest.mark.parametrize("fit", ["crop", "stretch"])
def test_how_another_tool_resized_is_found(work, fit):
    (work / "wide").mkdir()
    Image.linear_gradient("L").rotate(90).resize((50, 20)).save(work / "wide/a.png")
    run = attack(colours(), "wide", size=12, fit=fit)

    found = lpaa.score(run / "images", colours(), clean="wide").attrs

    assert (found["fit"], found["max_change"]) == (fit, 16)


def test_clean_data_brings_other_labels_to_a_run_only_by_force(work):
    run, labels = attack(colours()), work / "data/labels.csv"
    labels.write_text(labels.read_text().replace(",7,", ",6,"))

    with pytest.raises(lpaa.InputError, match="3 of 24 images, such as p07, other classes"):
        lpaa.score(run, colours(), clean="data")
    assert lpaa.score(run, colours(), clean="data", force=True)["clean_accuracy"][0] == 21 / 24


def test_clean_data_may_count_from_1_but_not_want_other_classes_of_a_targeted_run(work):
    runs = attack(colours()), lpaa.run_attack(lpaa.FGSM(targeted=True), colours(), "data", "aimed")
    labels = write_colours(work / "data", offset=1) / "labels.csv"
    assert lpaa.score(runs[1], colours(), clean="data")["clean_accuracy"][0] == 1

    labels.write_text(labels.read_text().replace(",1,2", ",1,5"))

    assert lpaa.score(runs[0], colours(), clean="data")["clean_accuracy"][0] == 1
    with pytest.raises(lpaa.InputError, match="other classes"):
        lpaa.score(runs[1], colours(), clean="data")


def test_a_run_does_not_go_on_with_another_function_in_its_model(work):
    def rounding(levels):
        calls, shapes = 0, []

        def rounded(x):
            nonlocal calls
            calls += 1
            shapes.append(len(x))
            return x + ((x * levels).round() / levels - x).detach()

        return Then(rounded)

    model = rounding(254)
    for _ in range(2):
        attack(model)

    for model in rounding(253), Then(lambda x: x + 0):
        with pytest.raises(lpaa.InputError, match="code_sha256"):
            attack(model)


class Wrapper(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held
        self.register_buffer("mean", torch.zeros(3, 1, 1))

    def forward(self, x):
        return self.held[0](x - self.mean)


@pytest.mark.parametrize("hold", [lambda net: [net], lambda net: [net.forward]])
def test_networks_outside_a_wrappers_state_are_told_apart(work, hold):
    run = attack(Wrapper(hold(colours())))

    scores = lpaa.score(run, [Wrapper(hold(colours(seed=seed))) for seed in (0, 1)])

    assert scores["white_box"].tolist() == [True, False]


def test_a_model_in_train_mode_is_scored_as_its_own_eval_leaves_it(work):
    class Switched(Then):
        def train(self, mode=True):
            self.after = torch.neg if mode else torch.clone
            return super().train(mode)

    model = Switched().train()

    assert lpaa.score(attack(model), model)["clean_accuracy"][0] == 1
    assert (model.training, model.after) == (True, torch.neg)


def test_two_defences_of_one_label_are_never_taken_for_one(work):
    @dataclass(frozen=True)
    class Tinted(lpaa.Defense):
        name = "tinted"
        tint: torch.Tensor

        def __call__(self, images, ids):
            return images * self.tint[:, None, None]

    run, same, other = attack(colours()), Tinted(torch.ones(3)), Tinted(torch.zeros(3))

    scores = lpaa.score(run, colours(), defenses=[same, same, "bit", "bit:bits=4"])

    assert scores["defense"].tolist() == ["tinted", "bit"]
    assert Tinted({"red": 1}).label == "tinted:tint={'red': 1}"
    with pytest.raises(lpaa.InputError, match="both be shown as tinted"):
        lpaa.score(run, colours(), defenses=[same, other])


def test_a_path_may_start_at_home(work, monkeypatch):
    monkeypatch.setenv("HOME", str(work))

    attack(colours(), lpaa.load_data("~/data", labels="~/data/labels.csv"), "~/run")

    assert lpaa.score("~/run", colours())["images"][0] == 24
    assert not (work / "~").exists()


@pytest.mark.parametrize("text", ["{}", "[]", '{"images": [{"id": "x"}]}'])
def test_a_record_of_another_shape_is_named(work, text):
    record = min((attack(colours()) / "chunks").iterdir())
    record.write_text(text)

    with pytest.raises(lpaa.InputError, match=f"{record.name} is damaged"):
        lpaa.score("run", colours())


def test_an_empty_file_is_made_again(work):
    whole = files_in(run := attack(colours()), "*/*.png")
    (run / "images/p03.png").write_bytes(b"")

    assert files_in(attack(colours()), "*/*.png") == whole


def test_clean_data_must_hold_the_pixels_that_were_attacked(work):
    run, file = attack(colours()), work / "data/images/p03.png"
    Image.open(file).copy().save(file, compress_level=0)
    assert lpaa.score(run, colours(), clean="data").attrs["max_change"] == 16

    write_colour(file, 3, seed=99)

    with pytest.raises(lpaa.InputError, match=r"p03\.png is not the image"):
        lpaa.score(run, colours(), clean="data")
    (run / "clean/p03.png").unlink()
    with pytest.raises(lpaa.InputError, match="to compare it with"):
        lpaa.score(run, colours(), clean="data")
    file.unlink()
    with pytest.raises(lpaa.InputError, match="p03"):
        lpaa.score(run, colours(), clean="data")


@pytest.mark.parametrize("precision", ["fp32", "fused", "int8"])
def test_a_run_and_its_score_ignore_pytorchs_default_device(work, precision):
    model, defenses = colours(), ["none", "jpeg", "resize-pad"]
    expected = lpaa.score(attack(model, precision=precision), model, defenses=defenses)

    with torch.device("meta"):
        run = attack(model, out="again", precision=precision)
        assert lpaa.score(run, model, defenses=defenses).equals(expected)
