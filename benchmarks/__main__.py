"""Measure what this machine has no result for yet, then write the docs' tables."""

import argparse
from pathlib import Path

import torch

import lpaa
from benchmarks import attacks, directions, files, grid, scaling, speed, strength, studies
from benchmarks.pages import write_pages
from benchmarks.results import Results, machine_name
from lpaa.data.dataset import Dataset
from lpaa.data.run_folder import RunFolder
from lpaa.models.devices import resolve_device

_SEEDS = {"ResNet-18": 8, "DenseNet-121": 4, "ResNeXt-50": 4, "Inception-v3": 3}
"""For surrogates that are near the edge of the check, or of the success test."""


def _speed(results: Results, data: Dataset, device: torch.device, options) -> None:
    for label, name in speed.ALL_MODELS.items():
        results.measure("speed", label, speed.measure, name, data, device, options.random_weights)


def _scaling(results: Results, data: Dataset, device: torch.device, options) -> None:
    def measure(name: str, *call: object) -> None:
        results.measure("scaling", name, scaling.in_new_process, *call)

    for count in scaling.COUNTS:
        measure(f"python {count}", scaling.python, options.data, count, device, "mifgsm", {})
        measure(f"command {count}", scaling.command_line, options.data, count, device)
    measure("many probes", scaling.python, options.data, 4, device, "lpa", {"n": 100, "steps": 1})
    measure("outside model", scaling.outside_model, options.data, device)
    measure("help", scaling.help_seconds)


def _compare(
    attacks: list[lpaa.Attack], label: str, path: str, data: Dataset, device: torch.device, options
) -> dict:
    def run(attack: lpaa.Attack, label: str, path: str) -> RunFolder:
        work, surrogates = options.work / label, (speed.ALL_MODELS.get(label, label),)
        return strength.make_run(attack, path, data, device, work, surrogates)

    clean = run(lpaa.DIM(), "ResNet-50", "fp32")
    runs, exact = ([run(attack, label, each) for attack in attacks] for each in (path, "fp32"))
    return strength.compare(runs, exact, clean, device)


def _paths(results: Results, data: Dataset, device: torch.device, options) -> None:
    for path in strength.default_paths(device):
        call = _compare, [lpaa.DIM()], "ResNet-50", path, data, device, options
        results.measure("paths", path, *call)


def _surrogates(results: Results, data: Dataset, device: torch.device, options) -> None:
    *quick, slowest = list(speed.MODELS)[1:]
    labels = *quick, "resnet50.a1_in1k", *speed.OTHER_MODELS, slowest
    cases = {label: ([lpaa.DIM()], label) for label in labels}
    for label, seeds in _SEEDS.items():
        cases[f"{label}, {seeds} seeds"] = [lpaa.DIM(seed=seed) for seed in range(seeds)], label
    for label in ("ResNet-50", "ViT-B"):
        cases[f"{label}, by Sprint"] = [lpaa.get_attack("sprint", gradients=10)], label
    cases["ResNet-50, by SGM"] = [lpaa.SGM()], "ResNet-50"
    cases["ResNet-50, by LPA"] = [lpaa.get_attack("lpa", n=2)], "ResNet-50"
    cases["ViT-B, by TGR"] = [lpaa.TGR()], "ViT-B"
    for name, case in cases.items():
        results.measure("surrogates", name, _compare, *case, "auto", data, device, options)


def _headline(results: Results, data: Dataset, device: torch.device, options) -> None:
    def rates(name: str, images: Dataset) -> dict:
        run = strength.make_run(lpaa.get_attack(name), "auto", images, device, options.work)
        return strength.rates([run], run, device)

    for name in ("mifgsm", "lpaa"):
        results.measure("headline", name, rates, name, data[:48])


def _attack_times(results: Results, data: Dataset, device: torch.device, options) -> None:
    for label in attacks.TIMED:
        call = attacks.timing, label, data, device, options.random_weights
        results.measure("attack-times", label, *call)


def _attack_shares(results: Results, data: Dataset, device: torch.device, options) -> None:
    model = speed.load(speed.MODELS["ResNet-50"], device, options.random_weights)
    for name in attacks.UNLIKE_WORK:
        results.measure("attack-shares", name, attacks.outside_model, name, data, model, device)


def _attack_success(results: Results, data: Dataset, device: torch.device, options) -> None:
    for label in attacks.CASES:
        call = attacks.success, label, data[100:], device, options.work
        results.measure("attack-success", label, *call)


def _directions(results: Results, data: Dataset, device: torch.device, options) -> None:
    for label in directions.SAMPLERS:
        call = directions.step_to_step_cosine, label, data[100:106], device
        results.measure("directions", label, *call)


def _files(results: Results, data: Dataset, device: torch.device, options) -> None:
    results.measure("files", "indexing", files.indexing)
    for count in (200, 2000):
        results.measure("files", f"scoring {count}", files.scoring, data, count, device)


def _grid(results: Results, data: Dataset, device: torch.device, options) -> None:
    results.measure(
        "grid", "quick", scaling.in_new_process, grid.quick_suite, options.data, options.work
    )
    results.measure("grid", "large", grid.large_grid)


SECTIONS = {
    "speed": _speed,
    "scaling": _scaling,
    "files": _files,
    "grid": _grid,
    "attack-times": _attack_times,
    "attack-shares": _attack_shares,
    "paths": _paths,
    "surrogates": _surrogates,
    "headline": _headline,
    "directions": _directions,
    "attack-success": _attack_success,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the NIPS 2017 images; else only write")
    names = [*SECTIONS, *studies.STUDIES]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="run folders")
    parser.add_argument("--random-weights", action="store_true", help="time without downloads")
    options = parser.parse_args()
    if options.data:
        device, data = resolve_device(options.device), lpaa.load_data(options.data)[:200]
        for section in options.only:
            if section in studies.STUDIES:
                studies.run(section, data, options.work, str(device))
            else:
                SECTIONS[section](Results(machine_name(device)), data, device, options)
    write_pages()


if __name__ == "__main__":
    main()
