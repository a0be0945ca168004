"""`.pt2` files of `torch.export.save`, run as a list of ATen operations.

`torch.export.load` unpickles objects and evaluates expressions from the file, so it runs any
code that the file's maker likes. This reads the graph as data, and calls only tensor operations.
"""

import json
import math
import operator
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lpaa.engine.halves import halves_among
from lpaa.engine.outputs import scores_of
from lpaa.errors import InputError, first_line
from lpaa.models.batches import in_batches_of
from lpaa.models.export_modes import eval_arguments, lacks_statistics, require_no_fixed_drops
from lpaa.models.loaded import Loaded, is_channels_last
from lpaa.models.specs import Spec

_SCHEMA = 8
_DTYPES = {
    1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64,
    6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16,
}  # fmt: skip
_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_SIZE_ARITHMETIC = {
    f"{function.__module__}.{function.__name__}": function
    for library, names in (
        (operator, "add sub mul floordiv truediv mod neg eq ne lt le gt ge and_ or_"),
        (torch, "sym_float sym_int sym_ite sym_max sym_min sym_not"),
        (math, "trunc"),
    )
    for function in (getattr(library, name) for name in names.split())
}
_CHOICES = ("aten.topk.", "aten.max.dim", "aten.sort.")
_CHECKS = ("_assert_", "sym_constrain_range")


class Exported(nn.Module):
    """Always in eval mode, whichever mode it was exported in."""

    def __init__(self, program: dict[str, Any], stored: Callable[[str], Tensor]) -> None:
        super().__init__()
        graph, signature = program["graph"], program["signature"]
        self._stored: list[str] = []
        images = []
        for kind, about in map(_tagged, signature["input_specs"]):
            if kind == "user_input":
                images.append(about["arg"]["as_tensor"]["name"])
            elif kind in ("parameter", "buffer", "tensor_constant"):
                self.register_buffer(f"tensor{len(self._stored)}", stored(about[f"{kind}_name"]))
                self._stored.append(about["arg"]["name"])
            elif kind != "constant_input":
                raise ValueError(f"it holds a {kind}")
        if len(images) != 1:
            raise ValueError(f"it takes {len(images)} tensors, and a classifier takes one")
        self._image = images[0]
        declared = graph["tensor_values"][self._image]
        self.shape = [size.get("as_int") for size in declared["sizes"]]
        self._takes_bytes = _DTYPES[declared["dtype"]] == torch.uint8
        if len(self.shape) != 4:
            raise ValueError(f"its input has {len(self.shape)} axes, not (N, C, H, W)")
        self._channels_last = is_channels_last(self.shape[1:])
        require_no_fixed_drops(graph)
        outputs = [
            each["user_output"] for each in signature["output_specs"] if "user_output" in each
        ]
        self._output = outputs[_logits_position(program)]["arg"]
        _require_all_classes(graph["nodes"], self._output, outputs)
        self.nodes = [
            {key: node[key] for key in ("target", "inputs", "outputs")}
            for node in graph["nodes"]
            if not any(check in node["target"] for check in _CHECKS)
        ]
        last_readers = {
            name: position for position, node in enumerate(self.nodes) for name in _names(node)
        } | dict.fromkeys(_names(self._output), -1)
        self._finished: dict[int, list[str]] = {}
        for name, position in last_readers.items():
            self._finished.setdefault(position, []).append(name)
        for node in self.nodes:
            _operation(node["target"])
        self._eval_arguments = list(map(eval_arguments, self.nodes))

    @property
    def may_use_batch_statistics(self) -> bool:
        return any(map(lacks_statistics, self.nodes))

    def forward(self, images: Tensor) -> Tensor:
        return in_batches_of(self.shape[0], self._run, images)

    def _run(self, images: Tensor) -> Tensor:
        values: dict[str, Any] = dict(zip(self._stored, self._buffers.values(), strict=True))
        values[self._image] = images.permute(0, 2, 3, 1) if self._channels_last else images
        for position, node in enumerate(self.nodes):
            args, kwargs, fixed = [], {}, self._eval_arguments[position]
            for given in node["inputs"]:
                value = fixed.get(given["name"], _value(given["arg"], values, images.device))
                if given["kind"] == 1:
                    args.append(value)
                else:
                    kwargs[given["name"]] = value
            _store(node["outputs"], _operation(node["target"])(*args, **kwargs), values)
            for name in self._finished.get(position, ()):
                values.pop(name, None)
        return scores_of(_value(self._output, values, images.device))


