"""What parts see of one step: its images, and the rows at which they may ask for gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lpaa.attacks.keys import Keys, sent_to
from lpaa.attacks.part import tensor_from
from lpaa.engine.blocks import Block
from lpaa.engine.library_code import are_built_in
from lpaa.engine.surrogate import Evaluation
from lpaa.errors import InputError

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack
    from lpaa.attacks.loop import Chunk, State
    from lpaa.attacks.samplers import Sampler

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Step:
    attack: "Attack"
    chunk: "Chunk"
    state: "State"
    delta: Tensor
    """The perturbation to probe around."""
    keys: Keys

    def rows(self, sampler: "Sampler") -> Iterator["Rows"]:
        """Cut image × sample × view into micro-batches."""
        for block in self.chunk.engine.blocks(*self._grid(sampler), viewed=bool(self.attack.views)):
            yield self._rows(sampler, block)

    def _grid(self, sampler: "Sampler") -> tuple[int, int]:
        return len(self.delta), sampler.n * self.attack.views_per_probe

    def _rows(self, sampler: "Sampler", block: Block) -> "Rows":
        images, numbers = block
        samples, copies = np.divmod(np.array(numbers, np.int64), self.attack.views_per_probe)
        keys = self.keys[images].at(type(sampler).__name__).each(samples[:, None])
        return Rows(self, images, samples, copies, keys)

    def mean_gradient(
        self, sampler: "Sampler", gradient_at: Callable[["Rows", Tensor], Tensor] | None = None
    ) -> Tensor:
        """Each image's mean gradient over the sampler's probes and the attack's views.

        `gradient_at(rows, points)` replaces the plain gradient at the probes.
        """
        total, grid = torch.zeros_like(self.delta), self._grid(sampler)

        def evaluated(block: Block) -> tuple[slice, Tensor]:
            rows = self._rows(sampler, block)
            points = tensor_from(sampler, sampler(rows), self.delta)
            gradient = sampler.pull_back(rows, (gradient_at or Rows.gradient)(rows, points))
            if gradient.ndim != 5 or gradient.shape[:2] != rows.keys.states.shape:
                raise InputError(
                    f"mean_gradient needs a gradient per probe and image, of shape "
                    f"{(len(rows.samples), *rows.images.shape)}; got {tuple(gradient.shape)}."
                )
            # A CPU adds row by row, so that an image's sum does not depend on the blocks.
            by_rows = gradient.is_cpu or len(gradient) == 1
            return rows.index, gradient if by_rows else gradient.sum(0, keepdim=True)

        def add(outcome: tuple[slice, Tensor]) -> None:
            images, gradients = outcome
            for gradient in gradients:
                total[images].add_(gradient)

        self.chunk.engine.fold_blocks(
            evaluated, add, grid, viewed=bool(self.attack.views), on_threads=self.attack.is_built_in
        )
        return total if grid[1] == 1 else total.div_(grid[1])

    def evaluate(
        self, points: Tensor, image: Numbers, through: Callable[[Tensor], Tensor] | None = None
    ) -> Evaluation:
        """The loss of the images numbered `image`, one per point, and its gradient.

        The surrogate sees `through(points)`, which may be any differentiable map.
        """
        engine, labels = self.chunk.engine, self.chunk.labels[on_device(image, points)]
        if through is None:
            return engine.evaluate(points.detach(), labels)
        with torch.enable_grad(), engine.arithmetic():
            points = points.detach().requires_grad_()
            viewed = through(points)
        loss, outer = engine.evaluate(viewed.detach(), labels)
        with engine.arithmetic():
            return Evaluation(loss, torch.autograd.grad(viewed, points, outer)[0])


@dataclass(frozen=True)
class Rows:
    """One micro-batch: S probes of each of B images.

    Points and gradients are (S, B, C, H, W), so per-image tensors broadcast against them.
    """

    step: Step
    index: slice
    """Which B of the step's images these are."""
    samples: Numbers
    """(S,) The number of each row's sample."""
    copies: Numbers
    """(S,) The number of each row's view of that sample."""
    keys: Keys
    """(S, B) One key per sample, shared by all its views."""

    @property
    def images(self) -> Tensor:
        return self.step.chunk.images[self.index]

    @property
    def delta(self) -> Tensor:
        return self.step.delta[self.index]

    def gradient(self, points: Tensor) -> Tensor:
        return self.evaluate(points).gradient

    def evaluate(self, points: Tensor) -> Evaluation:
        """The loss at the points, and its gradient there, through the attack's views.

        The views' draws are the same at every call.
        """
        grid = self.keys.states.shape
        if points.shape[-4:] != self.images.shape or points.shape[:-4] not in ((), (1,), grid[:1]):
            raise InputError(
                f"A sampler must return points of shape {(len(self.samples), *self.images.shape)}, "
                f"or that without its first axis; got {tuple(points.shape)}."
            )
        flat = points.expand(*grid, *self.images.shape[1:]).flatten(0, 1)
        through = self._view if self.step.attack.views else None
        loss, gradient = self.step.evaluate(flat, self._image_numbers, through)
        return Evaluation(loss.unflatten(0, grid), gradient.unflatten(0, grid))

    @property
    def _image_numbers(self) -> Numbers:
        return np.tile(np.arange(self.index.start, self.index.stop), len(self.samples))

    def _view(self, points: Tensor) -> Tensor:
        attack, probe = self.step.attack, self.keys.flatten()
        numbers = self.copies.repeat(len(self.images))
        keys = probe.at("view").each(numbers)
        if attack.one_view:
            choices = math.prod(view.copies for view in attack.views)
            numbers = keys.at("copy").integers(choices)
        for position, view in enumerate(attack.views):
            numbers, copy = np.divmod(numbers, view.copies)
            draw = Draw(keys.at(position), probe.at(position), copy, self._image_numbers, self.step)
            given = points if are_built_in([view]) else points.clone()  # it may write in place
            shape, points = points.shape, tensor_from(view, view(given, draw), points)
            if points.shape != shape or not points.requires_grad:
                raise InputError(
                    f"The view {type(view).__name__} must return its points' shape, "
                    f"{tuple(shape)}, by operations that PyTorch can differentiate."
                )
        return points


@dataclass(frozen=True)
class Draw:
    """What a view needs to transform each of its N flat points in that point's own way."""

    keys: Keys
    """(N,) Each point's own."""
    shared_keys: Keys
    """(N,) Equal for all copies of one probe."""
    copy: Numbers
    """(N,) Which of the view's `copies` each point is."""
    image: Numbers
    """(N,) Which of the step's images it belongs to."""
    step: Step

    def __getitem__(self, index: Numbers) -> Self:
        arrays = ("keys", "shared_keys", "copy", "image")
        return replace(self, **{name: getattr(self, name)[index] for name in arrays})

    def at(self, *purpose: object) -> Self:
        return replace(self, keys=self.keys.at(*purpose))


def on_device(values: Any, like: Tensor) -> Tensor:
    """Host values on the device of `like` and, unless whole numbers or switches, in its dtype."""
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    if tensor.is_floating_point():
        tensor = tensor.to(like.dtype)
    return sent_to(like.device, tensor)
