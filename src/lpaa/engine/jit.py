"""Loops over tensors, written in Python and compiled by LLVM for this CPU.

A `@kernel` runs once, on stand-ins that record its arithmetic and loops. That takes milliseconds
and no C++ compiler, where `torch.compile` and Numba take seconds. Nothing checks a kernel's
bounds, so its caller answers for sizes and strides.
"""

import ctypes
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

LANES = 32
LEVELS = range(LANES.bit_length() - 1)
FLOATS = (torch.float32, torch.bfloat16)
_QUARTER = LANES // 4

_INDEX, _WORD = ir.IntType(64), ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_WORD, LANES)
_STORED = {torch.float32: _WORD, torch.bfloat16: ir.IntType(16), torch.uint8: ir.IntType(8)}
# Adding this to a float rounds it, and leaves the integer in its lowest bits.
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Vector:
    """`LANES` floats."""

    code: ir.IRBuilder
    value: ir.Value

    def like(self, other: "Vector | float") -> "Vector":
        return other if isinstance(other, Vector) else Vector(self.code, _FLOATS(float(other)))

    def _arithmetic(self, name: str, other: "Vector | float", swapped: bool = False) -> "Vector":
        operands = [self.value, self.like(other).value][:: -1 if swapped else 1]
        return Vector(self.code, getattr(self.code, name)(*operands, flags=["contract"]))

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul")
    __sub__ = partialmethod(_arithmetic, "fsub")
    __rsub__ = partialmethod(_arithmetic, "fsub", swapped=True)
    __truediv__ = partialmethod(_arithmetic, "fdiv")
    __rtruediv__ = partialmethod(_arithmetic, "fdiv", swapped=True)

    def __neg__(self) -> "Vector":
        return Vector(self.code, self.code.fneg(self.value))

    def __abs__(self) -> "Vector":
        return Vector(self.code, _intrinsic(self.code, "fabs", _FLOATS, self.value))

    def sqrt(self) -> "Vector":
        return Vector(self.code, _intrinsic(self.code, "sqrt", _FLOATS, self.value))

    def choose(
        self, relation: str, other: "Vector | float", yes: "Vector | float", no: "Vector | float"
    ) -> "Vector":
        """`yes` where self is in this relation to `other`, which NaN never is."""
        holds = self.code.fcmp_ordered(relation, self.value, self.like(other).value)
        return Vector(self.code, self.code.select(holds, self.like(yes).value, self.like(no).value))

    def at_least(self, other: "Vector | float") -> "Vector":
        return self.choose("<", other, other, self)

    def at_most(self, other: "Vector | float") -> "Vector":
        return self.choose(">", other, other, self)

    def by_bits_at_least(self, other: "Vector") -> "Vector":
        """The greater, if either is not negative. A positive NaN wins from both sides."""
        greater = _intrinsic(self.code, "smax", _WORDS, self.bits, other.bits)
        return Vector(self.code, self.code.bitcast(greater, _FLOATS))

    def rounded(self) -> "Vector":
        return self + _ROUNDER - _ROUNDER

    def as_index(self) -> "Index":
        """The first lane's whole number."""
        first = self.code.extract_element(self.value, _WORD(0))
        return Index(self.code, self.code.fptosi(first, _INDEX))

    def power_of_two(self) -> "Vector":
        """2 to these whole numbers, from -126 to 127."""
        exponent = self.code.shl((self + (_ROUNDER + 127)).bits, _WORDS(23))
        return Vector(self.code, self.code.bitcast(exponent, _FLOATS))

    @property
    def bits(self) -> ir.Value:
        return self.code.bitcast(self.value, _WORDS)

    def by_lane(self, numbers: Sequence[float]) -> "Vector":
        """A constant, with each lane's own number."""
        return Vector(self.code, _FLOATS([float(number) for number in numbers]))

    def swapped(self, level: int) -> "Vector":
        """Lanes whose numbers differ in this bit change places."""
        return Vector(self.code, self._picked([lane ^ 1 << level for lane in range(LANES)]))

    def interleaved(self) -> "Vector":
        """A lane from each quarter in turn."""
        order = [lane for first in range(_QUARTER) for lane in range(first, LANES, _QUARTER)]
        return Vector(self.code, self._picked(order))

    def sums_and_differences(self, level: int) -> "Vector":
        """Of lanes whose numbers differ in this bit. The sums come first."""
        lanes, code = range(LANES), self.code
        pair = [self._picked([each for each in lanes if each >> level & 1 == on]) for on in (0, 1)]
        halves = code.fadd(*pair), code.fsub(*pair)
        return Vector(code, code.shuffle_vector(*halves, _WORDS(list(lanes))))

    def _picked(self, lanes: Sequence[int]) -> ir.Value:
        order = ir.VectorType(_WORD, len(lanes))(list(lanes))
        return self.code.shuffle_vector(self.value, self.value, order)


