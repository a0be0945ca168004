"""Which path to take, and in what sizes. Rules decide, never timings, so that runs repeat."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lpaa.engine.blocks import MOST_ROWS_PER_CORE
from lpaa.engine.cuda import CuDNN
from lpaa.engine.int8 import MOST_IMAGES, Int8, NarrowInt8
from lpaa.engine.lower import Kernels
from lpaa.engine.onednn import OneDNN
from lpaa.engine.surrogate import Unsupported
from lpaa.engine.workers import worker_count

EXACT = "fp32"
_USUAL_PIXELS = 224 * 224
_MOST_ROWS_ON_ALL_CORES = 16  # as much memory as the usual batch of a plain loop


@dataclass(frozen=True)
class Path:
    name: str
    dtype: torch.dtype
    least_agreement: float
    """With the model's own gradient. Below it, the engine takes the fallback."""
    fallback: str = EXACT
    is_strict: bool = False
    """Whether it must agree at nearly every test image, and not only at the median one."""
    integer_forward: bool = False
    integer_backward: bool = False
    float_share: float = 0
    """Of an integer forward pass's multiplications, how many at its start stay in floats."""

    def kernels(self, device: torch.device, *, backward: bool, by_images: bool = True) -> Kernels:
        if self.integer_backward if backward else self.integer_forward:
            if device.type != "cpu" or not is_x86():
                raise Unsupported("it needs an x86 CPU")
            if self.dtype != torch.bfloat16:
                return (Int8 if _cpu_has_vnni() else NarrowInt8)(by_images=by_images)
            if not (_cpu_has_bf16() or (self.integer_forward and _cpu_has_vnni())):
                raise Unsupported(
                    f"it needs a CPU with {'VNNI' if self.integer_forward else 'bfloat16'}"
                )
            return Int8(widens=not _cpu_has_bf16(), by_images=by_images)
        if device.type == "cuda" and torch.version.cuda and torch.backends.cudnn.enabled:
            return CuDNN()
        if device.type == "cpu" and is_x86() and (self.dtype != torch.bfloat16 or _cpu_has_bf16()):
            return OneDNN()
        return Kernels()


# Rounding the forward pass flips ReLUs, which some models' gradients do not survive.
# What the first layers round off, all the others amplify.
# Rounding the backward pass, which is linear, adds noise, and loses what is faint beside its step.
PATHS = {
    path.name: path
    for path in (
        Path("fused", torch.float32, 0.95),
        Path("bf16", torch.bfloat16, 0.75, "fused"),
        Path("bf16-int8", torch.bfloat16, 0.75, "bf16", integer_backward=True),
        Path(
            "int8-mixed", torch.bfloat16, 0.8, "bf16-int8",
            integer_forward=True, integer_backward=True,
        ),
        Path("int8-backward", torch.float32, 0.9, "fused", integer_backward=True),
        Path(
            "int8-late", torch.float32, 0.81, "int8-backward",
            integer_forward=True, integer_backward=True, float_share=0.3,
        ),
        Path(
            "int8", torch.float32, 0.85, "int8-late", is_strict=True,
            integer_forward=True, integer_backward=True,
        ),
    )
}  # fmt: skip
PRECISIONS = ("auto", EXACT, *PATHS)


def first_path(
    precision: str, device: torch.device, shape: torch.Size, workload: int
) -> Path | None:
    """The path to try first, or None for the exact one."""
    return PATHS.get(_best_precision(device, shape, workload) if precision == "auto" else precision)


def next_path(path: Path) -> Path | None:
    """What to try once this one has failed, or None for the exact one."""
    if path.fallback == "bf16-int8" and not _cpu_has_bf16():
        return PATHS["int8-late"]
    return PATHS.get(path.fallback)


def _best_precision(device: torch.device, shape: torch.Size, workload: int) -> str:
    # Below these many gradients, building and checking a path takes longer than it saves.
    if workload < (32 if device.type == "cpu" else 1000):
        return EXACT
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fused"
    if device.type == "cpu" and is_x86():
        # Rounding and calls would cost integers more than they gain on AMX's bfloat16.
        if _cpu_has_bf16():
            has_amx = torch.cpu._is_amx_tile_supported()
            return "int8-mixed" if is_large(shape) and not has_amx else "bf16"
        if is_large(shape):
            return "int8-mixed" if _cpu_has_vnni() else "int8"
    return "fused"


