import json
import shutil

import pytest
import torch
from helpers import colours, files_in, seeded, write_colour
from torch import nn

import lpaa
from lpaa.bench.audit.effort import effort_for
from lpaa.bench.audit.heads import fitted_head
from lpaa.bench.audit.split import split

BROUGHT = "--surrogate", "nets.py:second"


@pytest.fixture
def folders(work):
    for number in range(48):
        write_colour(work / f"photos/c{number % 4}/{number}.png", number % 4, seed=number)
    return work / "photos"


def test_transfer_lies_between_its_controls_and_sets_the_exit_status(work, cli):
    command = "audit", "nets.py:first", "data", "--out", "out", "--minutes", 0, *BROUGHT

    status, printed, _ = cli(*command, "--fail-above", "50%")

    found = json.loads((work / "out/audit.json").read_text())
    assert list(found["budgets"]) == ["2/255", "4/255", "8/255", "16/255"]
    # The classes are 25 levels apart, so only the largest budget crosses to another.
    assert found["budgets"]["8/255"] == {"noise": 0, "transfer": 0, "white_box": 0}
    assert found["budgets"]["16/255"] == {"noise": 0, "transfer": 1, "white_box": 1}
    assert (status, found["images"], found["surrogates"][0]["accuracy"]) == (1, 20, 1)
    assert "on 20 of the 20 images" in printed
    assert [each["defense"].partition(":")[0] for each in found["defenses"]] == [
        "bit",
        "jpeg",
        "resize-pad",
    ]
    page = (work / "out/report.html").read_text()
    assert "not attacked adaptively" in page
    assert "does not prove robustness" in page

    status, _, messages = cli(*command, "--fail-above", 1)
    assert (status, "All is done already" in messages) == (0, True)
    (work / "out/report.html").unlink()
    assert lpaa.report(work / "out").read_text() == page


def test_the_audited_model_takes_no_part_in_the_transfer_images(work):
    torch.onnx.export(colours(seed=2).eval(), (torch.rand(1, 3, 12, 12),), "m.onnx", verbose=False)
    module = colours().train()

    own = lpaa.audit(module, "data", "a", surrogates="nets.py:second", minutes=0)
    onnx = lpaa.audit("m.onnx", "data", "b", surrogates="nets.py:second", minutes=0)

    pattern = "runs/transfer*/images/*"
    assert files_in(work / "a", pattern) == files_in(work / "b", pattern) != {}
    assert (own["budgets"]["16/255"]["white_box"], onnx["budgets"]["16/255"]["white_box"]) == (
        1,
        None,
    )
    assert module.training
    with pytest.raises(lpaa.InputError, match="is the audited model"):
        lpaa.audit("nets.py:third", "data", "c", surrogates=colours(seed=2))


def test_heads_are_fitted_on_images_that_are_never_attacked(work, folders, small_backbone):
    found = lpaa.audit(colours(4), folders, "out", minutes=0)

    fitted = split(lpaa.load_data(folders))[0]
    attacked = {image["id"] for image in json.loads((work / "out/grid.json").read_text())["images"]}
    assert (found["images_for_surrogates"], len(attacked)) == (24, 20)
    assert attacked.isdisjoint(fitted.ids)
    assert found["surrogates"][0]["accuracy"] > 0.9
    assert {row["class"] for row in found["weakest_classes"]} == {"c0", "c1", "c2", "c3"}


def test_a_head_is_the_optimum_of_its_loss_and_never_gives_an_absent_class():
    with seeded(0):
        labels = torch.tensor([0] * 30 + [2] * 10)
        features = torch.randn(40, 6) * 5 + 100 + 8 * labels[:, None]

    weight, bias = fitted_head(features, labels, 3)

    errors = (features @ weight.T + bias).softmax(1) - nn.functional.one_hot(labels, 3)
    # The bias has no penalty, so at the optimum the classes' mean errors cancel.
    assert (errors[:30].mean(0) + errors[30:].mean(0)).abs().max() < 1e-3
    assert errors.abs().max() < 0.5


def test_too_few_images_are_refused_with_the_number_needed(work, folders):
    for number in (0, 4, 8):
        (folders / f"c0/{number}.png").unlink()
    with pytest.raises(lpaa.InputError, match=r"needs 10 images of each class.*c0 has 9"):
        lpaa.audit(colours(4), folders, "out")

    for name in ("c0", "c1"):
        shutil.rmtree(folders / name)
    with pytest.raises(lpaa.InputError, match="needs 20 images of each class"):
        split(lpaa.load_data(folders))


def test_a_model_whose_hook_feeds_its_answer_is_audited_as_it_runs(work):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = colours().double()
            self.inner.register_forward_hook(lambda _, __, out: setattr(self, "answer", out))

        def forward(self, images):
            self.inner(images)
            return self.answer

    model, brought = Tapped(), [colours(seed=1).double(), colours(seed=2)]

    found = lpaa.audit(model, "data", "out", surrogates=brought, minutes=0)

    assert found["budgets"]["16/255"] == {"noise": 0, "transfer": 1, "white_box": 1}
    assert (model.training, model.inner.centres.dtype) == (True, torch.float64)


class Ignores(nn.Module):
    def forward(self, images):
        return torch.eye(8)[:1].expand(len(images), 8)


@pytest.mark.parametrize("majority", [0, 100])
def test_a_model_that_ignores_its_input_gets_no_reassuring_report(work, majority):
    for number in range(majority):
        write_colour(work / f"data/images/more{number}.png", 0, seed=number)
    with (work / "data/labels.csv").open("a") as file:
        file.writelines(f"more{number}.png,0,1\n" for number in range(majority))

    with pytest.raises(lpaa.InputError, match="every image class 0"):
        lpaa.audit(Ignores(), "data", "out", surrogates="nets.py:first", minutes=0)
    forced = lpaa.audit(Ignores(), "data", "out", surrogates="nets.py:first", minutes=0, force=True)

    assert not forced["conclusive"]
    assert "says nothing about robustness" in (work / "out/report.html").read_text()


def test_more_minutes_buy_images_and_then_gradients():
    costs = {"audited": 8e9, "audited_passes": 92, "surrogates": [8e9, 9e9], "budgets": 4}
    torch_threads = torch.get_num_threads()

    short, long, longer = (
        effort_for(minutes / torch_threads + 0.75, 200, torch.device("cpu"), **costs)
        for minutes in (20, 40, 200)
    )

    assert (long.images, long.steps) == (2 * short.images + long.images % 2, short.steps)
    assert longer.images == 200
    assert longer.steps > 3 * long.steps


def test_one_relative_name_in_two_folders_is_two_models(work, monkeypatch):
    monkeypatch.setattr("lpaa.bench.grid.store._SETTLED_NANOSECONDS", 0)
    digests = set()
    for seed in (0, 2):
        (work / f"v{seed}").mkdir()
        monkeypatch.chdir(work / f"v{seed}")
        program = torch.export.export(colours(seed=seed), (torch.rand(1, 3, 12, 12),))
        torch.export.save(program, "m.pt2")
        lpaa.audit("m.pt2", "../data", "../out", surrogates="../nets.py:second", minutes=0)
        digests.add(json.loads((work / "out/grid.json").read_text())["judges"][0]["key"])

    assert len(digests) == 2
