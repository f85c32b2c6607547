"""What happens to rows of pixels on their way into or out of a kernel, in place of a pass of its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.rows.activations import ACTIVATIONS, IDENTITY, RELU, RELU6, activate, pull_back
from jaxcnn.kernels.simd.access import (
    load,
    load_stack,
    prefetch,
    prefetch_stack,
    rounded,
    store,
    store_far,
    store_stack,
)
from jaxcnn.kernels.simd.memory import STACK, Floats, Maps, as_floats, inline, item_size, routine
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Vector, splat, sum_of_rows, where
from jaxcnn.kernels.sizes import CACHE_LINE

BLOCK = 16  # rows that are summed in registers
AHEAD = 1024  # floats, at least, between a prefetch and its load
SUMS = 2  # rows of totals that undoing leaves: of the cotangent, plain and weighted by `x - mean`
MOMENTS = 4  # rows that measuring leaves: an origin, the mean about it, the squared deviations, the count


class Steps(NamedTuple):
    """The part of a kernel's plan that says what to do with rows."""

    channels: int = 0  # the length of a row of the vectors and of the totals
    affine: bool = False
    residual: bool = False
    activation: int = IDENTITY
    slope: float = 0.0
    at_zero: float = 0.0
    at_six: float = 0.0
    undo: bool = False  # the rows are a cotangent, to be taken back through the activation
    measure: bool = False
    discard: bool = False  # only the totals are wanted
    bypass: bool = False  # see `store_far`


class Epilogue(NamedTuple):
    """`activation((x - mean) * gain + bias + residual)`, with one mean, gain and bias per channel.

    `slope` is a leaky ReLU's. `at_zero` and `at_six`, unless zero, are the derivative at those kinks.
    """

    mean: Array
    gain: Array
    bias: Array
    residual: Array | None
    activation: str
    slope: float = 0.0
    at_zero: float = 0.0
    at_six: float = 0.0


def unpack(epilogue: Epilogue | None) -> tuple[Steps, Array | None, Array | None]:
    """The plan's entry, and the operands `vectors` and `residual`."""
    if epilogue is None:
        return Steps(), None, None
    mean, gain, bias, residual, activation, slope, at_zero, at_six = epilogue
    steps = Steps(
        len(mean), True, residual is not None, ACTIVATIONS.index(activation), slope, at_zero, at_six
    )
    return steps, jnp.stack([mean, gain, bias]), residual


@inline
def ahead(pitch: int) -> int:
    """How far to prefetch: at least to the next block."""
    return max(pitch * BLOCK, AHEAD)


@inline
def clear(target: Maps, count: int) -> None:
    """It writes whole vectors."""
    for i in range(0, count, LANES):
        store(target + i, splat(0))


@routine
def copy_rows(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, length: int, bypass: bool
) -> None:
    if item_size(source) == item_size(target) == 2 and (source_pitch | target_pitch | length) % 2 == 0:
        _copy_rows(
            as_floats(source), source_pitch // 2, as_floats(target), target_pitch // 2, rows, length // 2, 0
        )
    else:
        _copy_rows(source, source_pitch, target, target_pitch, rows, length, bypass)


@routine
def _copy_rows(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, length: int, bypass: bool
) -> None:
    distance = ahead(source_pitch)
    if source_pitch == target_pitch == length:
        rows, length = 1, rows * length
    elif target_pitch == length < LANES:  # masks are slow, so a row spills into the next, which overwrites it
        for row in range(rows):
            store(target + row * length, load(source + row * source_pitch, length), (rows - row) * length)
        return
    whole = length // CACHE_LINE * CACHE_LINE
    for _ in range(rows):
        for line in range(0, whole, CACHE_LINE):
            prefetch(source + (distance + line))
            for c in range(0, CACHE_LINE, LANES):
                store_far(target + (line + c), load(source + (line + c)), LANES, bypass)
        for c in range(whole, length, LANES):
            prefetch(source + (distance + c))
            store(target + c, load(source + c, length - c), length - c)
        source, target = source + source_pitch, target + target_pitch


# The next two passes go along a stack of rows. Each inlines its step twice: where the activation only clamps
# and the stack is whole, the step is so short that testing the settings would slow it.


