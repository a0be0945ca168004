"""The engine cuts work into micro-batches, runs them on the best path, and counts them."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine import paths
from lpaa.engine.blocks import Block, even_blocks, even_size, tapering_blocks
from lpaa.engine.cache import Cache, Use, cache_for
from lpaa.engine.callers_model import placement_of
from lpaa.engine.fast import Core, Fast
from lpaa.engine.library_code import are_built_in
from lpaa.engine.probes import probe, probe_images
from lpaa.engine.resizing import resized, size_of
from lpaa.engine.state import float32_products, is_out_of_memory, own_autograd_state
from lpaa.engine.steadiness import Unsteady, steady_witness
from lpaa.engine.surrogate import (
    Evaluation,
    Exact,
    Objective,
    Surrogate,
    Unsupported,
    parts_of,
)
from lpaa.errors import InputError, require_choice, require_count

log = logging.getLogger("lpaa")


class _Thread(threading.local):
    surrogate: Surrogate | None = None
    """A worker's own, while it has a block."""


class Engine:
    """One objective's gradients, for one model or ensemble, at images of one shape.

    Models that share a size of their own take images of any size, with one set-up.
    `workload` is how many gradients will be asked for, which says what set-up is worth its time.
    `core_rows` is how many rows will come at once for each core of a CPU.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        objective: Objective,
        shape: torch.Size,
        *,
        workload: int,
        core_rows: int = 1,
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        require_choice("precision", precision, paths.PRECISIONS)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self._models = _members(model)
        self._objective, self._shape = objective, _working_shape(self._models, shape)
        sizes = [shape[1:], *filter(None, map(size_of, self._models))]
        self._largest = torch.Size((shape[0], *max(sizes, key=math.prod)))
        self._asked_for, self._batch_size, self._core_rows = precision, batch_size, core_rows

        self.device, models_dtype = placement_of(self._models[0])
        self.dtype = torch.promote_types(models_dtype, torch.float32)
        probed = [probe(member, self._shape) for member in self._models]
        self._giving_logits, self._logits = zip(*probed, strict=True)
        self.classes = self._logits[0].shape[1]
        if any(logits.shape[1] != self.classes for logits in self._logits):
            counts = ", ".join(str(logits.shape[1]) for logits in self._logits)
            raise InputError(
                f"An ensemble's models must share their classes; they have {counts}. If one has a "
                "background class first, load it with background=true."
            )

        if self.dtype == torch.float64 and precision not in ("auto", paths.EXACT):
            raise InputError(f"A float64 model runs as it is. For {precision}, pass model.float().")
        fast = self.dtype == torch.float32
        first_path = paths.first_path(precision, self.device, self._shape, workload)
        self._path = first_path if fast else None
        self._exact = Exact(self._giving_logits, objective, self.dtype)
        self._surrogate: Surrogate | None = None
        self._thread = _Thread()
        self._unreported: list[int] = []
        self._views_several_batches = False
        self.chunk_size = paths.chunk_size(self.device, self._largest, self._rows_per_core)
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
        return self._batch_size or paths.micro_batch(self.device, self._largest, fast=fast)

    @property
    def _rows_per_core(self) -> int:
        return paths.rows_that_fit(self._core_rows, self._largest, self._batch_size)

    def exact_gradient(self, image: Tensor, label: int) -> Tensor:
        """One that is not counted, for checks before a run."""
        with own_autograd_state(self.device):
            point = resized(image[None].to(self.device, self.dtype), self._shape[1:])
            return self._exact(point.clone(), torch.tensor([label], device=self.device)).gradient

    def arithmetic(self) -> AbstractContextManager[None]:
        """For views and filters: tensor cores, where the model rounds more coarsely than they."""
        # Until the first gradient the path may yet fail its check.
        if self.gradients and self._path and self._path.dtype == torch.bfloat16:
            return float32_products(self.device, "tf32")
        return nullcontext()

    def blocks(self, images: int, rows_each: int, *, viewed: bool = False) -> Iterator[Block]:
        """Cover an images × rows grid with rectangles of about equal size, to take at once."""
        limit = self.batch_size
        if viewed:
            limit = paths.viewed_batch(self.device, self._largest, limit)
            limit = min(limit, self._batch_size or limit)
            self._views_several_batches = limit > self.batch_size
        return even_blocks(images, rows_each, limit)

    def fold_blocks[Outcome](
        self,
        work: Callable[[Block], Outcome],
        fold: Callable[[Outcome], None],
        grid: tuple[int, int],
        *,
        viewed: bool,
        on_threads: bool,
    ) -> None:
        """Do the work for each block of a grid, and fold the outcomes in order.

        With `on_threads`, each of a CPU's cores may take blocks of its own. Probes and views are
        many small operations, which gain little from being split across cores.
        """
        if not (on_threads and self._fold_on_cores(work, fold, grid)):
            for block in self.blocks(*grid, viewed=viewed):
                fold(work(block))

    def by_images[Outcome](self, work: Callable[[slice], Outcome], images: int) -> list[Outcome]:
        """Do the work for each core's own few images, or else for all of them at once."""
        outcomes: list[Outcome] = []
        if self._fold_on_cores(lambda block: work(block[0]), outcomes.append, (images, 1)):
            return outcomes
        return [work(slice(images))]

    def _fold_on_cores[Outcome](
        self,
        work: Callable[[Block], Outcome],
        fold: Callable[[Outcome], None],
        grid: tuple[int, int],
    ) -> bool:
        core = None if self._thread.surrogate else self._core()
        if core is None or math.prod(grid) <= core.rows:
            return False
        blocks = list(tapering_blocks(*grid, core.rows, core.workers.count))

        def on_a_core(block: Block) -> Outcome:
            self._thread.surrogate = core.surrogate
            try:
                return work(block)
            finally:
                self._thread.surrogate = None

        core.workers.fold(on_a_core, blocks, fold, self._report)
        return True

    def evaluate(self, points: Tensor, labels: Tensor) -> Evaluation:
        if points.shape[1:] == self._shape:
            evaluation = self._evaluate(points, labels)
        else:
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                fitted = resized(points, self._shape[1:])
            loss, gradient = self._evaluate(fitted.detach(), labels)
            evaluation = Evaluation(loss, torch.autograd.grad(fitted, points, gradient)[0])
        self._unreported.append(len(points) * len(self._models))
        if not self._thread.surrogate:
            self._report()
        return evaluation

    def _report(self) -> None:
        while self._unreported:
            self.gradients += (count := self._unreported.pop())
            if self.on_gradients:
                self.on_gradients(count)

    def within_memory[Outcome](self, work: Callable[[], Outcome]) -> Outcome:
        """Do the work again, in smaller batches, if its samplers or views run out of memory."""
        counted = self.gradients
        while True:
            try:
                return work()
            except RuntimeError as error:
                fewer = self.batch_size if self._views_several_batches else self.batch_size // 2
                if not fewer or not is_out_of_memory(error):
                    raise
            self._shrink(fewer)
            self.gradients, self._unreported = counted, []

    def _evaluate(self, points: Tensor, labels: Tensor) -> Evaluation:
        if self._thread.surrogate:
            return self._thread.surrogate(points, labels)
        while len(points) <= self.batch_size:
            try:
                self._surrogate = self._surrogate or self._next_surrogate()
                return self._surrogate(points, labels)
            except Unsupported as reason:
                self._leave_path(reason)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._views_several_batches:
                    raise  # the views give way first
                if len(points) == 1:
                    raise InputError(
                        f"Out of memory on {self.device}, even for one image. Lower --size, use "
                        "fewer surrogates, or pass --device cpu."
                    ) from error
                self._shrink(len(points) // 2)
        size = even_size(len(points), self.batch_size)  # each size takes a program of its own
        pieces = zip(points.split(size), labels.split(size), strict=True)
        losses, gradients = zip(*(self._evaluate(*piece) for piece in pieces), strict=True)
        return Evaluation(torch.cat(losses), torch.cat(gradients))

    def _core(self) -> Core | None:
        """The path is settled here, since the cores cannot change it."""
        while self._path and paths.suits_single_cores(self.device, self._shape, self.batch_size):
            try:
                fast = self._surrogate = self._surrogate or self._next_surrogate()
                assert isinstance(fast, Fast)
                return fast.core(torch.empty(1, *self._shape, dtype=self.dtype, device=self.device))
            except Unsupported as reason:
                self._leave_path(reason)
        return None

    def _next_surrogate(self) -> Surrogate:
        if self._path is None:
            return self._exact
        models, sizes = self._giving_logits, (self.batch_size, self._rows_per_core)
        return Fast(models, self._objective, self._path, self._exact, *self._kept, *sizes)

    @cached_property
    def _kept(self) -> tuple[Cache, Use]:
        cache, purpose = cache_for(self._models, self._logits), (self._objective, self._shape)
        witness = None
        if not (cache.is_library_code and are_built_in(parts_of(self._objective))):
            gradient = partial(self.exact_gradient, probe_images(self._shape)[0], 0)
            models = [each.model for each in self._exact.stand_ins]
            witness = steady_witness(gradient, models, cache.witness_of(purpose))
        return cache, cache.use(purpose, witness)

    def _leave_path(self, reason: Unsupported) -> None:
        if self._path is None:
            raise reason
        left, self._surrogate = self._path.name, None
        self._path = None if isinstance(reason, Unsteady) else paths.next_path(self._path)
        level = logging.WARNING if left == self._asked_for else logging.INFO
        log.log(level, "Not using %s for this model: %s. Trying %s.", left, reason, self.precision)

    def _shrink(self, batch_size: int) -> None:
        log.info("Out of memory on %s. Going on with batches of %d.", self.device, batch_size)
        self._batch_size, self._views_several_batches = batch_size, False
        if isinstance(self._surrogate, Fast):
            self._surrogate = None
            self._kept[0].programs.clear()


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


def _working_shape(models: Sequence[nn.Module], shape: torch.Size) -> torch.Size:
    """If all the models resize to one size, the engine does it for them."""
    size, *others = {size_of(model) for model in models}
    return shape if others or size is None else torch.Size((shape[0], *size))
