"""One file of results per machine, written as they come."""

import json
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lpaa.data.files import write_json

FOLDER = Path(__file__).parent / "results"
_FEATURES = {"avx2": "AVX2", "avx512_vnni": "VNNI", "avx512_bf16": "bf16", "amx_bf16": "AMX"}


def machine_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, threads = platform.processor(), f"{torch.get_num_threads()} threads"
    if not (file := Path("/proc/cpuinfo")).exists():
        return f"{name} ({threads})"
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", file.read_text(), re.MULTILINE))
    features = [label for flag, label in _FEATURES.items() if flag in info["flags"].split()]
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        features = ["limited to AVX2"]
    model = f"family {info['cpu family']} model {info['model']}"
    return f"{info['model name']}, {model} ({', '.join([*features, threads])})"


def of_all_machines() -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))]


class Results:
    def __init__(self, machine: str) -> None:
        self.file = FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', machine.lower()).strip('-')}.json"
        self.values: dict[str, Any] = {"machine": machine, "torch": {}}
        self._load()

    def _load(self) -> None:
        if self.file.exists():
            self.values = json.loads(self.file.read_text())

    def measure(self, section: str, name: str, function: Callable[..., Any], *args: Any) -> None:
        """Keep `function(*args)`, unless there is a result by this name already."""
        if name not in self.values.setdefault(section, {}):
            result = function(*args)
            print(section, name, result, flush=True)
            self._load()  # another section may have finished meanwhile
            self.values.setdefault(section, {})[name] = result
            self.values["torch"][section] = torch.__version__
            write_json(self.file, self.values)
