"""The fast paths: the whole gradient traced, rewritten, lowered, and checked against the model."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import private_copy
from lpaa.engine.cuda import Replay
from lpaa.engine.lower import lower
from lpaa.engine.paths import Path, rows_per_program
from lpaa.engine.probes import probe_images
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.surrogate import Evaluation, Objective, Surrogate, Unsupported, differentiate
from lpaa.engine.trace import trace
from lpaa.engine.workers import Workers
from lpaa.errors import first_line

log = logging.getLogger("lpaa")

Runnable = Callable[[Tensor, Tensor], list[Tensor]]

# Each holds its own weights and, on a GPU, its working memory.
_PROGRAMS_KEPT = 4


class Fast:
    """A surrogate that builds a program for each number of rows when it is first needed."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        objective: Objective,
        path: Path,
        exact: Surrogate,
        cache: OrderedDict[Hashable, Any],
    ) -> None:
        self._models, self._objective, self._path = models, objective, path
        self._exact, self._cache = exact, cache

    def __call__(self, points: Tensor, labels: Tensor) -> Evaluation:
        rows = rows_per_program(self._path, points)
        program = self._program(rows, points)
        result = Evaluation(points.new_empty(len(points)), points.new_empty(points.shape))

        def run(first: int) -> None:
            piece = slice(first, first + rows)
            count = len(labels[piece])
            inputs = _tiled(points[piece], rows).contiguous(), _tiled(labels[piece], rows)
            with torch.inference_mode():
                for whole, part in zip(result, program(*inputs), strict=True):
                    whole[piece] = part[:count]

        if len(points) <= rows:
            run(0)
        else:
            self._workers.map(run, range(0, len(points), rows))
        return result

    @cached_property
    def _workers(self) -> Workers:
        return Workers()

    def _program(self, rows: int, like: Tensor) -> Runnable:
        key = self._objective, self._path.name, rows, like.shape[1:], torch.get_num_threads()
        if key not in self._cache:
            while len(self._cache) >= _PROGRAMS_KEPT:
                self._cache.popitem(last=False)
            try:
                self._cache[key] = self._build(rows, like)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # A model can fail under tracing in any way at all, and still run as it is.
                log.debug("Could not build the %s path.", self._path.name, exc_info=True)
                self._cache[key] = first_line(error)
        self._cache.move_to_end(key)
        if isinstance(self._cache[key], str):
            raise Unsupported(self._cache[key])
        return self._cache[key]

    def _build(self, rows: int, like: Tensor) -> Runnable:
        dtype = self._path.dtype
        copies = [private_copy(model, dtype) for model in self._models]

        def gradient(points: Tensor, labels: Tensor) -> Evaluation:
            points = points.to(dtype, memory_format=torch.channels_last)
            return differentiate(self._objective, copies, points, labels)

        probes = probe_images(like.shape[1:]).to(like.device)
        labels = torch.tensor([0, 1, 1], device=like.device)
        example = _tiled(probes[2:], rows), _tiled(labels[2:], rows)
        graph = trace(gradient, *example)
        rewrite(graph)
        kernels = self._path.kernels(like.device)
        if like.device.type == "cpu":
            # oneDNN packs weights for the thread count in force.
            self._workers.map(lambda _: lower(graph, kernels), [None])
        else:
            lower(graph, kernels)
        program: Runnable = Program(graph)
        if like.device.type == "cuda":
            program = Replay(program, *example)
        self._check(program, rows, probes[:2], labels[:2])
        return program

    def _check(self, program: Runnable, rows: int, probes: Tensor, labels: Tensor) -> None:
        """Compare with the model itself, on images that the trace did not see."""
        expected = self._exact(probes, labels).gradient
        pieces = [
            program(_tiled(probes[first:], rows), _tiled(labels[first:], rows))[1][:2]
            .float()
            .clone()
            for first in range(0, 2, rows)
        ]
        errors = (torch.cat(pieces) - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(
            dim=1
        )
        error = errors.mean().item()
        if not error <= self._path.tolerance:
            raise Unsupported(f"its gradient differs from the model's by {error:.0%}")


def _tiled(tensor: Tensor, rows: int) -> Tensor:
    """Exactly `rows` rows, repeated from the first if there are too few."""
    if len(tensor) >= rows:
        return tensor[:rows]
    return torch.cat([tensor] * math.ceil(rows / len(tensor)))[:rows]
