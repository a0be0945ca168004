"""ResNet-50 on few and many images, cold and warm. Each measurement has a process of its own."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import lpaa
from benchmarks.peers import plain_loop
from benchmarks.speed import MODELS
from benchmarks.timing import seconds, share_outside_model

SURROGATE = MODELS["ResNet-50"]
COUNTS = (1, 16, 200)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_gigabytes(who: int) -> float:
    if who == resource.RUSAGE_SELF and sys.platform == "linux":  # where it starts at the parent's
        status = Path("/proc/self/status").read_text()
        return round(int(status.partition("VmHWM:")[2].split()[0]) / 1e6, 2)
    return round(resource.getrusage(who).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), 2)


def python(folder: Path, count: int, device: torch.device, name: str, settings: dict) -> dict:
    """The first call on a loaded model, then the same call again."""
    data, model = lpaa.load_data(folder)[:count], lpaa.load_model(SURROGATE, device)
    images, attack, results = data.images(), lpaa.get_attack(name, **settings), []
    cold, warm = (
        seconds(lambda: results.append(attack.run(model, images, data.labels).precision))
        for _ in range(2)
    )
    return {
        "path": results[0],
        "cold": round(cold, 3),
        "warm": round(warm, 3),
        "gigabytes": peak_gigabytes(resource.RUSAGE_SELF),
        "plain": round(plain_loop(model, images.to(device), data.labels.to(device)), 6),
    }


def command_line(folder: Path, count: int, device: torch.device) -> dict:
    """From start to exit, with imports, loading the model, and reading and saving images."""
    with tempfile.TemporaryDirectory() as out:
        options = f"--attack mifgsm --surrogate {SURROGATE} --limit {count} --device {device}"
        whole = command_seconds("attack", str(folder), "--out", out, *options.split())
    return {"seconds": round(whole, 2), "gigabytes": peak_gigabytes(resource.RUSAGE_CHILDREN)}


def outside_model(folder: Path, device: torch.device) -> float:
    """The share of a warm run from files to files that is not the surrogate's."""
    count, attack = (200, lpaa.LPAA()) if device.type == "cuda" else (16, lpaa.DIM())
    data, model = lpaa.load_data(folder)[:count], lpaa.load_model(SURROGATE, device)
    with tempfile.TemporaryDirectory() as out:
        lpaa.run_attack(attack, model, data if device.type == "cuda" else data[:4], f"{out}/first")
        return share_outside_model(
            lambda: lpaa.run_attack(attack, model, data, f"{out}/second"), device, checks=True
        )


def help_seconds() -> float:
    return round(min(command_seconds("--help") for _ in range(5)), 2)


def command_seconds(*arguments: str) -> float:
    command = [sys.executable, "-m", "lpaa", *arguments]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))
