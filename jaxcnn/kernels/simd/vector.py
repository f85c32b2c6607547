"""SIMD for numba code: a vector of `LANES` floats with the usual operators."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxcnn.kernels.simd.memory import STACK, WORD, Lanes, instruction
from jaxcnn.kernels.simd.target import LANES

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


if TYPE_CHECKING:
    type Vector = Any
    type Mask = Any
    type Stack = Any
else:
    Vector, Mask = Lanes("Vector", FLOATS), Lanes("Mask", BITS)
    Stack = Vector.stack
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
def sqrt(builder: Any, x: Any) -> Any:
    return llvm(builder, f"sqrt.v{LANES}f32", FLOATS, x)


@instruction(Vector, Vector)
def sum_of_lanes(builder: Any, x: Any) -> Any:
    """The sum, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        x = builder.fadd(x, builder.shuffle_vector(x, x, INTS([lane ^ 1 << bit for lane in range(LANES)])))
    return x


@instruction(Vector, Vector)
def as_exponent(builder: Any, x: Any) -> Any:
    """The power of two whose exponent has the last bits of `x`."""
    bits = builder.shl(builder.bitcast(x, INTS), INTS([np.finfo(np.float32).nmant] * LANES))
    return builder.bitcast(bits, FLOATS)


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


@instruction(Vector, Stack, Int)
def sum_of_rows(builder: Any, stack: Any, rows: Any) -> Any:
    """Of the first `rows` of a stack."""
    total = builder.extract_value(stack, 0)
    for i in range(1, STACK):
        is_left = builder.icmp_signed("<", WORD(i), rows)
        total = builder.select(is_left, builder.fadd(total, builder.extract_value(stack, i)), total)
    return total
