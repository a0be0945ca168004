"""On a CPU, PyTorch's backward pass of batch and instance norm can scramble a gradient.

It guesses layouts from strides, and an axis of size 1, as in a batch of one, can have any stride.
A channels-last gradient is then read as if it had its input's layout, or the other way round.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def _laid_out_like(x: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.is_contiguous() == x.is_contiguous():
        return gradient
    return torch.empty_like(x, dtype=gradient.dtype).copy_(gradient)


def guard_norms(loss: Tensor) -> Tensor:
    """For autograd: each norm behind this loss gets its gradient in its input's layout."""
    waiting: list[Any] = [loss.grad_fn] if loss.is_cpu else []
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [source for source, _ in node.next_functions]
        is_norm = "BatchNorm" in node.name() and hasattr(type(node), "_saved_input")
        if is_norm and 1 in node._input_metadata[0].shape:
            node.register_prehook(partial(_hook, node._saved_input.detach()))
    return loss


def _hook(x: Tensor, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return _laid_out_like(x, gradients[0]), *gradients[1:]


def guarded_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    """For a norm that a graph could not fold."""
    laid_out = _laid_out_like(x, gradient) if 1 in x.shape else gradient
    return torch.ops.aten.native_batch_norm_backward.default(laid_out, x, *rest)
