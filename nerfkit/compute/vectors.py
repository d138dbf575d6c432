"""Vector code for Numba kernels, written as Python expressions that emit LLVM IR.

A function under `@emitted` runs once, while its caller compiles, so its own loops unroll and its lists
become registers. The vectors are generic: LLVM lowers them to AVX-512, AVX2 or NEON.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from nerfkit.compute.structs import StructType, load_word, words_in

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
NATIVE = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
"""Floats in one of this CPU's registers."""
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
HAS_INT16 = "+avx2" in _FEATURES
"""Whether one instruction multiplies pairs of int16 and adds them, which is up to twice as fast as float32."""
# For each count of lanes: the feature and the instruction that do so, and likewise those that permute the lanes.
_DOTS = {
    16: ("+avx512bw", "avx512.pmaddw.d.512"),
    8: ("+avx2", "avx2.pmadd.wd"),
    4: ("+sse2", "sse2.pmadd.wd"),
}
_PERMUTES = {16: ("+avx512f", "avx512.permvar.sf.512"), 8: ("+avx2", "avx2.permps")}

FLOAT, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_ROUNDER = 1.5 * 2**23


def _bits_in(element: Any) -> int:
    return 32 if element == FLOAT else element.width


def _instruction(choices: dict[int, tuple[str, str]], lanes: int) -> str | None:
    feature, name = choices.get(lanes, ("", ""))
    return f"x86.{name}" if name and feature in _FEATURES else None


def _operator(on_floats: str, on_integers: str, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = self.paired(other)[:: -1 if swapped else 1]
        if self.is_float:
            return self.new(getattr(self.builder, on_floats)(a, b, flags=("contract",)))
        return self.new(getattr(self.builder, on_integers)(a, b))

    return apply


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare(symbol, *self.paired(other)))

    return apply


