"""Many files: indexing them, and scoring them beside the bare forward passes."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import lpaa
from benchmarks.scaling import in_new_process, peak_gigabytes
from benchmarks.speed import MODELS
from benchmarks.timing import seconds
from lpaa.data.dataset import Dataset
from lpaa.data.numbering import imagenet_ids

TARGET = MODELS["ResNet-18"]  # the quickest, beside which reading files weighs most
_FILES = 50_000


def indexing() -> dict[str, float]:
    """From the start of a new process to its exit, for ImageNet's validation set in each layout."""
    ids = list(imagenet_ids())
    rows = [(f"ILSVRC2012_val_{number:08}", number % 1000) for number in range(_FILES)]
    tables = {
        "labels.csv": ["filename,label", *(f"{name}.JPEG,{label}" for name, label in rows)],
        "LOC_val_solution.csv": [
            "ImageId,PredictionString",
            *(f"{name},{ids[label]} 1 1 9 9 " for name, label in rows),
        ],
        "val.txt": [f"{name}.JPEG {label}" for name, label in rows],
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, label in rows:
            Path(folder, ids[label]).mkdir(exist_ok=True)
            Path(folder, ids[label], f"{name}.JPEG").touch()
        times = {"class folders": _indexing_seconds(folder)}
        for name, lines in tables.items():
            Path(folder, name).write_text("\n".join(lines))
            times[name] = _indexing_seconds(folder)
            Path(folder, name).unlink()
    return times


def _indexing_seconds(folder: str) -> float:
    command = [
        sys.executable,
        "-c",
        f"import lpaa; assert len(lpaa.load_data({folder!r})) == {_FILES}",
    ]
    return round(seconds(lambda: subprocess.run(command, check=True)), 2)


def scoring(data: Dataset, count: int, device: torch.device) -> dict[str, float]:
    """The images are repeated to reach `count`, and perturbed with noise."""
    with tempfile.TemporaryDirectory() as folder:
        lines, labels = ["filename,label"], data.labels.tolist()
        for number in range(count):
            Path(folder, f"{number}.png").symlink_to(data.items[number % len(data)].path.absolute())
            lines.append(f"{number}.png,{labels[number % len(data)]}")
        Path(folder, "labels.csv").write_text("\n".join(lines))
        run = lpaa.run_attack(lpaa.get_attack("noise"), TARGET, folder, Path(folder, "run"))
        return in_new_process(_scoring, run, count, device)


def _scoring(run: Path, count: int, device: torch.device) -> dict[str, float]:
    model, score = lpaa.load_model(TARGET, device), lpaa.score
    batch = torch.rand(8 if device.type == "cpu" else 64, 3, 224, 224, device=device)

    def bare() -> float:
        with torch.no_grad():
            model(batch)
            return seconds(lambda: [model(batch) for _ in range(10)]) / (10 * len(batch))

    before, whole, after = bare(), seconds(lambda: score(run, model)), bare()
    return {
        "seconds": round(whole, 2),
        "bare": round(count * (before + after), 2),
        "gigabytes": peak_gigabytes(resource.RUSAGE_SELF),
    }
