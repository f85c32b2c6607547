"""SIMD for numba code: a vector of `LANES` floats with the usual operators."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from jaxcnn.kernels.simd.memory import WORD, Maps, holds_halves, instruction
from jaxcnn.kernels.simd.target import LANES, NATIVE_BFLOAT16

FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS, HALVES, BITS = (ir.VectorType(t, LANES) for t in (FLOAT, INT, ir.IntType(16), ir.IntType(1)))
FUSABLE = ("contract",)  # a multiply and an add may become one instruction; nothing is reordered


class BFloat(ir.Type):
    """LLVM's own type, which llvmlite lacks. Only the CPU's instructions for it take it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


class Lanes(types.Type):
    def __init__(self, name: str, llvm_type: Any) -> None:
        super().__init__(name)
        self.llvm_type = llvm_type


register_model(Lanes)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, lanes.llvm_type))

if TYPE_CHECKING:
    type Vector = Any
    type Mask = Any
else:
    Vector, Mask = Lanes("Vector", FLOATS), Lanes("Mask", BITS)
Int, Nothing = types.int64, types.none


def every_lane(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def _vector(builder: Any, value: Any) -> Any:
    """A vector as it is, or a number in every lane."""
    if value.type == FLOATS:
        return value
    if value.type != FLOAT:
        value = builder.sitofp(value, FLOAT) if value.type == WORD else builder.fptrunc(value, FLOAT)
    return every_lane(builder, value)


def llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _define(name: Any, result: Any, emit: Callable[..., Any]) -> None:
    for pair in [(Vector, Vector), (Vector, types.float64), (types.float64, Vector)]:
        instruction(result, *pair, name=name)(lambda b, x, y: emit(b, _vector(b, x), _vector(b, y)))


for _name, _method in [("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")]:
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, Vector, functools.partial(getattr(ir.IRBuilder, _method), flags=FUSABLE))
for _operator, _sign in [(operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.eq, "==")]:
    _define(_operator, Mask, functools.partial(lambda sign, b, x, y: b.fcmp_ordered(sign, x, y), _sign))
instruction(Mask, Mask, Mask, name=operator.and_)(ir.IRBuilder.and_)
instruction(Mask, Mask, Mask, name=operator.or_)(ir.IRBuilder.or_)
instruction(Mask, Mask, name=operator.invert)(lambda builder, mask: builder.xor(mask, BITS([1] * LANES)))
instruction(Vector, Vector, name=abs)(lambda builder, x: llvm(builder, f"fabs.v{LANES}f32", FLOATS, x))


@instruction(Vector, types.float64)
@instruction(Vector, types.float32)
@instruction(Vector, Int)
def splat(builder: Any, number: Any) -> Any:
    """A number in every lane."""
    return _vector(builder, number)


@instruction(Vector, Mask, Vector, Vector)
@instruction(Vector, Mask, Vector, types.float64)
@instruction(Vector, Mask, types.float64, Vector)
@instruction(Vector, Mask, types.float64, types.float64)
def where(builder: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(mask, _vector(builder, chosen), _vector(builder, otherwise))


@instruction(Vector, Vector)
def nearest_whole(builder: Any, x: Any) -> Any:
    return llvm(builder, f"rint.v{LANES}f32", FLOATS, x)


@instruction(Vector, Vector)
def sqrt(builder: Any, x: Any) -> Any:
    return llvm(builder, f"sqrt.v{LANES}f32", FLOATS, x)


@instruction(Vector, Vector)
def sum_of_lanes(builder: Any, x: Any) -> Any:
    """The sum, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        x = builder.fadd(x, builder.shuffle_vector(x, x, INTS([lane ^ 1 << bit for lane in range(LANES)])))
    return x


@instruction(Vector, Vector)
def power_of_two(builder: Any, whole: Any) -> Any:
    """`2 ** whole`, by writing the exponent's bits."""
    info = np.finfo(np.float32)
    exponent = builder.add(builder.fptosi(whole, INTS), INTS([info.maxexp - 1] * LANES))
    return builder.bitcast(builder.shl(exponent, INTS([info.nmant] * LANES)), FLOATS)


@instruction(Mask, Int)
def first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), every_lane(builder, builder.trunc(count, INT)))


@instruction(types.boolean, Mask)
def any_lane(builder: Any, mask: Any) -> Any:
    return llvm(builder, f"vector.reduce.or.v{LANES}i1", ir.IntType(1), mask)


@instruction(Mask, Vector)
def is_minus_zero(builder: Any, x: Any) -> Any:
    return builder.icmp_unsigned("==", builder.bitcast(x, INTS), INTS([1 << 31] * LANES))


@instruction(Vector, Vector, Vector)
def pair(builder: Any, first: Any, second: Any) -> Any:
    """Two vectors that hold bfloat16 values as one, each of whose lanes holds a pair."""
    low = builder.lshr(builder.bitcast(first, INTS), INTS([16] * LANES))
    return builder.bitcast(builder.or_(low, builder.bitcast(second, INTS)), FLOATS)


@instruction(Vector, Vector)
def first_of(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(pairs, INTS), INTS([16] * LANES)), FLOATS)


@instruction(Vector, Vector)
def second_of(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(pairs, INTS), INTS([0xFFFF0000] * LANES)), FLOATS)


