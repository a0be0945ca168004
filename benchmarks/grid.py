"""What a grid adds to its attacks and scores, and the time to run it again or to report on it."""

import resource
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn

import lpaa
from benchmarks.scaling import command_seconds, in_new_process, peak_gigabytes
from benchmarks.timing import seconds
from lpaa.bench.grid import units, workbench

IMAGES, ATTACKS, TARGETS = 1000, 20, 14


def quick_suite(data: Path, work: Path) -> dict[str, float]:
    """Bare work is loading the models, the attacks themselves, and predicting."""
    shutil.rmtree(out := work / "quick", ignore_errors=True)
    spent = []

    def clocked(function: Any) -> Any:
        def run(*args: Any) -> Any:
            started, result = time.perf_counter(), function(*args)
            spent.append(time.perf_counter() - started)
            return result

        return run

    import timm  # noqa: F401, as part of loading a model

    with ExitStack() as stack:
        for owner, name in (
            (lpaa.Attack, "perturb"),
            (units, "predict"),
            (workbench, "load_model"),
        ):
            stack.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        whole = seconds(lambda: lpaa.benchmark("quick", data, out, limit=32))
    again = command_seconds(
        "bench", "quick", "--data", str(data), "--out", str(out), "--limit", "32"
    )
    return {"seconds": round(whole, 1), "bare": round(sum(spent), 1), "again": round(again, 2)}


def large_grid() -> dict[str, float]:
    """Noise on tiny images and models, since a report's work does not depend on their size."""
    with tempfile.TemporaryDirectory() as name:
        folder, generator = Path(name), np.random.default_rng(0)
        for number in range(IMAGES):
            file = folder / "data" / str(number % 10) / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(file)
        for number in range(TARGETS):
            network = nn.Sequential(nn.Flatten(), nn.Linear(768, 10))
            shapes = ({0: torch.export.Dim.AUTO},)
            program = torch.export.export(
                network, (torch.rand(2, 3, 16, 16),), dynamic_shapes=shapes
            )
            torch.export.save(program, folder / f"{number}.pt2")
        lines = [
            f"attacks = {[f'noise{number}' for number in range(ATTACKS)]}",
            'surrogates = ["0.pt2"]',
            f"targets = {[f'{number}.pt2' for number in range(TARGETS)]}",
            *(f'settings.noise{n} = {{attack = "noise", seed = {n}}}' for n in range(ATTACKS)),
        ]
        (folder / "suite.toml").write_text("\n".join(lines))
        command = "bench", f"{folder}/suite.toml", "--data", f"{folder}/data", "--force"
        command += "--out", f"{folder}/out"
        command_seconds(*command)
        return {"again": round(command_seconds(*command), 2)} | in_new_process(
            _report, folder / "out"
        )


def _report(out: Path) -> dict[str, float]:
    whole = command_seconds("report", str(out))
    return {"report": round(whole, 1), "gigabytes": peak_gigabytes(resource.RUSAGE_CHILDREN)}
