"""The unrolled inner loops: the matrix product, a transposition and Winograd's transforms."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from jaxcnn.kernels.simd.access import load, store
from jaxcnn.kernels.simd.memory import WORD, Floats, Ints, instruction
from jaxcnn.kernels.simd.target import LANES, MULTIPLIES_PAIRS, NATIVE_BFLOAT16, STRIP_ROWS
from jaxcnn.kernels.simd.vector import (
    FLOATS,
    INTS,
    BFloat,
    Int,
    Nothing,
    every_lane,
    first_of,
    llvm,
    second_of,
)

# How a cell of `a` meets a vector of `b`: one float for all lanes, one for each, or one pair for all.
BROADCAST, LANEWISE, PAIRS = range(3)


def _offset(builder: Any, pointer: Any, count: Any, size: Any = 1) -> Any:
    count, size = (WORD(n) if isinstance(n, int) else n for n in (count, size))
    return builder.gep(pointer, [builder.mul(count, size)])


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return llvm(builder, f"fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _multiply_add_pairs(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if NATIVE_BFLOAT16:
        a, b = (builder.bitcast(pairs, ir.VectorType(BFloat(), 2 * LANES)) for pairs in (a, b))
        return llvm(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, c, a, b)
    for half in second_of, first_of:
        c = _multiply_add(builder, half(builder, a), half(builder, b), c)
    return c


def _keep_rolled(module: Any, branch: Any) -> None:
    """Unrolled, a strip's loads outgrow the registers, and LLVM spills the sums."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    branch.set_metadata("llvm.loop", loop)


def _strip(builder: Any, args: Sequence[Any], first: Any, height: int, width: int, kind: int) -> None:
    """The product for `height` rows and `width` vectors, whose sums stay in registers."""
    a, rows, _, taps, depth, b, b_pitch, c, c_pitch, accumulate = args
    multiply_add = _multiply_add_pairs if kind == PAIRS else _multiply_add

    def entry(table: Any, index: Any) -> Any:
        return builder.sext(builder.load(_offset(builder, table, index)), WORD)

    starts = [_offset(builder, a, entry(_offset(builder, rows, first), i)) for i in range(height)]
    cells = [(i, j) for i in range(height) for j in range(width)]
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
    with cgutils.for_range(builder, depth) as loop:
        tap, b_row = entry(taps, loop.index), _offset(builder, b, loop.index, b_pitch)
        weights = [load(builder, _offset(builder, b_row, j, LANES)) for j in range(width)]
        for i, j in cells:
            source = _offset(builder, starts[i], tap)
            if kind == LANEWISE:
                value = load(builder, _offset(builder, source, j, LANES))
            else:
                value = every_lane(builder, builder.load(source))
            builder.store(multiply_add(builder, value, weights[j], builder.load(sums[i, j])), sums[i, j])
        latch = builder.block
    _keep_rolled(builder.module, latch.terminator)
    corner = _offset(builder, c, first, c_pitch)
    targets = {(i, j): _offset(builder, _offset(builder, corner, i, c_pitch), j, LANES) for i, j in cells}
    with builder.if_then(cgutils.is_true(builder, accumulate)):
        for cell in cells:
            builder.store(builder.fadd(builder.load(sums[cell]), load(builder, targets[cell])), sums[cell])
    for cell in cells:
        store(builder, targets[cell], builder.load(sums[cell]))


def _strips(module: Any, types: Sequence[Any], width: int, kind: int) -> Any:
    """A function that takes whole strips, then a short one if it is enough for the rows that are left.

    It is never inlined, so that its loop has the registers to itself.
    """
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), f"strips_{width}_{kind}")
    function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
    function.attributes.add("noinline")
    height, row_count = STRIP_ROWS[width - 1], function.args[2]
    short = min(4, height - 2)
    whole = builder.sdiv(builder.add(row_count, WORD(height - short - 1)), WORD(height))
    with cgutils.for_range(builder, whole) as loop:
        _strip(builder, function.args, builder.mul(loop.index, WORD(height)), height, width, kind)
    done = builder.mul(whole, WORD(height))
    with builder.if_then(builder.icmp_signed("<", done, row_count)):
        _strip(builder, function.args, done, short, width, kind)
    builder.ret_void()
    return function


@instruction(Nothing, Floats, Ints, Int, Ints, Int, Floats, Int, Floats, Int, Int, Int, Int)
def multiply_panel(builder: Any, *arguments: Any) -> None:
    """The micro-kernel: `c[i, j] (+)= sum(a[rows[i] + taps[k]] * b[k, j] for k in range(depth))`.

    It takes `a, rows, row_count, taps, depth, b, b_pitch, c, c_pitch, accumulate, vectors, mode`. Because
    `a` is read through two tables of offsets, it can be an image, with windows for rows, as well as a matrix.
    If `LANEWISE`, column `j` reads `a[rows[i] + taps[k] + j]`. The last strip may pass `row_count`.
    """
    *args, vectors, mode = arguments
    kinds = BROADCAST, LANEWISE, *[PAIRS] * MULTIPLIES_PAIRS
    for width, kind in itertools.product(range(1, len(STRIP_ROWS) + 1), kinds):
        is_wide = builder.icmp_signed("==", vectors, WORD(width))
        with builder.if_then(builder.and_(is_wide, builder.icmp_signed("==", mode, WORD(kind)))):
            builder.call(_strips(builder.module, [arg.type for arg in args], width, kind), args)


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

    The function takes `(is flat, source, row step, column step, target, row step, column step)`. What is
    flat has one row, and only the second product.
    """

    def times(builder: Any, vectors: Sequence[Any]) -> Sequence[Any]:
        for factor in reversed(factors):
            vectors = [_weighted_sum(builder, row.tolist(), vectors) for row in factor]
        return vectors

    @instruction(Nothing, Int, Floats, Int, Int, Floats, Int, Int)
    def transform(
        builder: Any, is_flat: Any, source: Any, down: Any, across: Any, target: Any, *steps: Any
    ) -> None:
        inputs = range(factors[-1].shape[1])

        def row(i: int) -> Sequence[Any]:
            first = _offset(builder, source, i, down)
            return times(builder, [load(builder, _offset(builder, first, j, across)) for j in inputs])

        with builder.if_else(cgutils.is_true(builder, is_flat)) as (flat, square):
            with flat:
                for j, value in enumerate(row(0)):
                    store(builder, _offset(builder, target, j, steps[1]), value)
            with square:
                for j, column in enumerate(zip(*map(row, inputs), strict=True)):
                    for i, value in enumerate(times(builder, column)):
                        store(
                            builder,
                            _offset(builder, _offset(builder, target, i, steps[0]), j, steps[1]),
                            value,
                        )

    return transform


def _weighted_sum(builder: Any, weights: Sequence[float], vectors: Sequence[Any]) -> Any:
    # A weight of one goes first, where it costs nothing.
    pairs = [(float(np.float32(w)), v) for w, v in zip(weights, vectors, strict=True) if abs(w) > 1e-9]
    (weight, vector), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = builder.fmul(FLOATS([weight] * LANES), vector)
    for weight, vector in rest:
        total = _multiply_add(builder, FLOATS([weight] * LANES), vector, total)
    return total
