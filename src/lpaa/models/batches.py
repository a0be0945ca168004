"""Exported models often take one batch size only."""

from collections.abc import Callable

import torch
from torch import Tensor


def in_batches_of(size: int | None, run: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    if size is None:
        return run(images)
    results = []
    for batch in images.split(size):
        filler = batch[:1].expand(size - len(batch), -1, -1, -1)
        results.append(run(torch.cat([batch, filler]) if len(filler) else batch)[: len(batch)])
    return results[0] if len(results) == 1 else torch.cat(results)
