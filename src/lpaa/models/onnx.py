"""ONNX files, run by ONNX Runtime on the CPU. They give no gradients, so they are targets only."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.errors import InputError, first_line, needs_extra
from lpaa.models.batches import in_batches_of
from lpaa.models.loaded import Loaded
from lpaa.models.specs import Spec

_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}


class Onnx(nn.Module):
    runs_outside_torch = True

    def __init__(self, session: Any, path: Path, files: list[Path]) -> None:
        super().__init__()
        inputs, outputs = session.get_inputs(), session.get_outputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _DTYPES:
            found = ", ".join(f"{each.type} {each.shape}" for each in inputs)
            raise InputError(f"{path} must take one batch of images; it takes {found}.")
        self._session, self._input, self._dtype = session, inputs[0].name, _DTYPES[inputs[0].type]
        self._batch, *shape = (n if isinstance(n, int) and n > 0 else None for n in inputs[0].shape)
        self._channels_last = shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)
        self.size = shape[:2] if self._channels_last else shape[1:]
        floats = [each.name for each in outputs if each.type in list(_DTYPES)[:3]]
        named = [name for name in floats if name.lower() == "logits"]
        if not floats:
            raise InputError(f"{path} has no output of scores. Export it without its argmax.")
        self._output = (named or floats)[0]
        digest = hashlib.sha256()
        for file in files:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        # It stands for the weights, which PyTorch does not hold.
        self.register_buffer(
            "digest", torch.tensor(list(digest.digest()), dtype=torch.uint8, device="cpu")
        )

    def __deepcopy__(self, memo: Any) -> "Onnx":
        return self

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad:
            raise InputError(
                "An ONNX file gives no gradients, so it can only be a target. For a surrogate, "
                "give the PyTorch model as file.py:function or as a .pt2 file."
            )
        return in_batches_of(self._batch, self._run, images)

    def _run(self, images: Tensor) -> Tensor:
        given = images.permute(0, 2, 3, 1) if self._channels_last else images
        if self._dtype == torch.uint8:
            given = (given * 255).round().clamp(0, 255)
        array = given.to("cpu", self._dtype).contiguous().numpy()
        (scores,) = self._session.run([self._output], {self._input: array})
        return torch.from_numpy(scores).to(images)


def from_onnx(spec: Spec) -> Loaded:
    with needs_extra("onnx"):
        import onnxruntime

    path, options = Path(spec.source).expanduser(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Its threads would spin against PyTorch's, which prepare the next batch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise InputError(f"Cannot use {path}: {first_line(error)}. Export it again.") from error
    network = Onnx(session, path, files := [path, *_weight_files(path)])
    return Loaded(network, tuple(network.size) if all(network.size) else None, files=files)


def _weight_files(path: Path) -> list[Path]:
    """Large weights lie in files beside the model, which names them."""
    content, files = path.read_bytes(), set()
    marker = b"\x0a\x08location\x12"  # the protobuf entry `location`, then its value's length
    at = content.find(marker)
    while at >= 0:
        start = at + len(marker) + 1
        files.add(
            path.parent / content[start : start + content[start - 1]].decode(errors="replace")
        )
        at = content.find(marker, start)
    return sorted(file for file in files if file.is_file())
