"""SGM: favour the gradient that takes a network's shortcuts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpaa.attacks.derivatives import Derivative
from lpaa.engine.calls import operation_name
from lpaa.errors import require_number

_SUMS = ("add", "add_", "__add__", "__iadd__")


@dataclass(frozen=True, kw_only=True)
class SkipGradient(Derivative):
    """In h + f(h) or cat(h, f(h)), multiply the gradient through f by `gamma`.

    By default that is 0.2 for a sum and 0.5 for a concatenation. A model's first sum is left
    alone, as are blocks with a projected shortcut: in a ResNet, the first of each stage.
    """

    gamma: float | None = None

    def __post_init__(self) -> None:
        if self.gamma is not None:
            require_number("gamma", self.gamma)

    @contextmanager
    def __call__(self, models: Sequence[nn.Module]) -> Iterator[None]:
        with _ScaleBranches(self.gamma) as mode:
            hooks = [model.register_forward_pre_hook(mode.start_model) for model in models]
            try:
                yield
            finally:
                for hook in hooks:
                    hook.remove()
        self.require(mode.branches, "residual and dense blocks")


class _ScaleBranches(TorchFunctionMode):
    def __init__(self, gamma: float | None) -> None:
        super().__init__()
        self.gamma, self.sums = gamma, 0
        self.branches: set[Any] = set()

    def start_model(self, *_: Any) -> None:
        self.sums = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operation_name(func)
        if name in _SUMS and len(args) == 2 and all(map(_varies, args)):
            self.sums += 1
            if self.sums > 1 and args[0].shape == args[1].shape:
                self._scale_later_of(args, 0.2)
        elif name == "cat" and args and len(args[0]) > 1 and all(map(_varies, args[0][-2:])):
            self._scale_later_of(args[0][-2:], 0.5)
        return func(*args, **(kwargs or {}))

    def _scale_later_of(self, pair: Sequence[Any], usual: float) -> None:
        shortcut, branch = sorted(pair, key=lambda tensor: tensor.grad_fn._sequence_nr())
        if branch.grad_fn not in self.branches and _descends(branch.grad_fn, shortcut.grad_fn):
            self.branches.add(branch.grad_fn)
            gamma = usual if self.gamma is None else self.gamma
            branch.register_hook(lambda gradient: gradient * gamma)


def _varies(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.grad_fn is not None


def _descends(node: Any, ancestor: Any) -> bool:
    waiting, seen = [node], set()
    while waiting:
        for source, _ in waiting.pop().next_functions:
            if source is ancestor:
                return True
            if source and source not in seen and source._sequence_nr() > ancestor._sequence_nr():
                seen.add(source)
                waiting.append(source)
    return False
