"""An attack: a frozen value made of parts."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lpaa.attacks.budget import BUDGETS
from lpaa.attacks.estimators import Estimator, Mean
from lpaa.attacks.filters import Filter
from lpaa.attacks.inits import PI, Init, Zero
from lpaa.attacks.inputs import Ids, Labels, check_budget, check_images, checked_ids, checked_labels
from lpaa.attacks.keys import Keys
from lpaa.attacks.loop import Chunk, ascend, start_from
from lpaa.attacks.objectives import Objective
from lpaa.attacks.part import Part, require_parts
from lpaa.attacks.pool import Partners, Pool
from lpaa.attacks.rules import Momentum, Rule
from lpaa.attacks.samplers import LPA, Point, Sampler
from lpaa.attacks.views import View
from lpaa.engine.engine import Engine
from lpaa.engine.library_code import are_built_in
from lpaa.engine.paths import rows_to_fill_cores
from lpaa.engine.state import own_autograd_state
from lpaa.errors import (
    InputError,
    require_choice,
    require_count,
    require_known,
    require_number,
    require_switch,
)
from lpaa.user_code import source_hash


@dataclass(frozen=True)
class Result:
    images: Tensor
    gradients_per_image: float
    """Counted, not stated. Each member of an ensemble counts."""
    precision: str
    """The path that ran."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    """With no parts named, it is MI-FGSM.

    Derive variants with the `with_` methods or `dataclasses.replace`.
    """

    name: str = field(default="custom", compare=False)
    eps: float = 16 / 255
    norm: str = "linf"
    """Or `l2`, under which eps and alpha are lengths of a whole [0, 1] image's change."""
    steps: int = 10
    alpha: float | None = None
    """The step size; eps / steps if not given."""
    seed: int = 0
    sampler: Sampler = field(default_factory=Point)
    views: tuple[View, ...] = ()
    one_view: bool = False
    """Give each probe one keyed choice among the views' copies, instead of all of them."""
    pool: Pool | None = None
    """The images that Admix and L2T mix in. Default: those of the call."""
    objective: Objective = field(default_factory=Objective)
    estimator: Estimator = field(default_factory=Mean)
    filters: tuple[Filter, ...] = ()
    rule: Rule = field(default_factory=Momentum)
    init: Init = field(default_factory=Zero)

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, BUDGETS)
        check_budget(self.eps, self.norm)
        require_count("steps", self.steps)
        require_count("seed", self.seed, least=0)
        require_switch("one_view", self.one_view)
        if self.alpha is not None:
            require_number("alpha", self.alpha)
        if isinstance(self.pool, Tensor):
            object.__setattr__(self, "pool", Pool(self.pool))
        if not isinstance(self.pool, Pool | None):
            raise InputError(f"pool must be a tensor or an lpaa.Pool; got {self.pool!r:.60}.")
        self._check_parts()

    def _check_parts(self) -> None:
        require_parts("sampler", [self.sampler], Sampler)
        require_parts("views", self.views, View)
        require_parts("estimator", [self.estimator], Estimator)
        require_parts("filters", self.filters, Filter)
        require_parts("rule", [self.rule], Rule)
        require_parts("init", [self.init], Init)
        require_count(f"{type(self.sampler).__name__}'s n", self.sampler.n)
        for view in self.views:
            require_count(f"{type(view).__name__}'s copies", view.copies)
        for part in self.parts:
            part.check(self)

    @property
    def parts(self) -> tuple[Part, ...]:
        derivatives, filters = self.objective.derivatives, self.filters
        return (
            self.sampler,
            *self.views,
            *derivatives,
            self.estimator,
            *filters,
            self.rule,
            self.init,
        )

    @property
    def is_built_in(self) -> bool:
        """Whether all its parts are ours. Those of others may not expect several threads."""
        return are_built_in(self.parts)

    @property
    def partners_needed(self) -> int:
        return max(part.partners_needed() for part in self.parts)

    @property
    def targeted(self) -> bool:
        return self.objective.targeted

    @property
    def step_size(self) -> float:
        return self.eps / self.steps if self.alpha is None else self.alpha

    @property
    def views_per_probe(self) -> int:
        return 1 if self.one_view else math.prod(view.copies for view in self.views)

    @property
    def gradients_per_probe(self) -> int:
        return self.views_per_probe * (1 + sum(view.own_gradients for view in self.views))

    @property
    def cost(self) -> int:
        """Gradients per image and surrogate. L2T's are random, and this is their mean."""
        return self.init.cost(self) + round(self.steps * self.estimator.cost(self))

    def with_lpa(self, **settings: Any) -> Self:
        """Probe with `LPA(**settings)`, each probe through one draw of this attack's views."""
        if not self.sampler.yields_to_lpa:
            raise InputError(f"{self.name} has its own sampler, which LPA cannot stand in for.")
        return replace(self, name=f"{self.name}+lpa", sampler=_built(LPA, settings), one_view=True)

    def with_pi(self, **settings: Any) -> Self:
        """Start from `PI(**settings)`."""
        return self.with_init(_built(PI, settings))

    def with_init(self, init: Init) -> Self:
        if not isinstance(self.init, Zero):
            raise InputError(f"{self.name} has an init already, and an attack can have only one.")
        return replace(self, name=f"{self.name}+{type(init).__name__.lower()}", init=init)

    def describe(self) -> dict[str, Any]:
        """Every part and setting, as plain values."""
        return _describe(self)

    def __call__(
        self,
        model: nn.Module | Sequence[nn.Module],
        images: Tensor,
        labels: Labels,
        *,
        ids: Ids | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> Tensor:
        """Return adversarial images of the same shape, dtype and device as `images`.

        Args:
            model: Maps [0, 1] images to logits. A list of models is an ensemble.
            images: (N, C, H, W), in [0, 1].
            labels: The true classes or, for a targeted attack, the wanted ones.
            ids: One name per image, which keys its random draws. Default: its position.
            precision: `auto`, `fp32` (exact), or another path of `docs/engine.md`.
            batch_size: The most probes to evaluate at once. Default: chosen for the device.
        """
        run = self.run(model, images, labels, ids=ids, precision=precision, batch_size=batch_size)
        return run.images

    def run(
        self,
        model: nn.Module | Sequence[nn.Module],
        images: Tensor,
        labels: Labels,
        *,
        ids: Ids | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        on_gradients: Callable[[int], None] | None = None,
    ) -> Result:
        """As calling the attack, but also report its cost and path, and its progress as it goes."""
        check_images(images)
        names = checked_ids(ids, len(images))
        engine = Engine(
            model,
            self.objective,
            images.shape[1:],
            workload=len(images) * self.cost,
            core_rows=rows_to_fill_cores(self.estimator.cost(self), len(images)),
            precision=precision,
            batch_size=batch_size,
        )
        engine.on_gradients = on_gradients
        classes = checked_labels(labels, len(images), engine.classes)
        attack, truth = self, None if self.targeted else classes
        if self.partners_needed:
            attack = replace(self, pool=self.pool or Pool(images, truth, names))
            attack.check_pool(truth, names, images.shape[1:])
        adversarial = torch.empty_like(images, memory_format=torch.contiguous_format)
        for first in range(0, len(images), engine.chunk_size):
            chunk = slice(first, first + engine.chunk_size)
            inputs = images[chunk], classes[chunk], names[chunk]
            adversarial[chunk] = attack.perturb(engine, *inputs, _part_of(truth, chunk))
        return Result(adversarial, engine.gradients / len(images), engine.precision)

    def perturb(
        self,
        engine: Engine,
        images: Tensor,
        labels: Tensor,
        ids: Sequence[str],
        true_labels: Tensor | None,
    ) -> Tensor:
        """Attack one chunk of checked inputs, on an engine built for this attack's objective."""
        with own_autograd_state(engine.device):
            clean = images.detach().to(
                engine.device, engine.dtype, copy=True, memory_format=torch.contiguous_format
            )
            keys = Keys.for_images(self.seed, ids, like=clean)
            partners = self._partners(true_labels, ids, images)
            chunk = Chunk(clean, labels.to(engine.device, copy=True), keys, engine, partners)
            attack = self._per_element(clean.shape[1:].numel())
            delta, momentum, start = engine.within_memory(lambda: attack._climb(chunk))
            _check_moved(delta - start if self.cost else delta, momentum, ids)
            return (images.detach() + delta.to(images)).clamp_(0, 1)

    def _climb(self, chunk: Chunk) -> list[Tensor]:
        """The last perturbation and momentum, and the first perturbation."""

        def climb(images: slice) -> tuple[Tensor, Tensor, Tensor]:
            some = chunk[images]
            start = start_from(self.init, self.init(self, some), some.images)
            state = ascend(self, some, start, "attack")
            first = torch.zeros_like(state.delta) if start.delta is None else start.delta
            return state.delta, state.momentum, first

        # One row a step leaves the cores nothing to share, so each keeps its own images throughout.
        has_one_row = self.is_built_in and self.cost // self.steps == 1
        count = len(chunk.images)
        states = chunk.engine.by_images(climb, count) if has_one_row else [climb(slice(count))]
        return list(map(torch.cat, zip(*states, strict=True)))

    def check_pool(self, labels: Tensor | None, ids: Sequence[str], shape: Sequence[int]) -> None:
        """Refuse a pool that is too small for any of these images, before the first is attacked."""
        if self.pool:
            self.pool.check_shape(shape)
            for first in range(0, len(ids), 1024):
                some = slice(first, first + 1024)
                self._partners(_part_of(labels, some), ids[some])

    def _partners(
        self, labels: Tensor | None, ids: Sequence[str], images: Tensor | None = None
    ) -> Partners | None:
        if self.pool is None:
            return None
        return Partners(self.pool, self.pool.allowed(self.partners_needed, ids, labels, images))

    def _per_element(self, elements: int) -> Self:
        """Parts see an L2 budget and step as the root-mean-square change of an element."""
        if self.norm == "linf":
            return self
        root = math.sqrt(elements)
        return replace(self, eps=self.eps / root, alpha=self.step_size / root)


def _built(kind: Any, settings: dict[str, Any]) -> Any:
    require_known(kind.__name__, settings, [each.name for each in fields(kind)])
    return kind(**settings)


def _part_of(labels: Tensor | None, part: slice) -> Tensor | None:
    return None if labels is None else labels[part]


def _check_moved(moved: Tensor, momentum: Tensor, ids: Sequence[str]) -> None:
    momenta, changes = (t.abs().amax((1, 2, 3)).tolist() for t in (momentum, moved))
    for id_, size, change in zip(ids, momenta, changes, strict=True):
        if not math.isfinite(size):
            raise InputError(
                f"The surrogate's gradient for image {id_} is not finite. "
                "Check its weights. If it cannot take values outside [0, 1], where many attacks "
                "probe, have it clamp its input."
            )
        if not math.isfinite(change):
            raise InputError(f"The attack's rule gave image {id_} a step that is not finite.")
        if size == 0 and change < 1e-6:  # an L2 projection may round the start
            warnings.warn(
                f"The surrogate's gradient for image {id_} is zero, so the attack did not move it. "
                "If the surrogate is only too sure of itself, set loss=margin.",
                stacklevel=5,
            )


def _describe(value: Any) -> Any:
    if is_dataclass(value) or isinstance(value, Part):
        names = [each.name for each in fields(value)] if is_dataclass(value) else vars(value)
        settings = {name: _describe(getattr(value, name)) for name in names}
        if source := source_hash(type(value)):
            settings["source_sha256"] = source
        return settings if isinstance(value, Attack) else {"part": type(value).__name__} | settings
    if isinstance(value, Pool):
        return {"images": len(value.images), "sha256": value.sha256}
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return value.tolist()
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return getattr(value, "__qualname__", None) or repr(value)