Join = Callable[[Vector, Vector], Vector]


@dataclass(frozen=True)
class Lanes:
    """A vector's place in a row. The mask leaves out what is past the row's end."""

    start: "Index"
    mask: ir.Value | None = None
    count: "Index | None" = None
    """Of the lanes that the mask keeps."""


class Total:
    """A sum, or another join, of vectors that come from any number of loops."""

    def __init__(self, code: ir.IRBuilder, join: Join, start: float = 0.0) -> None:
        self._code, self._join, self._start = code, join, _FLOATS(start)
        with code.goto_block(code.function.entry_basic_block):
            self._slot = code.alloca(_FLOATS)
        code.store(self._start, self._slot)

    def take(self, term: Vector, at: Lanes) -> None:
        code = self._code
        if at.mask is not None:
            term = Vector(code, code.select(at.mask, term.value, self._start))
        code.store(self._join(self.so_far(), term).value, self._slot)

    def so_far(self) -> Vector:
        return Vector(self._code, self._code.load(self._slot))

    def of_all_lanes(self) -> Vector:
        total = self.so_far()
        for level in reversed(LEVELS):  # whole registers first, which leaves one to shuffle
            total = self._join(total, total.swapped(level))
        return total


@dataclass(frozen=True)
class Index:
    """A whole number. `for i in n` is a loop from 0 to n - 1."""

    code: ir.IRBuilder
    value: ir.Value
    fills_vectors: bool = False
    """Whether it is known to be a multiple of `LANES`."""

    def constant(self, number: int) -> "Index":
        return Index(self.code, _INDEX(number))

    def is_within(self, size: "Index") -> "Index":
        """1 from 0 to size - 1, and else 0."""
        holds = self.code.icmp_unsigned("<", self.value, size.value)
        return Index(self.code, self.code.zext(holds, _INDEX))

    def within(self, size: "Index") -> "Index":
        """The nearest number from 0 to size - 1."""
        value = self.value
        for relation, bound in (("<", _INDEX(0)), (">", (size - 1).value)):
            value = self.code.select(self.code.icmp_signed(relation, value, bound), bound, value)
        return Index(self.code, value)

    def _arithmetic(self, name: str, other: "Index | int") -> "Index":
        fills = name == "mul" and (self.fills_vectors or getattr(other, "fills_vectors", False))
        return Index(self.code, getattr(self.code, name)(self.value, _index(other)), fills)

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul")
    __sub__ = partialmethod(_arithmetic, "sub")
    __floordiv__ = partialmethod(_arithmetic, "udiv")
    __rshift__ = partialmethod(_arithmetic, "ashr")
    __and__ = partialmethod(_arithmetic, "and_")
    __xor__ = partialmethod(_arithmetic, "xor")

    def __iter__(self) -> Iterator["Index"]:
        code, before = self.code, self.code.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        counter = code.phi(_INDEX)
        counter.add_incoming(_INDEX(0), before)
        code.cbranch(code.icmp_signed("<", counter, self.value), body, after)
        code.position_at_end(body)
        yield Index(code, counter)
        counter.add_incoming(code.add(counter, _INDEX(1)), code.block)
        code.branch(test)
        code.position_at_end(after)

    def tiles(self, side: int) -> Iterator[tuple["Index", "Index", "Index"]]:
        """Each tile's number, their count, and its start. The last overlaps its neighbour."""
        count = self.tile_count(side)
        for number in count:
            yield number, count, self.tile_start(number, side)

    def tile_count(self, side: int) -> "Index":
        return (self + (side - 1)) // side

    def tile_start(self, number: "Index", side: int) -> "Index":
        return (number * side).within(self - (side - 1))

    def lanes(self) -> Iterator[Lanes]:
        """A loop over a row of this length, a vector at a time."""
        whole = self // LANES
        for block in whole:
            yield Lanes(block * LANES)
        if self.fills_vectors:
            return
        code, count = self.code, self - whole * LANES
        rest = code.trunc(count.value, _WORD)
        with code.if_then(code.icmp_signed(">", rest, _WORD(0))):
            mask = code.icmp_signed("<", _WORDS(list(range(LANES))), _spread(code, rest))
            yield Lanes(whole * LANES, mask, count)

    def fold(
        self, term: Callable[[Lanes], Vector], join: Join = operator.add, start: float = 0.0
    ) -> Vector:
        """The sum, or another join, of a row's terms, in every lane."""
        return self.folds(1, lambda at: [term(at)], join, start)[0]

    def folds(
        self,
        count: int,
        terms: Callable[[Lanes], Sequence[Vector]],
        join: Join = operator.add,
        start: float = 0.0,
    ) -> list[Vector]:
        """Several in one pass."""
        totals = [Total(self.code, join, start) for _ in range(count)]
        for at in self.lanes():
            for total, term in zip(totals, terms(at), strict=True):
                total.take(term, at)
        return [total.of_all_lanes() for total in totals]

    def as_float(self) -> Vector:
        return Vector(self.code, _spread(self.code, self.code.sitofp(self.value, ir.FloatType())))


