"""ONNX files, run by ONNX Runtime on the CPU. They give no gradients, so they are targets only."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.outputs import scores_of
from lpaa.errors import InputError, first_line, needs_extra
from lpaa.models.batches import in_batches_of
from lpaa.models.loaded import Loaded, is_channels_last
from lpaa.models.specs import Spec

_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_SCORES = {"probabilities", "probs", "scores", "softmax"}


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
        self._channels_last = is_channels_last(shape)
        self.size = shape[:2] if self._channels_last else shape[1:]
        self._output = _scores_among(outputs, path)
        self._takes_batches: dict[torch.Size, bool] = {}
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
        return in_batches_of(self._batch or self._free_batch_for(images), self._run, images)

    def _free_batch_for(self, images: Tensor) -> int | None:
        if (shape := images.shape[1:]) not in self._takes_batches:
            self._takes_batches[shape] = self._answers_alike_in_a_batch(images[:1])
        return None if self._takes_batches[shape] else 1

    def _answers_alike_in_a_batch(self, image: Tensor) -> bool:
        """A traced reshape may fix a batch of one, and dynamic quantisation scales by the batch."""
        batch = torch.cat([image, image / 2, image.flip(3) / 4])
        alone = in_batches_of(1, self._run, batch)
        try:
            together = scores_of(self._run(batch))
        except Exception:  # its errors share no base class
            return False
        tolerance = 1e-4 * float(alone.abs().max())
        return together.shape == alone.shape and bool(((together - alone).abs() <= tolerance).all())

    def _run(self, images: Tensor) -> Tensor:
        given = images.permute(0, 2, 3, 1) if self._channels_last else images
        if self._dtype == torch.uint8:
            given = (given * 255).round().clamp(0, 255)
        array = given.to("cpu", self._dtype).contiguous().numpy()
        (scores,) = self._session.run([self._output], {self._input: array})
        return torch.from_numpy(scores).to(images)


def _scores_among(outputs: Sequence[Any], path: Path) -> str:
    floats = [each for each in outputs if each.type in list(_DTYPES)[:3]]
    if not floats:
        raise InputError(f"{path} has no output of scores. Export it without its argmax.")
    if named := [each for each in floats if each.name.lower() == "logits"]:
        return named[0].name
    first = floats[0]
    has_indices = any("int" in each.type and each.shape == first.shape for each in outputs)
    if _is_narrow(first):  # a binary model's score, or a confidence
        if named := [each for each in floats if each.name.lower() in _SCORES]:
            return named[0].name
        is_a_choice = has_indices and not all(map(_is_narrow, floats))
    else:
        is_a_choice = has_indices and isinstance(first.shape[-1], int)
    if is_a_choice:
        raise InputError(
            f"{path} seems to give its top scores and their classes, in {first.name}. Export it "
            "without topk or max, or name the output for all its classes 'logits'."
        )
    return first.name


def _is_narrow(output: Any) -> bool:
    return all(size == 1 for size in output.shape[1:])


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
    size = tuple(network.size) if all(network.size) else None
    return Loaded(network, size, files=files, takes_bytes=network._dtype == torch.uint8)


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
