"""Sprint's backward pass: three changed derivatives, each wherever the surrogate has its place."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from torch import nn

from lpaa.attacks.derivatives import Derivative, NothingToChange
from lpaa.attacks.derivatives.attention import ConstantAttention
from lpaa.attacks.derivatives.skip import SkipGradient
from lpaa.attacks.derivatives.smooth import SmoothReLU
from lpaa.errors import require_number, require_switch


@dataclass(frozen=True, kw_only=True)
class SoftBackward(Derivative):
    """A smooth ReLU derivative (off at `sharpness=None`), SGM's shortcuts (off at `gamma=1`), and
    PNA's constant attention. A model that has none of them keeps its own gradient."""

    sharpness: float | None = 0.4
    gamma: float = 0.7
    constant_attention: bool = True

    def __post_init__(self) -> None:
        if self.sharpness is not None:
            require_number("sharpness", self.sharpness)
        require_number("gamma", self.gamma)
        require_switch("constant_attention", self.constant_attention)

    @contextmanager
    def __call__(self, models: Sequence[nn.Module]) -> Iterator[None]:
        parts: list[Derivative] = [ConstantAttention()] * self.constant_attention
        if self.gamma != 1:
            parts.append(SkipGradient(gamma=self.gamma))
        if self.sharpness is not None:
            parts.append(SmoothReLU(sharpness=self.sharpness, scale="output"))
        with ExitStack() as stack:
            for part in parts:
                stack.enter_context(_if_it_applies(part, models))
            yield


@contextmanager
def _if_it_applies(part: Derivative, models: Sequence[nn.Module]) -> Iterator[None]:
    """An error that reached the stack would keep the models and their images in a cycle."""
    with suppress(NothingToChange), part(models):
        yield
