"""With `pytest -p pretend_gpu`, a Linux machine with g++ seems to have an Apple GPU."""

import subprocess
import tempfile
from pathlib import Path

import torch


def pytest_configure():
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("device.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/device.so"
        options = "-std=c++20", "-shared", "-fPIC", "-isystem", root / "include", "-L", root / "lib"
        subprocess.run(["g++", *options, source, "-ltorch_cpu", "-lc10", "-o", library], check=True)
        torch.ops.load_library(library)
    torch._C._mps_is_available = lambda: True
    torch.backends.mps.is_available.cache_clear()
    torch.backends.mps.is_macos_or_newer = lambda *_: True
    torch.mps.manual_seed = lambda _: None  # it draws from the CPU's generator
