"""SIMD for numba code: a vector of `LANES` floats with the usual operators, and the unrolled kernels."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from jaxcnn.kernels.host import LANES, TILE_ROWS
from jaxcnn.kernels.memory import WORD, Floats, Ints, instruction

FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS, BITS = (ir.VectorType(element, LANES) for element in (FLOAT, INT, ir.IntType(1)))
FUSABLE = ("contract",)  # a multiply and an add may become one instruction; nothing is reordered


class Lanes(types.Type):
    def __init__(self, name: str, llvm_type: Any) -> None:
        super().__init__(name)
        self.llvm_type = llvm_type


register_model(Lanes)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, lanes.llvm_type))

if TYPE_CHECKING:
    Vector: TypeAlias = Any
    Mask: TypeAlias = Any
else:
    Vector, Mask = Lanes("Vector", FLOATS), Lanes("Mask", BITS)
Int, Nothing = types.int64, types.none


def _every_lane(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def _vector(builder: Any, value: Any) -> Any:
    """A vector as it is, or a number in every lane."""
    if value.type == FLOATS:
        return value
    if value.type != FLOAT:
        value = builder.sitofp(value, FLOAT) if value.type == WORD else builder.fptrunc(value, FLOAT)
    return _every_lane(builder, value)


def _llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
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
instruction(Vector, Vector, name=abs)(lambda builder, x: _llvm(builder, f"fabs.v{LANES}f32", FLOATS, x))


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
    return _llvm(builder, f"rint.v{LANES}f32", FLOATS, x)


@instruction(Vector, Vector)
def sqrt(builder: Any, x: Any) -> Any:
    return _llvm(builder, f"sqrt.v{LANES}f32", FLOATS, x)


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
    return builder.icmp_signed("<", INTS(list(range(LANES))), _every_lane(builder, builder.trunc(count, INT)))


def _as_vector(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, FLOATS.as_pointer())


@instruction(Vector, Floats)
@instruction(Vector, Floats, Int)
def load(builder: Any, pointer: Any, count: Any = None) -> Any:
    """A vector from memory. With a `count` below `LANES`, the other lanes are zero and are not read."""
    pointer = _as_vector(builder, pointer)
    if count is None:
        return builder.load(pointer, align=4)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(load(builder, pointer), result)
        with part:
            args = pointer, INT(4), first_lanes(builder, count), FLOATS(None)
            builder.store(_llvm(builder, f"masked.load.v{LANES}f32.p0", FLOATS, *args), result)
    return builder.load(result)


@instruction(Nothing, Floats, Vector)
@instruction(Nothing, Floats, Vector, Int)
def store(builder: Any, pointer: Any, value: Any, count: Any = None) -> None:
    """Write a vector, or no more than its first `count` lanes."""
    pointer = _as_vector(builder, pointer)
    if count is None:
        builder.store(value, pointer, align=4)
        return
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            store(builder, pointer, value)
        with part:
            args = value, pointer, INT(4), first_lanes(builder, count)
            _llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *args)


@instruction(Nothing, Floats, Vector, Int, Int)
def store_far(builder: Any, pointer: Any, value: Any, count: Any, bypass: Any) -> None:
    """`store`, or if `bypass`, write the whole vector to memory without first reading its cache line."""
    aligned = builder.icmp_signed(
        "==", builder.and_(builder.ptrtoint(pointer, WORD), WORD(4 * LANES - 1)), WORD(0)
    )
    with builder.if_else(builder.and_(cgutils.is_true(builder, bypass), aligned)) as (direct, cached):
        with direct:
            written = builder.store(value, _as_vector(builder, pointer), align=4 * LANES)
            written.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))
        with cached:
            store(builder, pointer, value, count)


@instruction(Nothing, Floats)
def prefetch(builder: Any, pointer: Any) -> None:
    """Start to bring a line into the L2 cache. Any address will do: it never faults."""
    _llvm(builder, "prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))


def _offset(builder: Any, pointer: Any, count: Any, size: Any = 1) -> Any:
    count, size = (WORD(n) if isinstance(n, int) else n for n in (count, size))
    return builder.gep(pointer, [builder.mul(count, size)])


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _llvm(builder, f"fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _keep_rolled(module: Any, branch: Any) -> None:
    """Unrolled, a tile's loads outgrow the registers, and LLVM spills the sums."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    branch.set_metadata("llvm.loop", loop)