@dataclass(frozen=True)
class Pointer:
    """A place in a tensor. `p[lanes]` is a vector, and `p[index]` one number in every lane."""

    code: ir.IRBuilder
    address: ir.Value
    dtype: torch.dtype

    def __add__(self, offset: Index | int) -> "Pointer":
        moved = self.code.gep(self.address, [_index(offset)], source_etype=_STORED[self.dtype])
        return Pointer(self.code, moved, self.dtype)

    def __getitem__(self, at: Lanes | Index | int) -> Vector:
        code, item = self.code, _STORED[self.dtype]
        items = ir.VectorType(item, LANES)
        if not isinstance(at, Lanes):
            bits = _spread(code, code.load((self + at).address, typ=item))
        elif at.mask is None:
            bits = code.load((self + at.start).address, typ=items, align=1)
        else:
            address = (self + at.start).address
            bits = _intrinsic(code, "masked.load", items, address, _WORD(1), at.mask, items(None))
        if self.dtype == torch.bfloat16:  # the top half of a float32
            bits = code.shl(code.zext(bits, _WORDS), _WORDS(16))
        return Vector(code, code.bitcast(bits, _FLOATS))

    def __setitem__(self, at: Lanes | Index | int, vector: Vector) -> None:
        """Rounds to the nearest, with ties to even. Bytes must be in range."""
        code = self.code
        bits = (vector + _ROUNDER if self.dtype == torch.uint8 else vector).bits
        if self.dtype == torch.bfloat16:
            is_odd = code.and_(code.lshr(bits, _WORDS(16)), _WORDS(1))
            bits = code.lshr(code.add(code.add(bits, is_odd), _WORDS(0x7FFF)), _WORDS(16))
        bits = code.trunc(bits, ir.VectorType(_STORED[self.dtype], LANES))
        if not isinstance(at, Lanes):
            code.store(code.extract_element(bits, _WORD(0)), (self + at).address)
        elif at.count is None:
            code.store(bits, (self + at.start).address, align=1)
        elif _has_avx512():
            address = (self + at.start).address
            _intrinsic(code, "masked.store", ir.VoidType(), bits, address, _WORD(1), at.mask)
        else:
            (self + at.start)._store_first(at.count, bits)

    def _store_first(self, count: Index, bits: ir.Value) -> None:
        """A piece for each bit of the count. AVX2's masked stores are slow, and lack bytes."""
        code = self.code
        with code.goto_block(code.function.entry_basic_block):
            slot = code.alloca(bits.type)
        code.store(bits, slot)
        whole = Pointer(code, code.bitcast(slot, ir.PointerType()), self.dtype)
        for size in (1 << level for level in LEVELS):
            with code.if_then(code.icmp_signed(">", (count & size).value, _INDEX(0))):
                done, piece = count & -2 * size, ir.VectorType(bits.type.element, size)
                values = code.load((whole + done).address, typ=piece, align=1)
                code.store(values, (self + done).address, align=1)

    def prefetch(self) -> None:
        """Start to bring this place into the cache. It may lie outside the tensor."""
        arguments = self.address, _WORD(0), _WORD(3), _WORD(1)  # to read, to keep, as data
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        function = self.code.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        self.code.call(function, arguments)

    def interleave_bytes(self, at: Lanes, vector: Vector, zero: Vector) -> None:
        """`self[at] = (vector + zero).interleaved()` for a whole vector, with no lane moved."""
        code, words = self.code, ir.VectorType(_WORD, _QUARTER)
        rounded = vector + (zero + 2**23)  # has bits in its lowest byte and its highest alone
        first, *others = (
            code.bitcast(rounded._picked(range(start, start + _QUARTER)), words)
            for start in range(0, LANES, _QUARTER)
        )
        packed = code.and_(first, words(255))
        for place, quarter in enumerate(others, 1):
            packed = code.or_(packed, code.shl(quarter, words(8 * place)))
        code.store(packed, (self + at.start).address, align=1)