def is_x86() -> bool:
    vectors = torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkldnn.is_available() and vectors.startswith("AVX")


def _cpu_has_bf16() -> bool:
    # oneDNN claims bf16 on any AVX-512 CPU, where it may only emulate it, slowly.
    return bool(
        torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _cpu_has_vnni() -> bool:
    # Only with AVX-512, and unless told not to use it, does oneDNN write bfloat16.
    return bool(torch.cpu._is_vnni_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _usual_images_in(count: int, shape: torch.Size) -> int:
    """How many images of this shape have the pixels of `count` images of 224 × 224."""
    return max(1, count * _USUAL_PIXELS // max(shape[-2] * shape[-1], 56 * 56))


def is_large(shape: torch.Size) -> bool:
    return _usual_images_in(1, shape) == 1


def micro_batch(device: torch.device, shape: torch.Size, *, fast: bool) -> int:
    """The most rows to evaluate at once."""
    if device.type == "cuda":
        return _usual_images_in(min(160, 16 * math.ceil(_gibibytes(device) / 4)), shape)
    if device.type != "cpu":
        return _usual_images_in(16, shape)
    if fast:
        return _usual_images_in(20 * worker_count(), shape)
    return _usual_images_in(min(16, 2 * torch.get_num_threads()), shape)


def viewed_batch(device: torch.device, shape: torch.Size, batch_size: int) -> int:
    """The most rows that go through views at once."""
    if device.type == "cpu":  # past this, each temporary is fresh pages
        return min(batch_size, _usual_images_in(4 * worker_count(), shape))
    # A large card would wait for Python to start a view's hundreds of kernels for each batch.
    batches = min(4, math.ceil(_gibibytes(device) / 20)) if device.type == "cuda" else 1
    return batches * batch_size


def _gibibytes(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory / 2**30


def chunk_size(device: torch.device, shape: torch.Size, core_rows: int) -> int:
    """Images to attack together: enough that one probe of each fills the device."""
    most = micro_batch(device, shape, fast=True)
    if device.type != "cpu":
        return most
    # Each core's program has its rows to fill, however large they are.
    rows = max(4, max(2, core_rows) * worker_count())
    return min(max(rows, _usual_images_in(rows, shape)), most)


def suits_single_cores(device: torch.device, shape: torch.Size, batch_size: int) -> bool:
    """Whether each core should take its own few rows all the way, from probe to gradient."""
    has_room = batch_size >= MOST_ROWS_PER_CORE * worker_count()
    return device.type == "cpu" and is_large(shape) and has_room


def rows_to_fill_cores(rows_each: float, images: float = math.inf) -> int:
    """How many rows a core may take at once, given each image's rows in a step.

    Too many would leave a core idle at a step's end, or a program part empty.
    """
    cores = worker_count()
    if rows_each >= 8 and images * (rows_each // 8) >= MOST_IMAGES * cores:
        return MOST_IMAGES
    return 2 if images * max(1, rows_each // 4) >= 2 * cores else 1


def rows_that_fit(core_rows: int, shape: torch.Size, batch_size: int | None) -> int:
    """A core may always take two. It takes more only where their memory is modest."""
    on_all_cores = core_rows * worker_count()
    is_modest = shape[-2] * shape[-1] <= _USUAL_PIXELS and on_all_cores <= _MOST_ROWS_ON_ALL_CORES
    has_room = batch_size is None or batch_size >= MOST_ROWS_PER_CORE * worker_count()
    return core_rows if is_modest and has_room else min(core_rows, 2)


def rows_per_program(path: Path, points: Tensor, core_rows: int) -> int:
    """A program has a fixed number of rows. Few distinct numbers mean few programs to build."""
    count = len(points)
    if points.device.type == "cpu":
        if path.integer_backward:
            return core_rows
        share = math.ceil(count / worker_count())
        return min(_usual_images_in(1, points.shape), 1 << (share - 1).bit_length())
    return 1 << (count - 1).bit_length() if count <= 16 else 16 * math.ceil(count / 16)
