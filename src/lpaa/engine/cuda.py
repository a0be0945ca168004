"""CUDA: cuDNN's fused convolutions, and whole programs replayed as CUDA graphs."""

import torch
from torch import Tensor

from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernel, Kernels
from lpaa.engine.program import Program


class CuDNN(Kernels):
    def forward(self, layer: Layer, shape: torch.Size, dtype: torch.dtype) -> Kernel:
        layer = layer.to(dtype)
        if not (layer.is_convolution and layer.relu and layer.groups == 1):
            return layer
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups

        def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
            if residual is None:
                return torch.cudnn_convolution_relu(x, layer.weight, layer.bias, *geometry)
            return torch.cudnn_convolution_add_relu(
                x, layer.weight, residual, 1, layer.bias, *geometry
            )

        return kernel


class Replay:
    """A program captured once, so that a call is one launch instead of hundreds."""

    def __init__(self, program: Program, points: Tensor, labels: Tensor) -> None:
        self._program = program  # owns the weights that the captured kernels read
        self._inputs = points.clone(), labels.clone()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(points.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                program(*self._inputs)  # libraries choose their kernels on first use
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = program(*self._inputs)
            torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The next call overwrites the results."""
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        with torch.cuda.device(inputs[0].device):
            self._graph.replay()
        return self._outputs
