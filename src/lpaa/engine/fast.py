"""The fast paths: the whole gradient traced, rewritten, lowered, and checked against the model."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lpaa.engine.cache import PROGRAMS_KEPT, Cache, Use
from lpaa.engine.check import check
from lpaa.engine.cuda import Replay
from lpaa.engine.faint import differentiate_lifted
from lpaa.engine.graphs import discarding
from lpaa.engine.lower import lower, mark_opening
from lpaa.engine.modes import tracing_modes
from lpaa.engine.paths import PATHS, Path, rows_per_program
from lpaa.engine.probes import probe_images
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.stand_in import StandIn, all_held
from lpaa.engine.state import must_surface
from lpaa.engine.surrogate import (
    Evaluation,
    Objective,
    Surrogate,
    Unsupported,
    derivatives_of,
    differentiate,
    parts_of,
)
from lpaa.engine.trace import trace
from lpaa.engine.workers import Workers
from lpaa.errors import first_line

log = logging.getLogger("lpaa")

Runnable = Callable[[Tensor, Tensor], list[Tensor]]


class Core(NamedTuple):
    """What each of these workers may call by itself, best with a multiple of `rows`."""

    workers: Workers
    rows: int
    surrogate: Surrogate


class Fast:
    """A surrogate that builds a program for each number of rows when it is first needed."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        objective: Objective,
        path: Path,
        exact: Surrogate,
        cache: Cache,
        use: Use,
        most_rows: int,
        core_rows: int,
    ) -> None:
        self._models, self._objective, self._path = models, objective, path
        self._exact, self._cache, self._most_rows = exact, cache, most_rows
        self._use, self._core_rows = use, core_rows
        self._sizes: set[int] = set()

    def __call__(self, points: Tensor, labels: Tensor) -> Evaluation:
        rows = min(rows_per_program(self._path, points, self._core_rows), self._most_rows)
        if len(self._sizes) == PROGRAMS_KEPT:  # ever new sizes would mean ever new builds
            rows = min((size for size in self._sizes if size >= rows), default=max(self._sizes))
        self._sizes.add(rows)
        return self._run(self._program(rows, points), rows, points, labels)

    def core(self, like: Tensor) -> Core:
        rows = rows_per_program(self._path, like, self._core_rows)
        program, workers = self._program(rows, like), self._workers

        def alone(points: Tensor, labels: Tensor) -> Evaluation:
            workers.stop_if_asked()
            return self._run(program, rows, points, labels, alone=True)

        return Core(workers, rows, alone)

    def _run(
        self, program: Runnable, rows: int, points: Tensor, labels: Tensor, *, alone: bool = False
    ) -> Evaluation:
        result = Evaluation(points.new_empty(len(points)), points.new_empty(points.shape))

        def run(first: int) -> None:
            piece = slice(first, first + rows)
            count = len(labels[piece])
            inputs = _tiled(points[piece], rows).contiguous(), _tiled(labels[piece], rows)
            with torch.inference_mode():
                for whole, part in zip(result, program(*inputs), strict=True):
                    whole[piece] = part[:count]

        firsts = range(0, len(points), rows)
        if points.device.type == "cpu" and len(firsts) > 1 and not alone:
            self._workers.map(run, firsts)
        else:
            for first in firsts:
                run(first)
        return result

    @cached_property
    def _workers(self) -> Workers:
        return Workers()

    def _program(self, rows: int, like: Tensor) -> Runnable:
        programs = self._cache.programs
        key = self._use, (self._path.name, rows, torch.get_num_threads())
        if key not in programs:
            while len(programs) >= PROGRAMS_KEPT:
                programs.popitem(last=False)
            try:
                programs[key] = self._build(rows, like)
            except Exception as error:
                if must_surface(error):
                    raise
                # A model can fail under tracing in any way at all, and still run as it is.
                log.debug("Could not build the %s path.", self._path.name, exc_info=True)
                programs[key] = first_line(error)
        programs.move_to_end(key)
        if isinstance(programs[key], str):
            raise Unsupported(programs[key])
        return programs[key]

    def _build(self, rows: int, like: Tensor) -> Runnable:
        device, dtype = like.device, self._path.dtype
        stand_ins = [StandIn(model, dtype, parts_of(self._objective)) for model in self._models]

        def gradient(models: Sequence[nn.Module], points: Tensor, labels: Tensor) -> Evaluation:
            points = points.to(dtype, memory_format=torch.channels_last)
            take = differentiate if self._path is PATHS["fused"] else differentiate_lifted
            with tracing_modes(device):
                return take(self._objective, models, points, labels)

        forward = self._path.kernels(device, backward=False)
        # A smoothed gradient is so uneven that one step per image would round much of it to zero.
        is_plain = not derivatives_of(self._objective)
        backward = self._path.kernels(device, backward=True, by_images=is_plain)
        probes = probe_images(like.shape[1:]).to(device)
        example = _tiled(probes[:1], rows), torch.zeros(rows, dtype=torch.long, device=device)
        with all_held(stand_ins) as models:
            graph = trace(partial(gradient, models), *example)
        with discarding(graph):
            rewrite(graph)
            opening, workers = None, self._workers if device.type == "cpu" else None
            if self._path.float_share:
                mark_opening(graph, self._path.float_share)
                opening = PATHS["fused"].kernels(device, backward=False)
            lower(graph, forward, backward, workers, opening)
            steps = Program(graph)
        program = _captured(steps, *example) if device.type == "cuda" else steps
        known = self._use.gradients
        check(self._path, partial(self._run, program, rows), self._exact, probes[1:], known)
        return program


def _captured(steps: Program, points: Tensor, labels: Tensor) -> Runnable:
    """A model that copies tensors from the host cannot be captured, and still gains the rest."""
    try:
        return Replay(steps, points, labels)
    except RuntimeError as error:
        if must_surface(error):
            raise
        log.debug("Could not capture a CUDA graph.", exc_info=True)
        return steps


def _tiled(tensor: Tensor, rows: int) -> Tensor:
    """Exactly `rows` rows, repeated from the first if there are too few."""
    if len(tensor) >= rows:
        return tensor[:rows]
    return torch.cat([tensor] * math.ceil(rows / len(tensor)))[:rows]
