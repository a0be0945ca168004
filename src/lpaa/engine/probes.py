"""Fixed test images. No choice of path may depend on which images happened to come first."""

from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpaa.engine.callers_model import may_call_others, modules_of, placement_of
from lpaa.engine.outputs import Paired, Unsquashed, logits_of, scores_of, squashes_behind
from lpaa.engine.outsiders import run_watched
from lpaa.engine.stand_in import in_eval_mode
from lpaa.engine.state import must_surface, own_autograd_state, without_tf32
from lpaa.errors import InputError, first_line


class WrongShape(InputError):
    """A model cannot take images of some shape."""


class Probed(NamedTuple):
    model: nn.Module
    """The model itself, or a wrapper that undoes its softmax or pairs a lone image."""
    logits: Tensor
    """(1, classes), for the first probe image."""


@lru_cache(maxsize=4)
def probe_images(shape: tuple[int, ...], count: int = 4, seed: int = 0) -> Tensor:
    """Images with detail at every scale, as photographs have. Do not write to them."""
    channels, height, width = shape
    generator = torch.Generator().manual_seed(seed)
    images = torch.full((count, *shape), 0.5, dtype=torch.float32, device="cpu")
    for octave in range(max(height, width).bit_length()):
        coarse = (count, channels, -(-height // 2**octave), -(-width // 2**octave))
        noise = torch.randn(coarse, generator=generator, dtype=torch.float32, device="cpu")
        images += 0.08 * F.interpolate(noise, (height, width), mode="bilinear")
    return images.clamp_(0, 1)


def probe(model: nn.Module, shape: tuple[int, ...], name: str = "The surrogate") -> Probed:
    try:
        return _probe(model, shape, name, copies=1)
    except WrongShape:
        with suppress(WrongShape):
            _probe(model, shape, name, copies=3)  # or it may take pairs only
            giving_logits, logits = _probe(model, shape, name, copies=2)
            return Probed(Paired(giving_logits), logits[:1])
        raise


def _probe(model: nn.Module, shape: tuple[int, ...], name: str, copies: int) -> Probed:
    device, dtype = placement_of(model)
    refusal = f"{name} cannot take images of shape {tuple(shape)}"
    with own_autograd_state(device), in_eval_mode(model) as ready, without_tf32(device):
        image = probe_images(shape)[:1].to(device, dtype).expand(copies, *shape)
        modules = modules_of(ready)
        try:
            run = partial(run_watched, ready, name) if may_call_others(modules) else ready
            scores = scores_of(run(image.clone()))
        except Exception as error:  # the user's code
            if must_surface(error):
                raise
            if "device" in str(error) and isinstance(error, RuntimeError | TypeError):
                raise InputError(
                    f"{name} cannot run on {device}: {first_line(error).rstrip('!')}. Have it make "
                    "its tensors on its input's device, or choose another --device."
                ) from error
            raise WrongShape(f"{refusal}: {first_line(error)}.") from error
        if len(scores) != copies:
            raise WrongShape(f"{refusal}: it gives {len(scores)} rows for one image.")
        is_suspect = copies == 2 and scores.equal(scores_of(ready(image.clone())))  # and not random
        if is_suspect or any(map(_uses_batch_statistics, modules)):
            _require_images_apart(ready, image[:1], name)
        if (mixed := squashes_behind(ready, image, scores)) is None:
            return Probed(model, logits_of(scores))
        return Probed(Unsquashed(model, mixed), logits_of(Unsquashed(ready, mixed)(image.clone())))


def _require_images_apart(model: nn.Module, image: Tensor, name: str) -> None:
    """A result must not depend on how images are cut into batches."""
    beside_twin, beside_dark = (
        scores_of(model(torch.cat([image, other])))[0] for other in (image, image / 2)
    )
    if not beside_twin.allclose(beside_dark, atol=1e-4 * float(beside_twin.abs().max())):
        raise InputError(
            f"{name} uses each batch's own statistics, even in eval mode, so an image's logits "
            "would depend on its neighbours. Give its batch norm running statistics, "
            "or wrap the model so that it takes one image at a time."
        )


def _uses_batch_statistics(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.training or module.running_mean is None
    return bool(getattr(module, "may_use_batch_statistics", False))