def _as_stored(builder: Any, pointer: Any, x: Any) -> Any:
    """A bfloat16 is the upper half of a float32, rounded to the nearest, and in a tie to the even."""
    if not holds_halves(pointer):
        return x
    if NATIVE_BFLOAT16:
        narrow = llvm(builder, "x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), x)
        return builder.bitcast(narrow, HALVES)
    bits, shift = builder.bitcast(x, INTS), INTS([16] * LANES)
    half = builder.add(builder.and_(builder.lshr(bits, shift), INTS([1] * LANES)), INTS([0x7FFF] * LANES))
    bits = builder.select(builder.fcmp_ordered("ord", x, x), builder.add(bits, half), INTS([-1] * LANES))
    return builder.trunc(builder.lshr(bits, shift), HALVES)


def _as_floats(builder: Any, stored: Any) -> Any:
    return stored if stored.type == FLOATS else first_of(builder, builder.zext(stored, INTS))


def _vector_at(builder: Any, pointer: Any) -> tuple[Any, int]:
    """A pointer to the whole vector, and the size of an item."""
    kind, size = (HALVES, 2) if holds_halves(pointer) else (FLOATS, 4)
    return builder.bitcast(pointer, kind.as_pointer()), size


def _masked(builder: Any, pointer: Any, count: Any, value: Any = None) -> Any:
    """Load the first lanes of a vector, or store those of `value`."""
    vector, size = _vector_at(builder, pointer)
    kind, mask = vector.type.pointee, first_lanes(builder, count)
    in_pairs = size == 2 and LANES < 16  # only AVX-512 can mask halves
    unit, name = kind, f"v{LANES}{'i16' if size == 2 else 'f32'}.p0"
    if in_pairs:
        unit, name = ir.VectorType(INT, LANES // 2), f"v{LANES // 2}i32.p0"
        mask = builder.shuffle_vector(mask, mask, unit(list(range(1, LANES, 2))))
    args = builder.bitcast(pointer, unit.as_pointer()), INT(size), mask
    if value is None:
        loaded = builder.bitcast(llvm(builder, f"masked.load.{name}", unit, *args, unit(None)), kind)
    else:
        llvm(builder, f"masked.store.{name}", ir.VoidType(), builder.bitcast(value, unit), *args)
    result, last = cgutils.alloca_once_value(builder, value or loaded), builder.sub(count, WORD(1))
    if in_pairs:  # an odd count leaves one half over
        with builder.if_then(builder.icmp_signed("==", builder.srem(count, WORD(2)), WORD(1))):
            cell = builder.gep(pointer, [last])
            if value is None:
                half = every_lane(builder, builder.load(cell))
                builder.store(
                    builder.select(
                        builder.xor(first_lanes(builder, count), first_lanes(builder, last)), half, loaded
                    ),
                    result,
                )
            else:
                builder.store(builder.extract_element(value, last), cell)
    return builder.load(result)


@instruction(Vector, Maps, Vector)
def rounded(builder: Any, pointer: Any, value: Any) -> Any:
    """What `load` would give after a `store` through such a pointer."""
    return _as_floats(builder, _as_stored(builder, pointer, value))


@instruction(Vector, Maps)
@instruction(Vector, Maps, Int)
def load(builder: Any, pointer: Any, count: Any = None) -> Any:
    """A vector from memory. With a `count` below `LANES`, the other lanes are zero and are not read."""
    vector, size = _vector_at(builder, pointer)
    if count is None:
        return _as_floats(builder, builder.load(vector, align=size))
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(load(builder, pointer), result)
        with part:
            builder.store(_as_floats(builder, _masked(builder, pointer, count)), result)
    return builder.load(result)


@instruction(Nothing, Maps, Vector)
@instruction(Nothing, Maps, Vector, Int)
def store(builder: Any, pointer: Any, value: Any, count: Any = None) -> None:
    """Write a vector, or no more than its first `count` lanes."""
    (vector, size), value = _vector_at(builder, pointer), _as_stored(builder, pointer, value)
    if count is None:
        builder.store(value, vector, align=size)
        return
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(value, vector, align=size)
        with part:
            _masked(builder, pointer, count, value)


@instruction(Nothing, Maps, Vector, Int, Int)
def store_far(builder: Any, pointer: Any, value: Any, count: Any, bypass: Any) -> None:
    """`store`, or if `bypass`, write the whole vector to memory without first reading its cache line."""
    if holds_halves(pointer) or LANES < 16:  # part of a line, which would reach memory by itself
        store(builder, pointer, value, count)
        return
    vector, size = _vector_at(builder, pointer)
    aligned = builder.icmp_signed(
        "==", builder.and_(builder.ptrtoint(pointer, WORD), WORD(size * LANES - 1)), WORD(0)
    )
    with builder.if_else(builder.and_(cgutils.is_true(builder, bypass), aligned)) as (direct, cached):
        with direct:
            written = builder.store(value, vector, align=size * LANES)
            written.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))
        with cached:
            store(builder, pointer, value, count)


@instruction(Nothing, Maps)
def prefetch(builder: Any, pointer: Any) -> None:
    """Start to bring a line into the L2 cache. Any address will do: it never faults."""
    address = builder.bitcast(pointer, FLOAT.as_pointer())
    llvm(builder, "prefetch.p0", ir.VoidType(), address, INT(0), INT(2), INT(1))
