"""Vectors from and to memory: whole or in part, one or a stack, of float32 or of bfloat16."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jaxcnn.kernels.simd.memory import STACK, WORD, Maps, holds_halves, instruction
from jaxcnn.kernels.simd.target import LANES, NATIVE_BFLOAT16
from jaxcnn.kernels.simd.vector import (
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    INTS,
    BFloat,
    Int,
    Nothing,
    Stack,
    Vector,
    every_lane,
    first_lanes,
    first_of,
    llvm,
)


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


def _lanes(builder: Any, vector: Any, picks: Iterable[int]) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT, len(picks))(picks))


def _load_part(builder: Any, pointer: Any, count: Any) -> Any:
    """The first lanes of a vector, as they are stored."""
    vector, size = _vector_at(builder, pointer)
    kind, mask = vector.type.pointee, first_lanes(builder, count)
    if size == 4 or LANES == 16:
        name = f"masked.load.v{LANES}{'i16' if size == 2 else 'f32'}.p0"
        return llvm(builder, name, kind, vector, INT(size), mask, kind(None))
    # Only AVX-512 can mask halves. So load whole pairs, and the last half by itself.
    unit, last = ir.VectorType(INT, LANES // 2), builder.sub(count, WORD(1))
    args = builder.bitcast(pointer, unit.as_pointer()), INT(size), _lanes(builder, mask, range(1, LANES, 2))
    pairs = builder.bitcast(llvm(builder, f"masked.load.v{LANES // 2}i32.p0", unit, *args, unit(None)), kind)
    result = cgutils.alloca_once_value(builder, pairs)
    with builder.if_then(builder.icmp_signed("==", builder.srem(count, WORD(2)), WORD(1))):
        half = every_lane(builder, builder.load(builder.gep(pointer, [last])))
        builder.store(builder.select(builder.xor(mask, first_lanes(builder, last)), half, pairs), result)
    return builder.load(result)


def _store_part(
    builder: Any, pointer: Any, values: Sequence[Any], offsets: Sequence[Any], count: Any
) -> None:
    """Their first lanes. Before AVX-512, a masked store is slower than a store for each bit of `count`."""
    size = 2 if holds_halves(pointer) else 4
    if LANES == 16:
        name, mask = f"masked.store.v{LANES}{'i16' if size == 2 else 'f32'}.p0", first_lanes(builder, count)
        for value, offset in zip(values, offsets, strict=True):
            vector, _ = _vector_at(builder, builder.gep(pointer, [offset]))
            llvm(builder, name, ir.VoidType(), value, vector, INT(size), mask)
        return
    count = llvm(builder, "smax.i64", WORD, count, WORD(0))
    rest = [cgutils.alloca_once_value(builder, value) for value in values]
    for width in (1 << bit for bit in reversed(range(LANES.bit_length() - 1))):
        with builder.if_then(cgutils.is_true(builder, builder.and_(count, WORD(width)))):
            first = builder.gep(pointer, [builder.and_(count, WORD(-2 * width))])
            for place, offset in zip(rest, offsets, strict=True):
                piece = _lanes(builder, value := builder.load(place), range(width))
                builder.store(
                    piece, builder.bitcast(builder.gep(first, [offset]), piece.type.as_pointer()), size
                )
                builder.store(_lanes(builder, value, (lane % width + width for lane in range(LANES))), place)


def _load_rows(builder: Any, pointer: Any, offsets: Sequence[Any], count: Any) -> list[Any]:
    rows = [(builder.gep(pointer, [offset]), cgutils.alloca_once(builder, FLOATS)) for offset in offsets]
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            for row, result in rows:
                builder.store(load(builder, row), result)
        with part:
            for row, result in rows:
                builder.store(_as_floats(builder, _load_part(builder, row, count)), result)
    return [builder.load(result) for _, result in rows]


def _store_rows(
    builder: Any, pointer: Any, values: Sequence[Any], offsets: Sequence[Any], count: Any, bypass: Any = None
) -> None:
    values = [_as_stored(builder, pointer, value) for value in values]
    places = [_vector_at(builder, builder.gep(pointer, [offset])) for offset in offsets]

    def write(past_caches: bool) -> None:
        for value, (vector, size) in zip(values, places, strict=True):
            written = builder.store(value, vector, align=size * LANES if past_caches else size)
            if past_caches:
                written.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))

    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            if bypass is None or holds_halves(pointer):
                write(past_caches=False)
            else:
                excess = builder.and_(builder.ptrtoint(pointer, WORD), WORD(places[0][1] * LANES - 1))
                is_far = builder.and_(cgutils.is_true(builder, bypass), cgutils.is_null(builder, excess))
                with builder.if_else(is_far) as branches:
                    for branch, past_caches in zip(branches, (True, False), strict=True):
                        with branch:
                            write(past_caches)
        with part:
            _store_part(builder, pointer, values, offsets, count)


@instruction(Vector, Maps, Vector)
def rounded(builder: Any, pointer: Any, value: Any) -> Any:
    """What `load` would give after a `store` through such a pointer."""
    return _as_floats(builder, _as_stored(builder, pointer, value))


@instruction(Vector, Maps)
@instruction(Vector, Maps, Int)
def load(builder: Any, pointer: Any, count: Any = None) -> Any:
    """A vector from memory. With a `count` below `LANES`, the other lanes are zero and are not read."""
    if count is None:
        vector, size = _vector_at(builder, pointer)
        return _as_floats(builder, builder.load(vector, align=size))
    return _load_rows(builder, pointer, [WORD(0)], count)[0]


@instruction(Nothing, Maps, Vector)
@instruction(Nothing, Maps, Vector, Int)
def store(builder: Any, pointer: Any, value: Any, count: Any = None) -> None:
    """Write a vector, or no more than its first `count` lanes."""
    if count is None:
        vector, size = _vector_at(builder, pointer)
        builder.store(_as_stored(builder, pointer, value), vector, align=size)
    else:
        _store_rows(builder, pointer, [value], [WORD(0)], count)


@instruction(Nothing, Maps, Vector, Int, Int)
def store_far(builder: Any, pointer: Any, value: Any, count: Any, bypass: Any) -> None:
    """`store`; but if `bypass`, floats go straight to memory. The rest of their cache line must follow."""
    _store_rows(builder, pointer, [value], [WORD(0)], count, bypass)


@instruction(Nothing, Maps)
def prefetch(builder: Any, pointer: Any) -> None:
    """Start to bring a line into the L2 cache. Any address will do: it never faults."""
    address = builder.bitcast(pointer, FLOAT.as_pointer())
    llvm(builder, "prefetch.p0", ir.VoidType(), address, INT(0), INT(2), INT(1))


def _offsets(builder: Any, pitch: Any, rows: Any) -> list[Any]:
    last = builder.sub(rows, WORD(1))
    return [
        WORD(0),
        *(builder.mul(llvm(builder, "smin.i64", WORD, WORD(i), last), pitch) for i in range(1, STACK)),
    ]


@instruction(Stack, Maps, Int, Int, Int)
def load_stack(builder: Any, pointer: Any, pitch: Any, rows: Any, count: Any) -> Any:
    """A vector from each of the next rows. Where fewer `rows` are left, the last is repeated."""
    return cgutils.pack_array(builder, _load_rows(builder, pointer, _offsets(builder, pitch, rows), count))


@instruction(Nothing, Maps, Int, Int, Stack, Int, Int)
def store_stack(
    builder: Any, pointer: Any, pitch: Any, rows: Any, stack: Any, count: Any, bypass: Any
) -> None:
    """`store_far`, in the places that `load_stack` reads. To `bypass`, the pitch must be whole vectors."""
    values = cgutils.unpack_tuple(builder, stack)
    _store_rows(builder, pointer, values, _offsets(builder, pitch, rows), count, bypass)


@instruction(Nothing, Maps, Int)
def prefetch_stack(builder: Any, pointer: Any, pitch: Any) -> None:
    for i in range(STACK):
        prefetch(builder, builder.gep(pointer, [builder.mul(WORD(i), pitch)]))