class Value:
    """A float32 or an int64, or a vector of float32, int32 or booleans. `>>`, `//` and `%` are unsigned."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        self.lanes = raw.type.count if isinstance(raw.type, ir.VectorType) else 0
        self.is_float = (raw.type.element if self.lanes else raw.type) == FLOAT

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __gt__ = _comparison("<"), _comparison(">")

    def __neg__(self) -> "Value":
        return self.new(self.builder.fneg(self.raw))

    def __invert__(self) -> "Value":
        return self.new(self.builder.not_(self.raw))

    def new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def __getitem__(self, lane: "int | Value") -> "Value":
        raw = self.builder.extract_element(self.raw, lane.raw if isinstance(lane, Value) else I32(lane))
        return self.new(raw if self.is_float else self.builder.sext(raw, I64))

    def paired(self, other: Any) -> tuple[Any, Any]:
        """Return both as IR of one type. A number or a scalar is broadcast over the other's lanes."""
        if not isinstance(other, Value):
            number = float(other) if self.is_float else other
            return self.raw, ir.Constant(self.raw.type, [number] * self.lanes if self.lanes else number)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes).raw, other.broadcast(lanes).raw

    def broadcast(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        scalar = self.raw if self.is_float else self.builder.trunc(self.raw, I32)
        first = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
        return self.new(self.builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None)))

    def viewed(self, element: Any) -> "Value":
        """Return a vector's bits as a vector of FLOAT, I32 or I16."""
        size = self.lanes * _bits_in(self.raw.type.element)
        return self.new(self.builder.bitcast(self.raw, ir.VectorType(element, size // _bits_in(element))))

    def shuffled(self, order: Iterable[int], other: "Value | None" = None) -> "Value":
        """Return these lanes of a vector. Those of `other` are numbered after its own."""
        lanes = list(order)
        mask = ir.VectorType(I32, len(lanes))(lanes)
        return self.new(self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def permuted(self, order: "Value") -> "Value":
        """Return the lanes of a vector that a vector of int32 names. Lanes of 32 bits are returned as floats."""
        if self.raw.type.element == I16:
            narrow = self.new(self.builder.trunc(order.raw, self.raw.type))
            if self.lanes == 32 and "+avx512bw" in _FEATURES:
                return self._call("x86.avx512.permvar.hi.512", narrow)
        elif name := _instruction(_PERMUTES, self.lanes):
            return self.viewed(FLOAT)._call(name, order)
        source = result = (self if self.raw.type.element == I16 else self.viewed(FLOAT)).raw
        for lane in range(self.lanes):
            result = self.builder.insert_element(
                result, self.builder.extract_element(source, order[lane].raw), I32(lane)
            )
        return self.new(result)

    def with_lane(self, lane: int, scalar: "Value") -> "Value":
        raw = scalar.raw if self.is_float else self.builder.trunc(scalar.raw, I32)
        return self.new(self.builder.insert_element(self.raw, raw, I32(lane)))

    def to_bfloat16(self) -> "Value":
        """Round a vector of floats to bfloat16, and return the int32 that hold them in pairs."""
        return (self.viewed(I32) + 0x8000).viewed(I16).shuffled(range(1, 2 * self.lanes, 2)).viewed(I32)

    def from_bfloat16(self) -> "Value":
        """Undo `to_bfloat16`."""
        halves = self.viewed(I16)
        widened = self.builder.zext(halves.raw, ir.VectorType(I32, halves.lanes))
        return (self.new(widened) << 16).viewed(FLOAT)

    def plus_product(self, a: "Value", b: "Value") -> "Value":
        """Return `self + a * b`. If the factors are pairs of bfloat16, both of a lane's products are added."""
        a, b = a.broadcast(self.lanes), b.broadcast(self.lanes)
        if a.is_float:
            return a * b + self
        if not (HAS_BFLOAT16 and self.lanes == 16):
            low, high = (a << 16, b << 16), (a & -0x10000, b & -0x10000)
            return sum((x.viewed(FLOAT) * y.viewed(FLOAT) for x, y in (low, high)), self)
        return self._call("x86.avx512bf16.dpbf16ps.512", a, b)

    def to_int16(self, other: "Value") -> "Value":
        """Round two vectors of floats that are within ±32767, and return each lane's pair in one int32."""
        low, high = ((each + _ROUNDER).viewed(I32) for each in (self, other))
        return low & 0xFFFF | high << 16

    def plus_dot(self, a: "Value", b: "Value") -> "Value":
        """Return these int32 plus both products of each lane's pairs of int16. With VNNI it is one instruction."""
        a, b = (each.broadcast(self.lanes).viewed(I16) for each in (a, b))
        if name := _instruction(_DOTS, self.lanes):
            return self + a._call(name, b, result=self.raw.type)
        a, b = (self.new(self.builder.sext(each.raw, ir.VectorType(I32, each.lanes))) for each in (a, b))
        return sum(((a * b).shuffled(range(half, a.lanes, 2)) for half in (0, 1)), self)

    def choose(self, yes: Any, no: Any) -> "Value":
        """Return `yes` where this condition holds, else `no`. One of them may be a number."""
        a, b = yes.paired(no) if isinstance(yes, Value) else no.paired(yes)[::-1]
        return self.new(self.builder.select(self.raw, a, b))

    def at_least(self, bound: Any) -> "Value":
        """Clamp from below. A NaN stays a NaN, here and in `at_most`, so that it is noticed."""
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Any) -> "Value":
        return (self > bound).choose(bound, self)

    def floor(self) -> "Value":
        return self._call(f"floor.v{self.lanes}f32")

    def sqrt(self) -> "Value":
        return self._call(f"sqrt.v{self.lanes}f32" if self.lanes else "sqrt.f32")

    def lowest_bit(self) -> "Value":
        """Return the index of the lowest bit that is set, of a scalar or of each lane. A lane's bit 31 may not be."""
        if self.lanes:
            return ((self & 0 - self).floats().viewed(I32) >> 23) - 127
        return self.new(self.builder.cttz(self.raw, ir.IntType(1)(0)))

    def sum(self) -> "Value":
        """Return the sum of a vector's lanes."""
        total = self
        for apart in (self.lanes >> shift for shift in range(1, self.lanes.bit_length())):
            total = total + total.shuffled(lane ^ apart for lane in range(self.lanes))
        return total[0]

    def over_root(self, square: "Value") -> "Value":
        """Return `self / sqrt(square)`, from the CPU's estimate and a Newton step where that is quicker."""
        root = square._call(f"sqrt.v{self.lanes}f32", fastmath=("fast",))
        return self.new(self.builder.fdiv(self.raw, root.raw, flags=("fast",)))

    def exp(self) -> "Value":
        """Return a vector's exponential, to about 1e-6."""
        octaves = self.at_least(-80).at_most(80) * math.log2(math.e)
        whole = (octaves + 0.5).floor()
        rest = (octaves - whole) * math.log(2)
        series = rest * (1 / 720) + 1 / 120
        for coefficient in (1 / 24, 1 / 6, 1 / 2, 1, 1):
            series = series * rest + coefficient
        return series * ((whole.integers() + 127) << 23).viewed(FLOAT)

    def quick_exp2(self) -> "Value":
        """Return 2 to the power of a vector, to 1e-4. Outside -126 to 126 the result means nothing."""
        # Adding this rounds to an integer, which is left in the lowest bits.
        rounded = self + _ROUNDER
        rest = self - (rounded - _ROUNDER)
        series = ((rest * 0.0550090 + 0.2422110) * rest + 0.6932829) * rest + 1
        return (series.viewed(I32) + (rounded.viewed(I32) << 23)).viewed(FLOAT)

    def log(self) -> "Value":
        """Return the logarithm of a vector of positive numbers, to about 1e-6."""
        octaves = ((self * math.sqrt(2)).viewed(I32) >> 23) - 127
        mantissa = (self.viewed(I32) - (octaves << 23)).viewed(FLOAT)
        ratio = (mantissa - 1) / (mantissa + 1)
        square = ratio * ratio
        series = ((square * (2 / 7) + 2 / 5) * square + 2 / 3) * square + 2
        return series * ratio + octaves.floats() * math.log(2)

    def integers(self) -> "Value":
        """Round towards zero. What does not fit becomes some integer, and is never undefined."""
        kind = ir.VectorType(I32, self.lanes) if self.lanes else I64
        converted = self.builder.fptosi(self.raw, kind)
        frozen = ir.instructions.Instruction(self.builder.block, kind, "freeze", [converted])
        frozen.descr = lambda text: text.append(f"freeze {kind} {converted.get_reference()}\n")
        self.builder._insert(frozen)
        return self.new(frozen)

    def floats(self) -> "Value":
        return self.new(
            self.builder.sitofp(self.raw, ir.VectorType(FLOAT, self.lanes) if self.lanes else FLOAT)
        )

    def bits(self) -> "Value":
        """Return a vector of booleans as an integer, with lane 0 lowest."""
        return self.new(self.builder.zext(self.builder.bitcast(self.raw, ir.IntType(self.lanes)), I64))

    def low_bytes(self) -> "Value":
        """Return the low bytes of eight int32 as one integer, with lane 0 lowest."""
        narrowed = self.builder.trunc(self.raw, ir.VectorType(ir.IntType(8), 8))
        return self.new(self.builder.bitcast(narrowed, I64))

    def _call(
        self, name: str, *others: "Value", fastmath: tuple[str, ...] = (), result: Any = None
    ) -> "Value":
        """Call an LLVM intrinsic whose first argument is this value. By default its result has the same type."""
        arguments = [each.raw for each in (self, *others)]
        signature = ir.FunctionType(result or self.raw.type, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.new(self.builder.call(function, arguments, fastmath=fastmath))


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Turn 2^n columns into rows. The vectors that are returned hold the rows one after another."""
    lanes = vectors[0].lanes
    half = len(vectors) // 2
    zipped = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    starts = 0, lanes // 2
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffled((lane + start for lane in zipped), b) for a, b in pairs for start in starts]
    return list(vectors)


def columns_of(rows: "Memory", width: int) -> list[Value]:
    """Return the columns of a [NATIVE, width] matrix, whose width is a power of two. This undoes `transposed`."""
    vectors = [rows.vector(part * NATIVE, NATIVE) for part in range(width)]
    for _ in range(width.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.shuffled(range(start, 2 * NATIVE, 2), b) for start in (0, 1) for a, b in pairs]
    return vectors


def lane_sums(vectors: Sequence[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`. Any lanes that are left over repeat some of those."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [a.shuffled(evens, b) + a.shuffled(odds, b) for a, b in pairs]
    return vectors[0]


class Memory:
    """A contiguous array, indexed flat. Storing a vector writes all its lanes."""

    def __init__(self, builder: Any, pointer: Any, element: Any, shape: Sequence[Value] = ()) -> None:
        self.builder = builder
        self.pointer = pointer
        self.element = element
        self.shape = shape  # of a struct's array

    def __add__(self, offset: Any) -> "Memory":
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        return Memory(self.builder, self.builder.gep(self.pointer, [index]), self.element)

    def __getitem__(self, index: Any) -> Value:
        raw = self.builder.load((self + index).pointer)
        return Value(self.builder, raw if self.element == FLOAT else self.builder.sext(raw, I64))

    def __setitem__(self, index: Any, value: Value) -> None:
        raw = value.raw if value.lanes or value.is_float else self.builder.trunc(value.raw, self.element)
        self.builder.store(
            raw, (self + index).viewed(raw.type).pointer, align=min(4, _bits_in(self.element) // 8)
        )

    def viewed(self, element: Any) -> "Memory":
        return Memory(self.builder, self.builder.bitcast(self.pointer, element.as_pointer()), element)

    def vector(self, index: Any, lanes: int) -> Value:
        pointer = (self + index).viewed(ir.VectorType(self.element, lanes)).pointer
        return Value(self.builder, self.builder.load(pointer, align=min(4, _bits_in(self.element) // 8)))

    def gather(self, indices: Value) -> Value:
        builder = self.builder
        found = ir.VectorType(self.element, indices.lanes)(ir.Undefined)
        for lane in map(I32, range(indices.lanes)):
            index = builder.zext(builder.extract_element(indices.raw, lane), I64)
            found = builder.insert_element(found, builder.load(builder.gep(self.pointer, [index])), lane)
        return Value(builder, found)

    def prefetch(self, index: Any) -> None:
        """Start moving a cache line into the L2."""
        pointer = (self + index).viewed(ir.IntType(8)).pointer
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        hint = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(hint, [pointer, I32(0), I32(2), I32(1)])


class Packet:
    """NATIVE adjacent columns of a matrix, each of whose rows is read and written as a vector."""

    def __init__(self, memory: Memory, stride: Value | int = NATIVE) -> None:
        self.memory = memory
        self.stride = stride

    def __add__(self, rows: Any) -> "Packet":
        return Packet(self.memory + rows * self.stride, self.stride)

    def __getitem__(self, row: Any) -> Value:
        return self.memory.vector(row * self.stride, NATIVE)

    def __setitem__(self, row: Any, value: Value) -> None:
        self.memory[row * self.stride] = value.broadcast(NATIVE)

    def integers(self, row: Any) -> Value:
        """Return a row's bits as int32."""
        return self[row].viewed(I32)

    def rows(self, first: int, count: int = 3) -> list[Value]:
        return [self[first + row] for row in range(count)]

    def set_rows(self, first: int, values: Iterable[Value]) -> None:
        for row, value in enumerate(values, first):
            self[row] = value


class Variable:
    """A value that changes inside a loop."""

    def __init__(self, start: Value) -> None:
        self._builder = start.builder
        self._slot = cgutils.alloca_once_value(start.builder, start.raw)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Code:
    """The function that is being emitted."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def floats(self, values: Sequence[float]) -> Value:
        return Value(self.builder, ir.VectorType(FLOAT, len(values))([float(value) for value in values]))

    def lanes(self, count: int = NATIVE) -> Value:
        """Return the int32 from 0 to `count` - 1."""
        return Value(self.builder, ir.VectorType(I32, count)(list(range(count))))

    def compaction(self, is_kept: Value) -> tuple[Value, Value]:
        """Return the order, for `permuted`, that moves the kept lanes to the front, and their count."""
        lanes, bits = self.lanes(is_kept.lanes), is_kept.bits()
        count = bits.new(self.builder.ctpop(bits.raw))
        if lanes.lanes == 16 and "+avx512f" in _FEATURES:
            return lanes._call("x86.avx512.mask.compress.v16i32", lanes, is_kept), count
        slot = cgutils.alloca_once_value(self.builder, lanes.raw)
        order = Memory(self.builder, slot, lanes.raw.type).viewed(I32)
        end = bits * 0
        for lane in range(lanes.lanes):
            order[end] = lanes[lane]
            end = end + (bits >> lane & 1)
        return order.vector(0, lanes.lanes), count

    def keep_order(self) -> None:
        """Keep LLVM from moving loads above this point, where they would take registers. It costs no instruction."""
        self.builder.fence("acq_rel", "singlethread")

    @contextlib.contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Value]:
        """Emit a loop that LLVM may not unroll, since that would spill accumulators."""
        bounds = I64(0), stop.raw if isinstance(stop, Value) else I64(stop), I64(step)
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self.builder, index)
            latch = self.builder.block
        module = latch.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        # LLVM identifies a loop by a node that lists itself first, which llvmlite cannot make directly.
        node = ir.values.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, hint)
        latch.terminator.set_metadata("llvm.loop", node)

    @contextlib.contextmanager
    def each_bit(self, bits: Value) -> Iterator[Value]:
        """Emit a loop over the indices of the bits that are set, of which there must be at least one."""
        builder = self.builder
        left = Variable(bits)
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        bits = left.get()
        yield bits.new(builder.cttz(bits.raw, ir.IntType(1)(1)))
        left.set(bits := bits & (bits - 1))
        builder.cbranch(builder.icmp_signed("!=", bits.raw, I64(0)), body, after)
        builder.position_at_end(after)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[object]:
        """Emit a block that runs only if a scalar condition holds."""
        return self.builder.if_then(condition.raw)


def emitted(emit: Callable[..., Any]) -> Any:
    """Make `emit(code, ...)` callable, without `code`, from a kernel.

    Arrays arrive as Memory and numbers as Values, in structs and tuples too.
    If it is annotated to return a Value, that is an int64.
    """
    declared = inspect.signature(emit)
    result = types.int64 if declared.return_annotation is Value else types.void

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def wrap(kind: Any, value: Any) -> Any:
            if isinstance(kind, StructType):
                return _Fields(context, builder, kind, value)
            if isinstance(kind, types.NoneType):
                return None
            if isinstance(kind, types.BaseTuple):
                make = kind.instance_class._make if isinstance(kind, types.BaseNamedTuple) else tuple
                return make(map(wrap, kind, cgutils.unpack_tuple(builder, value)))
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                return Memory(builder, data, context.get_data_type(kind.dtype))
            return Value(builder, builder.fptrunc(value, FLOAT) if kind == types.float64 else value)

        returned = emit(Code(builder), *map(wrap, signature.args, values))
        return context.get_dummy_value() if returned is None else returned.raw

    def typed(context: Any, *kinds: Any) -> Any:
        return result(*map(_passed_as, kinds)), generate

    typed.__signature__, typed.__name__ = declared, emit.__name__  # type: ignore[attr-defined]
    return intrinsic(typed)


class _Fields:
    """A struct in emitted code. Each use of an attribute emits a load."""

    def __init__(self, context: Any, builder: Any, kind: StructType, pointer: Any) -> None:
        self._context = context
        self._builder = builder
        self._kind = kind
        self._pointer = pointer

    def __getattr__(self, name: str) -> Any:
        return self._load(*self._kind.fields[name])

    def _load(self, kind: Any, index: int) -> Any:
        context, builder = self._context, self._builder
        if isinstance(kind, types.NoneType):
            return None
        if isinstance(kind, types.BaseTuple):
            return tuple(map(self._load, kind, itertools.accumulate(map(words_in, kind), initial=index)))
        if isinstance(kind, types.Array):
            element = context.get_data_type(kind.dtype)
            shape = [self._load(types.int64, index + 1 + axis) for axis in range(kind.ndim)]
            return Memory(
                builder, load_word(builder, self._pointer, index, element.as_pointer()), element, shape
            )
        word = load_word(builder, self._pointer, index, context.get_value_type(kind))
        if isinstance(kind, StructType):
            return _Fields(context, builder, kind, word)
        return Value(builder, builder.fptrunc(word, FLOAT) if isinstance(kind, types.Float) else word)


def _passed_as(kind: Any) -> Any:
    if isinstance(kind, types.Array | types.BaseTuple | types.NoneType | StructType):
        return kind
    return types.float32 if isinstance(kind, types.Float) else types.int64


@emitted
def lowest_bit(code: Code, bits: Value) -> Value:
    """Return the index of the lowest bit that is set."""
    return bits.lowest_bit()


@emitted
def fetch_add(code: Code, counter: Memory) -> Value:
    """Add 1 to `counter[0]`, atomically, and return what it was."""
    return Value(code.builder, code.builder.atomic_rmw("add", counter.pointer, I64(1), "acq_rel"))


@emitted
def load_acquire(code: Code, counter: Memory) -> Value:
    """Return `counter[0]`. What other threads wrote before their `fetch_add` is then visible."""
    return Value(code.builder, code.builder.load_atomic(counter.pointer, "acquire", 8))
