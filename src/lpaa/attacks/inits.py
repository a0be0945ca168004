"""Inits decide what the loop starts with. Those that search call the same loop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from lpaa.attacks.estimators import Mean
from lpaa.attacks.loop import Chunk, Start, ascend, project
from lpaa.attacks.part import Part
from lpaa.attacks.rules import Momentum, momentum_of
from lpaa.attacks.samplers import LPA, Point, Sampler, Uniform
from lpaa.errors import require_count, require_number, require_switch

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


class Init(Part, ABC):
    @abstractmethod
    def __call__(self, attack: "Attack", chunk: Chunk) -> Start: ...

    def cost(self, attack: "Attack") -> int:
        """Gradients per image."""
        return 0


@dataclass(frozen=True)
class Zero(Init):
    """Start from the clean image."""

    def __call__(self, attack: "Attack", chunk: Chunk) -> Start:
        return Start()


@dataclass(frozen=True)
class RandomStart(Init):
    """PGD's start: uniform on ±eps."""

    def __call__(self, attack: "Attack", chunk: Chunk) -> Start:
        noise = chunk.keys.at("start").symmetric(*chunk.images.shape[1:])
        return Start(delta=project(attack, chunk, noise * attack.eps))


def _with_steps(attack: "Attack", steps: int, factor: float) -> "Attack":
    """The attack without its init, taking steps `factor` times as long as its own."""
    return replace(attack, init=Zero(), steps=steps, alpha=factor * attack.step_size)


@dataclass(frozen=True, kw_only=True)
class _LookAhead:
    """The settings of GMI's search: a few long steps."""

    gmi_steps: int = 5
    gmi_factor: float = 10.0

    def _check_look_ahead(self) -> None:
        require_count("gmi_steps", self.gmi_steps)
        require_number("gmi_factor", self.gmi_factor)


@dataclass(frozen=True, kw_only=True)
class GlobalMomentum(_LookAhead, Init):
    """Take `gmi_steps` steps of `gmi_factor` * alpha, then keep only their momentum."""

    def __post_init__(self) -> None:
        self._check_look_ahead()

    def check(self, attack: "Attack") -> None:
        momentum_of(attack, "gmi")

    def __call__(self, attack: "Attack", chunk: Chunk) -> Start:
        return Start(momentum=ascend(self._search(attack), chunk, Start(), "gmi").momentum)

    def cost(self, attack: "Attack") -> int:
        return self._search(attack).cost

    def _search(self, attack: "Attack") -> "Attack":
        return _with_steps(attack, self.gmi_steps, self.gmi_factor)


@dataclass(frozen=True, kw_only=True)
class _Prior(Init):
    """An init whose result is a perturbation within ±eta * alpha.

    By default that only places the first step's probes. With `keep_init` it stays in delta.
    """

    eta: float = 3.0
    keep_init: bool = False

    def __post_init__(self) -> None:
        require_number("eta", self.eta)
        require_switch("keep_init", self.keep_init)

    def _clip(self, attack: "Attack", tensor: Tensor) -> Tensor:
        radius = self.eta * attack.step_size
        return tensor.clamp(-radius, radius)

    def _start(self, delta: Tensor, momentum: Tensor | None = None) -> Start:
        if self.keep_init:
            return Start(delta=delta, momentum=momentum)
        return Start(prior=delta, momentum=momentum)


@dataclass(frozen=True, kw_only=True)
class RandomInit(_Prior):
    """The ablation's control: uniform on ±eta * alpha. With eta equal to `steps` that is ±eps."""

    def __call__(self, attack: "Attack", chunk: Chunk) -> Start:
        noise = chunk.keys.at("random").symmetric(*chunk.images.shape[1:])
        return self._start(noise * (self.eta * attack.step_size))


@dataclass(frozen=True, kw_only=True)
class _Searched(_Prior):
    """A prior found by phases of plain momentum, each from the last one's result.

    With `carry_momentum`, each phase also hands its momentum to the next, and to the attack.
    """

    carry_momentum: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_switch("carry_momentum", self.carry_momentum)

    def __call__(self, attack: "Attack", chunk: Chunk) -> Start:
        start = Start()
        for phase, search in self._phases(attack).items():
            state = ascend(search, chunk, start, phase)
            delta = self._clip(attack, state.momentum if phase == "gmipi" else state.delta)
            start = Start(delta=delta, momentum=state.momentum if self.carry_momentum else None)
        return self._start(delta, start.momentum)

    def cost(self, attack: "Attack") -> int:
        return sum(search.cost for search in self._phases(attack).values())

    def _phases(self, attack: "Attack") -> dict[str, "Attack"]:
        return {}

    @staticmethod
    def _search(host: "Attack", sampler: Sampler, steps: int, factor: float) -> "Attack":
        """One draw of the host's views per probe, but a plain mean and plain momentum."""
        rule = host.rule
        # GMIPI turns the momentum into pixels, so it must have a scale.
        is_plain = type(rule) is Momentum and rule.unit != "none" and host.estimator == Mean()
        return replace(
            _with_steps(host, steps, factor),
            sampler=sampler,
            one_view=True,
            estimator=Mean(),
            rule=rule if is_plain else Momentum(),
        )


@dataclass(frozen=True, kw_only=True)
class GMIPI(_LookAhead, _Searched):
    """PI's first phase: GMI's look-ahead, whose momentum m gives clip(m, ±eta * alpha)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_look_ahead()

    def _phases(self, attack: "Attack") -> dict[str, "Attack"]:
        search = self._search(attack, Point(), self.gmi_steps, self.gmi_factor)
        return super()._phases(attack) | {"gmipi": search}


@dataclass(frozen=True, kw_only=True)
class LPAPI(_Searched):
    """PI's second phase: `lpapi_steps` LPA steps of `lpapi_factor` * alpha, clipped.

    It uses the attack's own LPA if it has one, else the paper's with as many probes as its
    uniform noise has. `lpapi_n` changes that number.
    """

    lpapi_steps: int = 5
    lpapi_factor: float = 2.0
    lpapi_n: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("lpapi_steps", self.lpapi_steps)
        require_number("lpapi_factor", self.lpapi_factor)
        if self.lpapi_n is not None:
            require_count("lpapi_n", self.lpapi_n)

    def _phases(self, attack: "Attack") -> dict[str, "Attack"]:
        host = attack.sampler
        sampler = (
            host if isinstance(host, LPA) else LPA(n=host.n) if type(host) is Uniform else LPA()
        )
        sampler = replace(sampler, n=self.lpapi_n or sampler.n)
        search = self._search(attack, sampler, self.lpapi_steps, self.lpapi_factor)
        return super()._phases(attack) | {"lpapi": search}


@dataclass(frozen=True, kw_only=True)
class PI(LPAPI, GMIPI):
    """Perturbation initialisation: GMIPI, then LPAPI from its result. It takes both's settings."""
