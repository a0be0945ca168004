"""Exported models often take one batch size only."""

from collections.abc import Callable

import torch
from torch import Tensor

from lpaa.engine.outputs import scores_of
from lpaa.errors import InputError


def in_batches_of(size: int | None, run: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    if size is None:
        return run(images)
    results = []
    for batch in images.split(size):
        filler = batch[:1].expand(size - len(batch), -1, -1, -1)
        scores = scores_of(run(torch.cat([batch, filler])))  # a copy, which it may write to
        if size == 1 and scores.shape[1] == 1:  # a squeeze() may have taken the batch axis
            scores = scores.T
        if len(scores) != size:
            raise InputError(f"The model gives {len(scores)} rows for its batch of {size}.")
        results.append(scores[: len(batch)])
    return results[0] if len(results) == 1 else torch.cat(results)