@inline
def _apply(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, count: int,
    column: Floats, pitch: int, residual: Maps, adds: bool, activation: int, slope: Vector, bypass: bool,
) -> None:  # fmt: skip
    prefetch_stack(source + ahead(source_pitch), source_pitch)
    value = load_stack(source, source_pitch, rows, count) - load(column, count)
    value = value * load(column + pitch, count) + load(column + 2 * pitch, count)
    if adds:
        value += load_stack(residual, target_pitch, rows, count)
    store_stack(target, target_pitch, rows, activate(value, activation, slope), count, bypass)


@routine
def apply_rows(
    source: Maps,
    source_pitch: int,
    target: Maps,
    target_pitch: int,
    rows: int,
    channels: int,
    steps: Steps,
    vectors: Floats,
    residual: Maps,
) -> None:
    """Write rows through an epilogue. The residual is laid out as the target is."""
    kind, adds, far, slope = steps.activation, steps.residual, steps.bypass, splat(steps.slope)
    a, b, pitch = source_pitch, target_pitch, steps.channels
    plain, clamp = channels // LANES * LANES if kind <= RELU6 else 0, min(kind, RELU6)
    for first in range(0, rows, STACK):
        x, y, z, left = source + first * a, target + first * b, residual + first * b, rows - first
        plain = plain if left >= STACK else 0
        for c in range(0, plain, LANES):
            _apply(x + c, a, y + c, b, STACK, LANES, vectors + c, pitch, z + c, adds, clamp, slope, far)
        for c in range(plain, channels, LANES):
            _apply(x + c, a, y + c, b, left, channels - c, vectors + c, pitch, z + c, adds, kind, slope, far)


@inline
def _undo(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, count: int,
    steps: Steps, column: Floats, residual: Maps, x: Maps, totals: Floats, activation: int, is_plain: bool,
) -> None:  # fmt: skip
    pitch = steps.channels
    prefetch_stack(x + ahead(target_pitch), target_pitch)
    centred = load_stack(x, target_pitch, rows, count) - load(column, count)
    value = load_stack(source, source_pitch, rows, count)
    if is_plain or not steps.discard:
        before = centred * load(column + pitch, count) + load(column + 2 * pitch, count)
        if steps.residual:
            before += load_stack(residual, target_pitch, rows, count)
        outer, value = value, pull_back(value, before, activation, splat(steps.slope))
        if not is_plain and steps.at_zero:
            value = where(before == 0.0, outer * splat(steps.at_zero), value)
        if not is_plain and steps.at_six:
            value = where(before == 6.0, outer * splat(steps.at_six), value)
        store_stack(target, target_pitch, rows, value, count, steps.bypass)
    store(totals, load(totals, count) + sum_of_rows(value, rows), count)
    store(totals + pitch, load(totals + pitch, count) + sum_of_rows(value * centred, rows), count)


@routine
def undo_rows(
    source: Maps,
    source_pitch: int,
    target: Maps,
    target_pitch: int,
    rows: int,
    channels: int,
    steps: Steps,
    vectors: Floats,
    residual: Maps,
    x: Maps,
    totals: Floats,
    seen: int,
) -> None:
    """Take a cotangent back through the activation of `x`'s epilogue, and add to its `SUMS`."""
    a, b, pitch, kind = source_pitch, target_pitch, steps.channels, steps.activation
    is_plain = RELU <= kind <= RELU6 and not (steps.discard or steps.at_zero or steps.at_six)
    plain, clamp = channels // LANES * LANES if is_plain else 0, RELU6 if kind == RELU6 else RELU
    for c in range(0, 0 if seen else channels, LANES):
        for row in range(SUMS):
            store(totals + (row * pitch + c), splat(0), channels - c)
    for first in range(0, rows, STACK):
        dy, at, left = source + first * a, first * b, rows - first
        y, z, u, v = target + at, residual + at, x + at, vectors
        plain = plain if left >= STACK else 0
        for c in range(0, plain, LANES):
            _undo(dy + c, a, y + c, b, STACK, LANES, steps, v + c, z + c, u + c, totals + c, clamp, True)
        for c in range(plain, channels, LANES):
            _undo(
                dy + c, a, y + c, b, left, channels - c, steps, v + c, z + c, u + c, totals + c, kind, False
            )


