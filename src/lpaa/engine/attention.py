"""Attention as two matrix products, in place of PyTorch's fused kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lpaa.engine.calls import operation_name

FUSED_ON_CPU = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)


def with_dense_rows(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These kernels assume dense rows, which a graph may lack though its trace had them."""

    def dense(each: Any) -> Any:
        is_spread = isinstance(each, Tensor) and each.ndim == 4 and each.stride(-1) != 1
        return each.contiguous() if is_spread else each

    return operation(*map(dense, args), **{name: dense(each) for name, each in kwargs.items()})


class UnfusedAttention(TorchFunctionMode):
    """On a CPU the fused kernel's backward pass is the slower one at an image's few tokens."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:  # a mode is off within the calls that it sees
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if operation_name(func) == "scaled_dot_product_attention":
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = dict(zip(names, args, strict=False)) | kwargs
            is_plain = not any(given.pop(n, 0) for n in ("dropout_p", "is_causal", "enable_gqa"))
            if is_plain and self.unfuses(given["query"], given["key"]):
                return self.attend(**given)
        return func(*args, **kwargs)

    def unfuses(self, query: Tensor, key: Tensor) -> bool:
        """Large matrices leave the cache, and keeping them for the backward pass fills memory."""
        # A CPU may only emulate the fused kernel's bfloat16.
        return query.dtype != torch.float32 or query.shape[-2] * key.shape[-2] <= 512**2

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        key = key.contiguous()  # the product would copy it transposed, which is slower
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if attn_mask is None:
            return self.weights(scores) @ value
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0, -torch.inf)
        bias = attn_mask.to(scores.dtype)
        # A token that may attend to none gets zeros, where a softmax would give NaN.
        attends = (bias != -torch.inf).any(-1, keepdim=True)
        return self.weights(scores + bias.where(attends, 0)) @ value * attends.to(value.dtype)

    def weights(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)