def from_pt2(spec: Spec) -> Loaded:
    path = Path(spec.source).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            network = _read(archive)
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}.") from None
    except (zipfile.BadZipFile, KeyError, IndexError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot use {path}: {first_line(error)}. Save it with torch.export.save of PyTorch "
            "2.9 or newer, or give the model as file.py:function."
        ) from error
    size = network.shape[1:3] if network._channels_last else network.shape[2:]
    return Loaded(
        network,
        tuple(size) if all(size) else None,
        std=[1 / 255] if network._takes_bytes else None,  # as floats, which have gradients
        files=[path],
        halves=halves_among(network.buffers()),
        takes_bytes=network._takes_bytes,
    )


def _read(archive: zipfile.ZipFile) -> Exported:
    root = archive.namelist()[0].partition("/")[0]
    model = json.loads(archive.read(f"{root}/models/model.json"))
    if model["schema_version"]["major"] != _SCHEMA:
        raise ValueError(f"its schema is version {model['schema_version']['major']}")
    places: dict[str, Any] = {}
    for kind in ("weights", "constants"):
        config = json.loads(archive.read(f"{root}/data/{kind}/model_{kind}_config.json"))["config"]
        places |= {name: (f"{root}/data/{kind}", about) for name, about in config.items()}

    def stored(name: str) -> Tensor:
        folder, about = places[name]
        if about["use_pickle"]:
            raise ValueError(f"{name} is a pickled object, whose code lpaa will not run")
        meta, content = about["tensor_meta"], archive.read(f"{folder}/{about['path_name']}")
        sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        if not content:
            return torch.zeros(sizes, dtype=_DTYPES[meta["dtype"]], device="cpu")
        flat = torch.frombuffer(bytearray(content), dtype=_DTYPES[meta["dtype"]])
        return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"]).clone()

    return Exported(model["graph_module"], stored)


def _logits_position(program: dict[str, Any]) -> int:
    tree = json.loads(program["module_call_graph"][0]["signature"]["out_spec"])[1]
    if "dict" not in (tree["type"] or "").lower():
        return 0
    if "logits" not in (keys := json.loads(tree["context"])):
        raise InputError(f"it returns {keys}, and none is 'logits'. Export it with that key")
    return sum(map(_count_leaves, tree["children_spec"][: keys.index("logits")]))


def _require_all_classes(nodes: list[Any], scores: Any, outputs: list[Any]) -> None:
    for node in nodes:
        made = _names(node["outputs"])
        is_a_choice = any(choice in node["target"] for choice in _CHOICES)
        if is_a_choice and made[:1] == _names(scores) and made[-1] in _names(outputs):
            raise InputError(
                "it gives its top scores and their classes. Export it with its logits first"
            )


def _count_leaves(tree: dict[str, Any]) -> int:
    return sum(map(_count_leaves, tree["children_spec"])) if tree["type"] else 1


@cache
def _operation(target: str) -> Callable[..., Any]:
    if target in _SIZE_ARITHMETIC:
        return _SIZE_ARITHMETIC[target]
    library, _, name = target.removeprefix("torch.ops.").partition(".")
    name, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops.aten, name, None), overload, None)
    # Of the operators with a kernel, `from_file` and `_print` reach outside their tensors.
    if library == "aten" and isinstance(found, torch._ops.OpOverload):
        has_kernel = torch._C._dispatch_has_kernel(found.name())
        if has_kernel and name not in ("from_file", "_print"):
            return found
    raise ValueError(f"it calls {target}, which is not a plain tensor operation")


def _tagged(union: dict[str, Any]) -> tuple[str, Any]:
    return next(iter(union.items()))


def _value(argument: dict[str, Any], values: dict[str, Any], device: torch.device) -> Any:
    kind, content = _tagged(argument)
    match kind:
        case "as_tensor":
            return values[content["name"]]
        case "as_name":
            return values[content]
        case "as_tensors":
            return [values[each["name"]] for each in content]
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _value(content, values, device)
        case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
            return [_value(each, values, device) for each in content]
        case "as_float":
            return float(content)  # infinities are text
        case "as_int" | "as_ints" | "as_floats" | "as_bool" | "as_bools" | "as_string":
            return content
        case "as_scalar_type":
            return _DTYPES[content]
        case "as_memory_format":
            return _FORMATS[content]
    return {"as_none": None, "as_device": device, "as_layout": torch.strided}[kind]


def _names(node: Any) -> list[str]:
    """Every value that a node reads or makes."""
    if isinstance(node, list):
        return [name for each in node for name in _names(each)]
    if not isinstance(node, dict):
        return []
    if len(node) == 1 and (name := node.get("name") or node.get("as_name")):
        return [name]
    return _names(list(node.values()))


def _store(outputs: list[dict[str, Any]], result: Any, values: dict[str, Any]) -> None:
    for output, value in zip(outputs, result if len(outputs) > 1 else [result], strict=False):
        values.update(
            zip(_names(output), value if "as_tensors" in output else [value], strict=False)
        )