@inline
def merge(totals: Floats, pitch: int, count: int, mean: Vector, square: Vector, rows: Vector) -> None:
    """Add some rows' mean about the origin and their squared deviations to `MOMENTS`. Chan et al., 1979."""
    old, seen = load(totals + pitch, count), load(totals + 3 * pitch, count)
    weight, difference = rows / (seen + rows), mean - old
    square += load(totals + 2 * pitch, count) + difference * difference * (seen * weight)
    store(totals + pitch, old + difference * weight, count)
    store(totals + 2 * pitch, square, count)
    store(totals + 3 * pitch, seen + rows, count)


@routine
def start_moments(
    source: Maps, source_pitch: int, target: Maps, rows: int, channels: int, totals: Floats, pitch: int
) -> None:
    """Moments are taken about the rough mean of the first rows, so that a large mean costs no digits."""
    for c in range(0, channels, LANES):
        first, total = load(source + c, channels - c), splat(0)
        for row in range(1, rows):
            total += load(source + (row * source_pitch + c), channels - c) - first
        store(totals + c, rounded(target, first + total * (1 / rows)), channels - c)
        for row in range(1, MOMENTS):
            store(totals + (row * pitch + c), splat(0), channels - c)


@inline
def _measure_column(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, count: int,
    totals: Floats, pitch: int, writes: bool,
) -> None:  # fmt: skip
    origin, total, square = load(totals, count), splat(0), splat(0)
    anchor, next_source = (
        origin + load(totals + pitch, count),
        source + 2 * ahead(source_pitch),
    )  # the mean so far
    for row in range(rows):
        prefetch(next_source + row * source_pitch)
        value = load(source + row * source_pitch, count)
        if writes:
            store(target + row * target_pitch, value, count)
        deviation = rounded(target, value) - anchor
        total += deviation
        square += deviation * deviation
    mean = total / splat(rows)
    square -= total * mean
    square = where(square < 0.0, 0.0, square)  # by rounding
    merge(totals, pitch, count, anchor - origin + mean, square, splat(rows))


@routine
def measure_rows(
    source: Maps,
    source_pitch: int,
    target: Maps,
    target_pitch: int,
    rows: int,
    channels: int,
    steps: Steps,
    totals: Floats,
    seen: int,
) -> None:
    """Add rows to the `MOMENTS`, rounded as the target holds them; and write them, if nothing else does."""
    pitch, writes, a, b = steps.channels, not (steps.affine or steps.discard), source_pitch, target_pitch
    writes_here = writes and not steps.bypass  # going down a column leaves cache lines half written
    if not seen:
        start_moments(source, source_pitch, target, min(rows, 2 * BLOCK), channels, totals, pitch)
    for first in range(0, rows, 2 * BLOCK):
        height, x, y = min(2 * BLOCK, rows - first), source + first * a, target + first * b
        if writes and steps.bypass:
            copy_rows(x, a, y, b, height, channels, True)
        for c in range(0, channels, LANES):
            if channels - c < LANES or not writes_here:
                _measure_column(x + c, a, y + c, b, height, channels - c, totals + c, pitch, writes_here)
            else:
                _measure_column(x + c, a, y + c, b, height, LANES, totals + c, pitch, True)


@routine
def finish(
    source: Maps,
    source_pitch: int,
    target: Maps,
    target_pitch: int,
    rows: int,
    channels: int,
    steps: Steps,
    vectors: Floats,
    residual: Maps,
    x: Maps,
    totals: Floats,
    seen: int,
) -> None:
    """Do what the steps say to some rows. The task has already added `seen` rows to its totals."""
    if steps.undo:
        undo_rows(
            source, source_pitch, target, target_pitch, rows, channels,
            steps, vectors, residual, x, totals, seen,
        )  # fmt: skip
    elif steps.affine:
        apply_rows(source, source_pitch, target, target_pitch, rows, channels, steps, vectors, residual)
        if steps.measure:
            measure_rows(target, target_pitch, target, target_pitch, rows, channels, steps, totals, seen)
    elif steps.measure:
        measure_rows(source, source_pitch, target, target_pitch, rows, channels, steps, totals, seen)
    else:
        copy_rows(source, source_pitch, target, target_pitch, rows, channels, steps.bypass)
