"""An attack: a frozen value made of parts."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lpaa.attacks.estimators import Estimator, Mean
from lpaa.attacks.inits import PI, Init, Zero
from lpaa.attacks.inputs import Ids, Labels, check_budget, check_images, checked_ids, checked_labels
from lpaa.attacks.keys import Keys
from lpaa.attacks.loop import Chunk, State, ascend
from lpaa.attacks.objectives import CrossEntropy
from lpaa.attacks.rules import Momentum, Rule
from lpaa.attacks.samplers import LPA, Point, Sampler
from lpaa.attacks.views import View
from lpaa.engine.callers_model import own_autograd_state
from lpaa.engine.engine import Engine
from lpaa.errors import InputError, require_count, require_number, require_switch


@dataclass(frozen=True)
class Result:
    images: Tensor
    gradients_per_image: float
    """Counted, not stated. Each member of an ensemble counts."""
    precision: str
    """The path that ran."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    """An L∞ attack. With no parts named it is MI-FGSM.

    Derive variants with the `with_` methods or `dataclasses.replace`.
    """

    name: str = field(default="custom", compare=False)
    eps: float = 16 / 255
    steps: int = 10
    alpha: float | None = None
    """The step size; eps / steps if not given."""
    seed: int = 0
    sampler: Sampler = field(default_factory=Point)
    views: tuple[View, ...] = ()
    one_view: bool = False
    """Give each probe one keyed choice among the views' copies, instead of all of them."""
    objective: CrossEntropy = field(default_factory=CrossEntropy)
    estimator: Estimator = field(default_factory=Mean)
    rule: Rule = field(default_factory=Momentum)
    init: Init = field(default_factory=Zero)

    def __post_init__(self) -> None:
        check_budget(self.eps)
        require_count("steps", self.steps)
        require_count("seed", self.seed, least=0)
        require_switch("one_view", self.one_view)
        if self.alpha is not None:
            require_number("alpha", self.alpha)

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
    def cost(self) -> int:
        """Gradients per image and surrogate."""
        per_step = self.estimator.probes(self.sampler.n) * self.views_per_probe
        return self.init.cost(self) + self.steps * per_step

    def with_lpa(self, **settings: Any) -> Self:
        """Probe with `LPA(**settings)`, each probe through one draw of this attack's views."""
        return replace(self, name=f"{self.name}+lpa", sampler=LPA(**settings), one_view=True)

    def with_pi(self, **settings: Any) -> Self:
        """Start from `PI(**settings)`."""
        return self.with_init(PI(**settings))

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
            precision=precision,
            batch_size=batch_size,
        )
        engine.on_gradients = on_gradients
        classes = checked_labels(labels, len(images), engine.classes)
        adversarial = torch.empty_like(images, memory_format=torch.contiguous_format)
        for first in range(0, len(images), engine.chunk_size):
            chunk = slice(first, first + engine.chunk_size)
            adversarial[chunk] = self.perturb(engine, images[chunk], classes[chunk], names[chunk])
        return Result(adversarial, engine.gradients / len(images), engine.precision)

    def perturb(self, engine: Engine, images: Tensor, labels: Tensor, ids: Sequence[str]) -> Tensor:
        """Attack one chunk of checked inputs, on an engine built for this attack's objective."""
        with own_autograd_state(engine.device):
            clean = images.detach().to(
                engine.device, engine.dtype, copy=True, memory_format=torch.contiguous_format
            )
            keys = Keys.for_images(self.seed, ids, like=clean)
            chunk = Chunk(clean, labels.to(engine.device, copy=True), keys, engine)
            state = ascend(self, chunk, self.init(self, chunk), "attack")
            _check_moved(state, ids)
            return (images.detach() + state.delta.to(images)).clamp_(0, 1)


def _check_moved(state: State, ids: Sequence[str]) -> None:
    momenta, changes = (t.abs().amax((1, 2, 3)).tolist() for t in (state.momentum, state.delta))
    for id_, momentum, change in zip(ids, momenta, changes, strict=True):
        if not math.isfinite(momentum):
            raise InputError(
                f"The surrogate's gradient for image {id_} is not finite. "
                "Check its weights, and that it takes [0, 1] images."
            )
        if momentum == change == 0:
            warnings.warn(
                f"The surrogate's gradient for image {id_} is zero, so the attack did not move it.",
                stacklevel=5,
            )


def _describe(value: Any) -> Any:
    if is_dataclass(value):
        settings = {f.name: _describe(getattr(value, f.name)) for f in fields(value)}
        return settings if isinstance(value, Attack) else {"part": type(value).__name__} | settings
    if isinstance(value, tuple):
        return [_describe(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return value.item() if hasattr(value, "item") else repr(value)