@instruction(Nothing, Floats, Ints, Int, Ints, Int, Floats, Int, Floats, Int, Int, Int, Int)
def multiply_panel(
    builder: Any, a: Any, rows: Any, row_count: Any, taps: Any, depth: Any, *rest: Any
) -> None:
    """The micro-kernel: `c[i, j] (+)= sum(a[rows[i] + taps[k]] * b[k, j] for k in range(depth))`.

    The rest is `b, b_pitch, c, c_pitch, vectors, accumulate, depthwise`. Because `a` is read through two
    tables of offsets, it can be an image, with windows for rows, as well as a matrix. If `depthwise`, column
    `j` reads `a[rows[i] + taps[k] + j]`. Rows go a tile at a time, so the last tile may pass `row_count`.
    """
    b, b_pitch, c, c_pitch, vectors, accumulate, depthwise = rest

    def entry(table: Any, index: Any) -> Any:
        return builder.sext(builder.load(_offset(builder, table, index)), WORD)

    def tile(first: Any, height: int, width: int, lanewise: bool) -> None:
        starts = [_offset(builder, a, entry(_offset(builder, rows, first), i)) for i in range(height)]
        cells = [(i, j) for i in range(height) for j in range(width)]
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}  # registers
        with cgutils.for_range(builder, depth) as loop:
            tap, b_row = entry(taps, loop.index), _offset(builder, b, loop.index, b_pitch)
            weights = [load(builder, _offset(builder, b_row, j, LANES)) for j in range(width)]
            for i, j in cells:
                source = _offset(builder, starts[i], tap)
                if lanewise:
                    value = load(builder, _offset(builder, source, j, LANES))
                else:
                    value = _every_lane(builder, builder.load(source))
                builder.store(_multiply_add(builder, value, weights[j], builder.load(sums[i, j])), sums[i, j])
            latch = builder.block
        _keep_rolled(builder.module, latch.terminator)
        corner = _offset(builder, c, first, c_pitch)
        targets = {(i, j): _offset(builder, _offset(builder, corner, i, c_pitch), j, LANES) for i, j in cells}
        with builder.if_then(cgutils.is_true(builder, accumulate)):
            for cell in cells:
                builder.store(
                    builder.fadd(builder.load(sums[cell]), load(builder, targets[cell])), sums[cell]
                )
        for cell in cells:
            store(builder, targets[cell], builder.load(sums[cell]))

    for (width, height), lanewise in itertools.product(enumerate(TILE_ROWS, 1), (False, True)):
        is_wide = builder.icmp_signed("==", vectors, WORD(width))
        with builder.if_then(
            builder.and_(is_wide, builder.icmp_signed("==", depthwise, WORD(int(lanewise))))
        ):
            # Whole tiles, then a short one if it is enough for the rows that are left.
            short = min(4, height - 2)
            whole = builder.sdiv(builder.add(row_count, WORD(height - short - 1)), WORD(height))
            with cgutils.for_range(builder, whole) as loop:
                tile(builder.mul(loop.index, WORD(height)), height, width, lanewise)
            done = builder.mul(whole, WORD(height))
            with builder.if_then(builder.icmp_signed("<", done, row_count)):
                tile(done, short, width, lanewise)


@instruction(Nothing, Floats, Int, Floats, Int)
def transpose_square(builder: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> None:
    """Transpose `LANES` rows of `LANES` floats, by interleaving the two halves of the rows repeatedly."""
    half = LANES // 2
    rows = [load(builder, _offset(builder, source, i, source_pitch)) for i in range(LANES)]
    picks = [INTS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [builder.shuffle_vector(rows[i], rows[half + i], pick) for i in range(half) for pick in picks]
    for i, row in enumerate(rows):
        store(builder, _offset(builder, target, i, target_pitch), row)


def both_sides(*factors: np.ndarray) -> Any:
    """`target = M @ source @ M.T` on a square of vectors, where `M` is the product of constant `factors`.

    The function takes `(source, row step, column step, target, row step, column step)`.
    """

    def times(builder: Any, vectors: Sequence[Any]) -> Sequence[Any]:
        for factor in reversed(factors):
            vectors = [_weighted_sum(builder, row.tolist(), vectors) for row in factor]
        return vectors

    @instruction(Nothing, Floats, Int, Int, Floats, Int, Int)
    def transform(builder: Any, source: Any, down: Any, across: Any, target: Any, *steps: Any) -> None:
        inputs = range(factors[-1].shape[1])
        rows = [
            times(builder, [load(builder, _offset(builder, row, j, across)) for j in inputs])
            for row in (_offset(builder, source, i, down) for i in inputs)
        ]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(times(builder, column)):
                store(builder, _offset(builder, _offset(builder, target, i, steps[0]), j, steps[1]), value)

    return transform


def _weighted_sum(builder: Any, weights: Sequence[float], vectors: Sequence[Any]) -> Any:
    # A weight of one goes first, where it costs nothing.
    pairs = [(float(np.float32(w)), v) for w, v in zip(weights, vectors, strict=True) if abs(w) > 1e-9]
    (weight, vector), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = builder.fmul(FLOATS([weight] * LANES), vector)
    for weight, vector in rest:
        total = _multiply_add(builder, FLOATS([weight] * LANES), vector, total)
    return total
