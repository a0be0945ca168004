"""The engine cuts work into micro-batches, runs them on the best path, and counts them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lpaa.engine import paths
from lpaa.engine.cache import cache_for
from lpaa.engine.callers_model import borrowed, logits_of, placement_of
from lpaa.engine.fast import Fast
from lpaa.engine.probes import probe_images
from lpaa.engine.state import is_out_of_memory, own_autograd_state
from lpaa.engine.surrogate import Evaluation, Exact, Objective, Surrogate, Unsupported
from lpaa.errors import InputError, first_line, require_choice, require_count

log = logging.getLogger("lpaa")
Outcome = TypeVar("Outcome")


class Engine:
    """One objective's gradients, for one model or ensemble, at images of one shape.

    `workload` is how many gradients will be asked for, which says what set-up is worth its time.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        objective: Objective,
        shape: torch.Size,
        *,
        workload: int,
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        require_choice("precision", precision, paths.PRECISIONS)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self._models = _members(model)
        self._objective, self._shape = objective, shape
        self._asked_for, self._batch_size = precision, batch_size

        self.device, models_dtype = placement_of(self._models[0])
        self.dtype = torch.promote_types(models_dtype, torch.float32)
        self._logits = [_probe(member, shape) for member in self._models]
        self.classes = self._logits[0].shape[1]
        if any(logits.shape[1] != self.classes for logits in self._logits):
            counts = ", ".join(str(logits.shape[1]) for logits in self._logits)
            raise InputError(f"An ensemble's models must share their classes; they have {counts}.")

        if self.dtype == torch.float64 and precision not in ("auto", paths.EXACT):
            raise InputError(f"A float64 model runs as it is. For {precision}, pass model.float().")
        fast = self.dtype == torch.float32
        self._path = paths.first_path(precision, self.device, shape, workload) if fast else None
        self._exact = Exact(self._models, objective, self.dtype)
        self._surrogate: Surrogate | None = None
        self.chunk_size = paths.chunk_size(self.device, shape)
        self.gradients = 0
        self.on_gradients: Callable[[int], None] | None = None

    @property
    def precision(self) -> str:
        """The path in use."""
        if self._path:
            return self._path.name
        return "fp64" if self.dtype == torch.float64 else paths.EXACT

    @property
    def batch_size(self) -> int:
        fast = self._path is not None
        return self._batch_size or paths.micro_batch(self.device, self._shape, fast=fast)

    def try_objective(self) -> None:
        """Raise now what the first gradient would: the objective may not suit the models."""
        point = probe_images(self._shape)[:1].to(self.device, self.dtype)
        with own_autograd_state(self.device):
            self._exact(point.clone(), torch.zeros(1, dtype=torch.long, device=self.device))

    def blocks(
        self, images: int, rows_each: int, *, viewed: bool = False
    ) -> Iterator[tuple[slice, range]]:
        """Cover an images × rows grid with rectangles of about equal size that fit a batch."""
        limit = self.batch_size
        if viewed:
            limit = int(min(limit, paths.viewed_batch(self.device, self._shape)))
        for block in _even_parts(images, limit):
            for rows in _even_parts(rows_each, limit // len(block)):
                yield slice(block.start, block.stop), rows

    def evaluate(self, points: Tensor, labels: Tensor) -> Evaluation:
        evaluation = self._evaluate(points, labels)
        count = len(points) * len(self._models)
        self.gradients += count
        if self.on_gradients:
            self.on_gradients(count)
        return evaluation

    def within_memory(self, work: Callable[[], Outcome]) -> Outcome:
        """Do the work again, in smaller batches, if its samplers or views run out of memory."""
        counted = self.gradients
        while True:
            try:
                return work()
            except RuntimeError as error:
                if self.batch_size == 1 or not is_out_of_memory(error):
                    raise
            self._shrink(self.batch_size // 2)
            self.gradients = counted

    def _evaluate(self, points: Tensor, labels: Tensor) -> Evaluation:
        while len(points) <= self.batch_size:
            try:
                self._surrogate = self._surrogate or self._next_surrogate()
                return self._surrogate(points, labels)
            except Unsupported as reason:
                self._leave_path(reason)
            except RuntimeError as error:
                if len(points) == 1 or not is_out_of_memory(error):
                    raise
                self._shrink(len(points) // 2)
        pieces = zip(points.split(self.batch_size), labels.split(self.batch_size), strict=True)
        losses, gradients = zip(*(self._evaluate(*piece) for piece in pieces), strict=True)
        return Evaluation(torch.cat(losses), torch.cat(gradients))

    def _next_surrogate(self) -> Surrogate:
        if self._path is None:
            return self._exact
        self._cache = cache_for(self._models, self._logits)
        return Fast(
            self._models, self._objective, self._path, self._exact, self._cache, self.batch_size
        )

    def _leave_path(self, reason: Unsupported) -> None:
        if self._path is None:
            raise reason
        left = self._path.name
        self._path, self._surrogate = paths.PATHS.get(self._path.fallback), None
        level = logging.WARNING if left == self._asked_for else logging.INFO
        log.log(level, "Not using %s for this model: %s. Trying %s.", left, reason, self.precision)

    def _shrink(self, batch_size: int) -> None:
        log.info("Out of memory on %s. Going on with batches of %d.", self.device, batch_size)
        self._batch_size = batch_size
        if isinstance(self._surrogate, Fast):
            self._surrogate = None
            self._cache.programs.clear()


def _members(model: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    is_ensemble = isinstance(model, list | tuple | nn.ModuleList)
    models: list[Any] = list(model) if is_ensemble else [model]  # type: ignore[arg-type]
    if not models or not all(isinstance(member, nn.Module) for member in models):
        raise InputError(
            f"The surrogate must be a torch.nn.Module or a list of them; got {model!r:.60}. "
            "For a pretrained model, pass lpaa.load_model(name)."
        )
    placements = {(device, dtype == torch.float64) for device, dtype in map(placement_of, models)}
    if len(placements) > 1:
        raise InputError("An ensemble's models must be on one device, and all float64 or none.")
    return models


def _probe(model: nn.Module, shape: torch.Size) -> Tensor:
    device, dtype = placement_of(model)
    with own_autograd_state(device), borrowed(model):
        try:
            return logits_of(model(probe_images(shape)[:1].to(device, dtype, copy=True)))
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The surrogate cannot take images of shape {tuple(shape)}: {first_line(error)}."
            ) from error


def _even_parts(total: int, limit: int) -> Iterator[range]:
    size = math.ceil(total / math.ceil(total / limit))
    return (range(first, min(first + size, total)) for first in range(0, total, size))
