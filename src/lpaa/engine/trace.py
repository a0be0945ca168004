"""Record a function's ATen operations, backward pass included, as one flat graph.

`make_fx` does this job too, but takes seconds per model. This recorder works on real tensors
of one shape, and computes what depends on the weights alone as it goes.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from lpaa.engine.calls import tensors_in
from lpaa.engine.state import uncompiled
from lpaa.engine.surrogate import Unsupported

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


@dataclass
class Memory:
    """A block of memory, shared by a node and its views."""

    views: int = 0
    mutated: bool = False
    """Written to through a view. Its readers cannot be moved or merged."""


@dataclass
class Value:
    """What is known of a node's result. It is kept in `node.meta["value"]`."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    memory: Memory

    @property
    def inner_axis(self) -> int:
        """The one along which values lie closest. There must be several values."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1)
        return min(axes, key=self.strides.__getitem__)


def value_of(node: Node) -> Value:
    return node.meta["value"]


def trace(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Graph:
    """Constants stand in the nodes' arguments as plain tensors."""
    recorder = _Recorder()
    for position, tensor in enumerate(inputs):
        recorder.bind(tensor, recorder.graph.placeholder(f"input{position}"), Memory(views=1))
    with uncompiled(), _NoReading(recorder.varies), recorder:
        outputs = function(*inputs)
    recorder.graph.output(recorder.nodes_for(tuple(outputs)))
    return recorder.graph


class _NoReading(TorchFunctionMode):
    """These read or replace a tensor's values without an operation that the recorder would see."""

    def __init__(self, varies: Callable[[Any], bool]) -> None:
        super().__init__()
        self._varies = varies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        readers = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__
        if func in readers and self._varies(args[0]):
            raise Unsupported(f"the forward pass reads its data, through {func.__name__}")
        if func == _SET_DATA and any(map(self._varies, args)):
            raise Unsupported("the forward pass replaces a tensor's data")
        return func(*args, **(kwargs or {}))


@dataclass
class _Binding:
    """The node that holds a tensor's present contents. Aliases of the tensor share it."""

    node: Node


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self._bindings = WeakTensorKeyDictionary()
        self._unread: set[int] = set()
        """The addresses of constants that were computed here, and that no node has read yet."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """`trace` has switched it off already, and to skip it PyTorch would import it."""
        return False

    def bind(self, tensor: Tensor, node: Node, memory: Memory) -> None:
        node.meta["value"] = Value(tensor.shape, tensor.stride(), tensor.dtype, memory)
        node.meta["backward"] = torch._C._current_graph_task_id() != -1
        self._bindings.setdefault(tensor, _Binding(node)).node = node

    def nodes_for(self, arguments: Any) -> Any:
        return map_aggregate(
            arguments, lambda each: self._bindings[each].node if self.varies(each) else each
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        varying = [tensor for tensor in tensors if self.varies(tensor)]
        if _draws(func, args, kwargs):
            raise Unsupported(f"it draws random numbers, through {func}")
        is_constant = bool(tensors) and not varying
        addresses = set(map(_address, tensors))
        for each in _written(func, args, kwargs) if func._schema.is_mutable else ():
            if not (_address(each) in self._unread if is_constant else self.varies(each)):
                raise Unsupported(f"{func} writes to a weight or buffer")
        result = func(*args, **kwargs)
        if is_constant:
            self._unread |= set(map(_address, tensors_in(result))) - addresses
            return result
        self._unread -= addresses
        if func in _ALIASES:
            self._bindings[result] = self._bindings[args[0]]
        elif _steers_python(func, varying):
            raise Unsupported(f"the forward pass depends on its data, through {func}")
        else:
            self._record(func, args, kwargs, varying, result)
        return result

    def _record(
        self, func: Any, args: Any, kwargs: Any, varying: list[Tensor], result: Any
    ) -> None:
        if func is aten.as_strided_.default:  # changes no data, so it counts as a view
            func, memory = aten.as_strided.default, self._memory(result)
            node = self.graph.call_function(func, self.nodes_for(args), kwargs)
            del self._bindings[result]  # its aliases keep their strides
            memory.views += 1
            self.bind(result, node, memory)
            return
        if func._schema.is_mutable:
            written = _written(func, args, kwargs)
            if self._memory(written[0]).views == 0 and (pure := _pure_twin(func, args)):
                node = self.graph.call_function(pure, self.nodes_for(args), kwargs)
                self.bind(result, node, Memory())
                return
            for tensor in written:
                self._memory(tensor).mutated = True
        node = self.graph.call_function(func, self.nodes_for(args), self.nodes_for(kwargs))
        results = [(result, node)]
        if isinstance(result, tuple | list):
            results = [
                (each, self.graph.call_function(operator.getitem, (node, position)))
                for position, each in enumerate(result)
            ]
        for tensor, its_node in results:
            if isinstance(tensor, Tensor):
                base = next((each for each in varying if _overlap(each, tensor)), None)
                memory = Memory() if base is None else self._memory(base)
                memory.views += base is not None
                self.bind(tensor, its_node, memory)

    def varies(self, argument: Any) -> bool:
        return isinstance(argument, Tensor) and argument in self._bindings

    def _memory(self, tensor: Tensor) -> Memory:
        return value_of(self._bindings[tensor].node).memory


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _draws(func: Any, args: Any, kwargs: Any) -> bool:
    """A graph would draw anew, though the model may seed each call alike."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = _by_name(func, args, kwargs)
    return all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = _by_name(func, args, kwargs)
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _overlap(first: Tensor, second: Tensor) -> bool:
    return _address(first) == _address(second) != 0


def _pure_twin(func: Any, args: Any) -> Any:
    """`relu` for `relu_`, and so on, where the two give the same result."""
    name = func.overloadpacket.__name__
    twin = getattr(getattr(aten, name.removesuffix("_"), None), func._overloadname, None)
    if twin is None or twin._schema.is_mutable:
        return None
    if torch.Tag.pointwise not in twin.tags and twin is not aten.hardswish.default:  # untagged
        return None
    return twin if len({tensor.dtype for tensor in tensors_in(args)}) == 1 else None


def _steers_python(func: Any, varying: list[Tensor]) -> bool:
    if func is aten.index.Tensor:
        return any(tensor.dtype == torch.bool for tensor in varying)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})
