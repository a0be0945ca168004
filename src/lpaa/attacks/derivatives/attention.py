"""PNA and TGR: changed gradients in a transformer's blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lpaa.attacks.derivatives import Derivative
from lpaa.engine.attention import UnfusedAttention
from lpaa.engine.calls import operation_name
from lpaa.errors import InputError, require_number

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


class _EditAttention(UnfusedAttention):
    """Hands every attention matrix to `edit`, also where a fused kernel would never form it."""

    def __init__(self, edit: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.edit, self.found = edit, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if operation_name(func) == "softmax" and result.ndim > 2:
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            if axis in (-1, result.ndim - 1):
                return self._edited(result)
        return result

    def unfuses(self, query: Tensor, key: Tensor) -> bool:
        return True

    def weights(self, scores: Tensor) -> Tensor:
        return self._edited(scores.softmax(-1))

    def _edited(self, matrix: Tensor) -> Tensor:
        self.found = True
        return self.edit(matrix)


@dataclass(frozen=True)
class ConstantAttention(Derivative):
    """PNA: attention matrices count as constants, so the gradient takes the values' way alone."""

    @contextmanager
    def __call__(self, models: Sequence[nn.Module]) -> Iterator[None]:
        with _EditAttention(Tensor.detach) as mode:
            yield
        self.require(mode.found, "attention matrices")


@dataclass(frozen=True, kw_only=True)
class TokenRegularisation(Derivative):
    """TGR: scale three gradients of every block, and zero their extreme tokens.

    They are the attention matrix's, and those of the outputs of the modules `qkv` and `mlp`.
    """

    attention_scale: float = 0.25
    qkv_scale: float = 0.75
    mlp_scale: float = 0.5

    def __post_init__(self) -> None:
        for name, scale in vars(self).items():
            require_number(name, scale)

    def check(self, attack: "Attack") -> None:
        if ConstantAttention() in attack.objective.derivatives:
            raise InputError("tgr edits the attention's gradient, which pna drops. Leave one out.")

    @contextmanager
    def __call__(self, models: Sequence[nn.Module]) -> Iterator[None]:
        scales, names = {"qkv": self.qkv_scale, "mlp": self.mlp_scale}, set()

        def edit_output(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
            names.add(name)
            _with_gradient(output, partial(_without_extreme_tokens, scale=scales[name]))

        with ExitStack() as stack:
            for path, module in nn.ModuleList(models).named_modules():  # a shared one comes once
                if (name := path.rpartition(".")[2]) in scales:
                    stack.callback(module.register_forward_hook(partial(edit_output, name)).remove)
            edit = partial(_without_extreme_lines, scale=self.attention_scale)
            mode = stack.enter_context(_EditAttention(partial(_with_gradient, edit=edit)))
            yield
        self.require(mode.found and len(names) == 2, "transformer blocks with a qkv and an mlp")


def _with_gradient(tensor: Tensor, edit: Callable[[Tensor], Tensor]) -> Tensor:
    if tensor.requires_grad:
        tensor.register_hook(edit)
    return tensor


def _without_extreme_tokens(gradient: Tensor, scale: float) -> Tensor:
    """Per channel of (B, ..., C), zero the tokens with the largest and the smallest gradient."""
    tokens = gradient.flatten(1, -2)
    extremes = torch.stack([tokens.argmax(1), tokens.argmin(1)], 1)
    return (tokens * scale).scatter(1, extremes, 0).reshape(gradient.shape)


def _without_extreme_lines(gradient: Tensor, scale: float) -> Tensor:
    """Per head, zero the rows and columns of the largest and the smallest entry."""
    entries, (height, width) = gradient.flatten(-2), gradient.shape[-2:]
    extremes = torch.stack([entries.argmax(-1), entries.argmin(-1)], -1)
    rows = gradient.new_full((*entries.shape[:-1], height), scale).scatter(-1, extremes // width, 0)
    columns = gradient.new_ones((*entries.shape[:-1], width)).scatter(-1, extremes % width, 0)
    return gradient * rows[..., None] * columns[..., None, :]
