"""Whole commands, and code of a user's own, on a GPU beside the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    COLOURS,
    GPUS,
    Apply,
    engine_for,
    gradient,
    program,
    seeded,
    small_batch,
    small_net,
    write_colours,
)
from pandas.testing import assert_frame_equal
from torch import nn
from torch.testing import assert_close

import lpaa
from lpaa.data.run_folder import RunFolder

DEFENSES = ["none", "bit", "jpeg", "resize-pad"]
COUNTS = ["fooled", "clean_correct", "white_box"]


@pytest.mark.parametrize("device", GPUS)
def test_attack_and_score(work, device):
    def scores(on):
        run = lpaa.run_attack(lpaa.Admix(steps=2), "nets.py:first", "data", on, device=on)
        assert RunFolder(run).chunks()[0].device.startswith(on)
        return lpaa.score(run, ["nets.py:first", "nets.py:second"], defenses=DEFENSES, device=on)

    assert_frame_equal(scores(device)[COUNTS], scores("cpu")[COUNTS])


@pytest.mark.parametrize("device", GPUS)
def test_bench(work, device):
    suite = {
        "attacks": "mifgsm", "surrogates": "nets.py:first", "targets": "nets.py:second",
        "eps": "10/255", "precision": "fused",
    }  # fmt: skip

    costs = lpaa.benchmark(suite, "data", device, devices=device, dry_run=True)
    there, here = (lpaa.benchmark(suite, "data", on, devices=on) for on in (device, "cpu"))

    assert len(costs)
    assert_frame_equal(there[COUNTS], here[COUNTS])


@pytest.mark.parametrize("device", GPUS)
def test_audit_with_a_fitted_head(work, device, small_backbone):
    data = write_colours(work / "more", 80)

    found = lpaa.audit("nets.py:first", data, "out", minutes=0, device=device)

    assert found["budgets"]["16/255"]["white_box"] > 0.9


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("last", [torch.clone, torch.Tensor.cpu])
def test_a_hooked_model_whose_logits_may_leave_the_device(device, last):
    images, labels = small_batch(4, dtype=torch.float32)
    model = nn.Sequential(small_net(dtype=torch.float32), Apply(last))
    model[0][2].register_full_backward_hook(lambda _, given, __: (given[0] / 2,))
    expected, engine = gradient(model, images, labels), engine_for(model.to(device))

    found = engine.evaluate(images.to(device), labels.to(device)).gradient

    assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-2)
    assert engine.precision == "fused" or last is torch.Tensor.cpu


@pytest.mark.parametrize("device", GPUS)
def test_a_listed_network_may_stay_on_the_host(device):
    images, labels = small_batch(4, dtype=torch.float32)
    model = nn.Sequential(small_net(dtype=torch.float32), Apply(torch.clone))
    model.average = [small_net(1, torch.float32)]

    assert lpaa.FGSM().run(model.to(device), images, labels, precision="fused").precision == "fused"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        with seeded(0):
            self.rows = nn.LSTM(3, 10, batch_first=True)

    def forward(self, images):
        return self.rows(images.mean(3).mT)[0].sum(1)


class FromHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net(dtype=torch.float32)

    def forward(self, images):
        return self.net(images - torch.ones(3, 1, 1).to(images) / 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("kind", [Recurrent, FromHost])
def test_recurrent_layers_and_host_tensors(kind, precision, device):
    (images, labels), model = small_batch(4, dtype=torch.float32), kind().eval()
    expected = gradient(model, images, labels)
    engine = engine_for(model.to(device), precision=precision)

    found = engine.evaluate(images.to(device), labels.to(device)).gradient.cpu()

    assert (found - expected).norm() < 0.05 * expected.norm()
    assert engine.precision == precision
    assert torch.backends.cudnn.enabled


PLACED = """
class Placed(Colours):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(3, 1, 1, device="{held}")
        self.for_numpy = torch.ones(8, dtype=torch.float64)

    def forward(self, images):
        return super().forward(images - self.mean + torch.zeros(3, 1, 1, device="{named}"))
"""


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("is_held_there", [False, True])
def test_a_model_may_name_its_device_and_hold_plain_tensors(work, device, is_held_there):
    held, model = device if is_held_there else "cpu", "placed.py:Placed"
    (work / "placed.py").write_text(COLOURS + PLACED.format(held=held, named=device))
    suite = {"attacks": "fgsm", "surrogates": model, "targets": model}

    run = lpaa.run_attack(lpaa.FGSM(), model, "data", "run", device=device)
    tables = (
        lpaa.score(run, model, device=device),
        lpaa.benchmark(suite, "data", "a", devices=device),
    )
    audit = lpaa.audit(model, "data", "b", surrogates="nets.py:third", minutes=0, device=device)

    assert [table[COUNTS].values.tolist() for table in tables] == [[[24, 24, True]]] * 2
    assert audit["budgets"]["16/255"]["white_box"] == 1


@pytest.mark.parametrize("device", GPUS)
def test_a_model_that_runs_only_on_the_cpu_is_told_so(work, device):
    (work / "placed.py").write_text(COLOURS + PLACED.format(held="cpu", named="cpu"))
    run = lpaa.run_attack(lpaa.FGSM(), "placed.py:Placed", "data", "run", device="cpu")

    with pytest.raises(lpaa.InputError, match=f"cannot run on {device}.*another --device"):
        lpaa.score(run, "placed.py:Placed", device=device)


@pytest.mark.skipif(sys.platform != "linux", reason="the pretend GPU needs Linux")
def test_the_mps_tests_pass_on_a_pretend_gpu():
    program("g++")
    command = sys.executable, "-m", "pytest", "-q", "-p", "pretend_gpu", "-m", "mps"

    ran = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "skipped" not in ran.stdout
