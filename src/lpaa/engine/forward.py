"""The forward pass alone, in float32, on the kernels of the `fused` path."""

import logging

import torch
from torch import Tensor, nn

from lpaa.engine.callers_model import placement_of
from lpaa.engine.graphs import discarding
from lpaa.engine.library_code import is_library_code
from lpaa.engine.lower import lower
from lpaa.engine.modes import tracing_modes
from lpaa.engine.outputs import logits_of
from lpaa.engine.paths import PATHS, is_large
from lpaa.engine.probes import probe_images
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.stand_in import StandIn
from lpaa.engine.state import own_autograd_state
from lpaa.engine.steadiness import steady_witness
from lpaa.engine.trace import trace
from lpaa.engine.workers import Workers

log = logging.getLogger("lpaa")

_FEWEST_IMAGES = 100  # which repay the set-up


class FusedForward:
    """Each core takes whole images, so an image's logits do not depend on its batch."""

    def __init__(self, model: nn.Module, shape: torch.Size) -> None:
        stand_in, self._workers = StandIn(model, torch.float32), Workers()

        def forward(image: Tensor) -> list[Tensor]:
            with tracing_modes(image.device):
                return [logits_of(stand_in.model(image.clone(memory_format=torch.channels_last)))]

        probes = probe_images(shape)
        with stand_in.held() as frozen:
            if not is_library_code(model):
                steady_witness(lambda: logits_of(frozen(probes[:1].clone())), [frozen])
            expected = logits_of(frozen(probes[1:3].clone()))
            graph = trace(forward, probes[:1].clone())
        kernels = PATHS["fused"].kernels(probes.device, backward=False)
        with discarding(graph):
            rewrite(graph)
            lower(graph, kernels, kernels, self._workers)
            self._program = Program(graph)
        tolerance = 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(self(probes[1:3]), expected, rtol=0, atol=tolerance)

    def __call__(self, images: Tensor) -> Tensor:
        def run(image: Tensor) -> Tensor:
            with torch.inference_mode():
                return self._program(image.contiguous())[0]

        return torch.cat(self._workers.map(run, images.split(1)))


def fused_forward(model: nn.Module, shape: torch.Size, images: int) -> FusedForward | None:
    """None if it would not pay for this many images, cannot be built, or gives other logits."""
    device, dtype = placement_of(model)
    if (device.type, dtype) != ("cpu", torch.float32):
        return None
    if images < _FEWEST_IMAGES or not is_large(shape):
        return None
    try:
        with own_autograd_state(device):
            return FusedForward(model, shape)
    except Exception:  # a model can fail under tracing in any way at all, and still run as it is
        log.debug("Could not fuse the forward pass.", exc_info=True)
        return None
