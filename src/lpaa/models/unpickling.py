"""Files of `torch.save`. Every class and function that one names gets a harmless stand-in."""

import argparse
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

_DTYPES = {
    "FloatStorage": torch.float32, "DoubleStorage": torch.float64, "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ShortStorage": torch.int16, "CharStorage": torch.int8, "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}  # fmt: skip


class _Skipped:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, *state: Any) -> None:
        pass

    __setitem__ = append = extend = __setstate__


class _SomeDict:
    """PyTorch fills only dicts and lists of the kinds that it knows."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _SomeList:
    def __new__(cls, *arguments: Any) -> Any:
        return []


def _stand_in(name: str) -> type:
    if name.lower().endswith(("dict", "cfgnode")):
        return _SomeDict
    return _SomeList if name.endswith("deque") else _Skipped


def unpickled(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return _from_before_zip(file)
    with torch.serialization.safe_globals([argparse.Namespace]):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)


class _Storage(NamedTuple):
    key: str
    start: int


class _View(NamedTuple):
    storage: _Storage
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _OldUnpickler(pickle.Unpickler):
    """It only describes tensors, so that the pickle never holds a real one."""

    def __init__(self, file: IO[bytes], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin1")  # for Python 2's strings
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "argparse", "Namespace":
                return argparse.Namespace
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
        return name if name in _DTYPES else _stand_in(name)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":
            return _Skipped
        _, kind, key, _, _, part = pid
        self._dtypes[key] = _DTYPES[kind]
        return _Storage(key, part[1] if part else 0)


def _from_before_zip(file: IO[bytes]) -> Any:
    """`torch.load` reads these only by running their code. HGD and NRP date from that time."""
    dtypes: dict[str, torch.dtype] = {}
    magic, _, _, saved, keys = (_OldUnpickler(file, dtypes).load() for _ in range(5))
    if magic != torch.serialization.MAGIC_NUMBER:
        raise ValueError("not a file of torch.save")
    flat: dict[str, Tensor] = {}
    for key in keys:
        (count,), dtype = struct.unpack("<Q", file.read(8)), dtypes[key]
        # One spare number, since an empty buffer is refused.
        content = bytearray(file.read(count * dtype.itemsize)) + bytes(dtype.itemsize)
        flat[key] = torch.frombuffer(content, dtype=dtype, count=count + 1)[:count]

    def filled(value: Any) -> Any:
        if isinstance(value, _View):
            (key, start), offset, size, stride = value
            return flat[key].as_strided(size, stride, start + offset)
        return {k: filled(v) for k, v in value.items()} if isinstance(value, dict) else value

    return filled(saved)