@dataclass(frozen=True)
class Integers:
    """A tensor of int64, one number at a time."""

    code: ir.IRBuilder
    address: ir.Value

    def _place(self, at: Index) -> ir.Value:
        return self.code.gep(self.address, [at.value], source_etype=_INDEX)

    def __getitem__(self, at: Index) -> Index:
        return Index(self.code, self.code.load(self._place(at), typ=_INDEX))

    def __setitem__(self, at: Index, number: Index) -> None:
        self.code.store(number.value, self._place(at))


def _index(number: Index | int) -> ir.Value:
    return number.value if isinstance(number, Index) else _INDEX(number)


def _spread(code: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = code.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _WORD(0))
    return code.shuffle_vector(first, first, _WORDS(0))


def _intrinsic(code: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    items = next(each for each in (result, *signature.args) if isinstance(each, ir.VectorType))
    name = f"llvm.{name}.v{LANES}{items.element.intrinsic_name}" + ".p0" * ("masked" in name)
    return code.call(code.module.declare_intrinsic(name, fnty=signature), arguments)


class _Multiple(int):
    """Of `LANES`."""


def row_length(length: int) -> int:
    """As a kernel's argument, it spares compiling the partial vectors that such a row never has."""
    return length if length % LANES else _Multiple(length)


_compiling = threading.Lock()


class kernel:
    """Tensors reach the function as `Pointer`s and ints as `Index`es. All else is compiled in."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> None:
        self._ready(arguments)()

    def given(self, *settings: Any) -> Callable[..., None]:
        """A quicker call, which takes the remaining tensors. Their dtypes must never change."""
        ready = None

        def call(*tensors: Tensor) -> None:
            nonlocal ready
            ready = ready or self._ready(settings, *[each.dtype for each in tensors])
            ready(*map(Tensor.data_ptr, tensors))

        return call

    def _ready(self, arguments: Sequence[Any], *later: torch.dtype) -> Callable[..., None]:
        kinds: list[Any] = []
        values = []
        for each in arguments:
            if type(each) in (int, _Multiple):
                kinds.append(type(each))
                values.append(each)
            elif isinstance(each, Tensor):
                kinds.append(each.dtype)
                values.append(each.data_ptr())
            else:
                kinds.append(each)
        if (compiled := self._variants.get(key := (*kinds, *later))) is None:
            with _compiling:
                if key not in self._variants:
                    self._variants[key] = _compiled(self._function, key, len(values) + len(later))
            compiled = self._variants[key]
        return partial(compiled, *values)


def row_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """The caller gives a number of rows first, and the function gets each row's number."""

    def loop(rows: Index, *arguments: Any) -> None:
        for row in rows:
            function(row, *arguments)

    return kernel(loop)


def _compiled(function: Callable[..., None], kinds: tuple[Any, ...], count: int) -> Any:
    module = ir.Module()
    body = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INDEX] * count), "kernel")
    code, values = ir.IRBuilder(body.append_basic_block()), iter(body.args)

    def stand_in(kind: Any) -> Any:
        if isinstance(kind, torch.dtype):
            address = code.inttoptr(next(values), ir.PointerType())
            return Integers(code, address) if kind == torch.int64 else Pointer(code, address, kind)
        return Index(code, next(values), kind is _Multiple) if kind in (int, _Multiple) else kind

    function(*map(stand_in, kinds))
    code.ret_void()

    context = binding.create_context()
    machine, parsed = _this_cpu(), binding.parse_assembly(str(module), context)
    context.detach()  # the garbage collector could free it before the engine, which crashes
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # keeps a fold's total in registers
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)
    compiled: Any = signature(engine.get_function_address("kernel"))
    compiled.engine = engine  # owns the machine code
    return compiled


def _has_avx512() -> bool:
    """By PyTorch's word, so that `ATEN_CPU_CAPABILITY` holds both to the same vectors."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _this_cpu() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple()
    return target.create_target_machine(cpu=f"x86-64-v{4 if _has_avx512() else 3}", jit=True)
