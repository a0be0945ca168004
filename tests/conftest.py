import logging
import sys

import pytest
import timm
import torch
from helpers import COLOURS, seeded, small_classifier, write_colours, write_data
from hypothesis import settings

from lpaa.cli.main import main
from lpaa.engine import fast

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
    if item.get_closest_marker("mps") and not torch.backends.mps.is_available():
        pytest.skip("no Apple GPU")


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working folder, with 24 images in `data` and three models of them in `nets.py`."""
    write_colours(tmp_path / "data")
    (tmp_path / "nets.py").write_text(COLOURS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small_models(monkeypatch):
    def load(spec, device):
        model = small_classifier(int(spec.source != "resnet50.tv_in1k")).to(device)
        model.name = spec.source
        return model

    monkeypatch.setattr("lpaa.models.loading._named", load)


@pytest.fixture
def small_backbone(monkeypatch):
    """For an audit to fit its heads on."""

    def untrained(name, pretrained=False, create=timm.create_model, **options):
        with seeded(0):
            return create(name, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **options)

    monkeypatch.setattr(timm, "create_model", untrained)
    monkeypatch.setattr("lpaa.bench.audit.run.BACKBONES", ("test_resnet.r160_in1k",))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command, and return its status, standard output and standard error."""
    logger = logging.getLogger("lpaa")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lpaa", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], fast.trace
    monkeypatch.setattr(fast, "trace", lambda *args: calls.append(1) or trace(*args))
    return calls
