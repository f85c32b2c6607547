"""What happens to rows of pixels on their way into or out of a kernel, in place of a pass of its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.rows.activations import ACTIVATIONS, IDENTITY, RELU, RELU6, activate, pull_back
from jaxcnn.kernels.simd.memory import Floats, Maps, as_floats, inline, item_size, routine
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Vector, load, prefetch, rounded, splat, store, store_far, where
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


# The passes below go down a column of vectors, a block of rows at a time. Each inlines its column's loop
# several times: where a setting is known, that copy of the loop has no branch for it.


@inline
def _apply_column(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, count: int,
    steps: Steps, column: Floats, residual: Maps, activation: int, has_residual: bool, bypass: bool,
) -> None:  # fmt: skip
    mean, gain = load(column, count), load(column + steps.channels, count)
    bias, slope = load(column + 2 * steps.channels, count), splat(steps.slope)
    next_source, next_residual = source + ahead(source_pitch), residual + ahead(target_pitch)
    for row in range(rows):
        here, there = row * source_pitch, row * target_pitch
        prefetch(next_source + here)
        value = (load(source + here, count) - mean) * gain + bias
        if has_residual:
            prefetch(next_residual + there)
            value += load(residual + there, count)
        store_far(target + there, activate(value, activation, slope), count, bypass)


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
    kind, adds, far, a, b = steps.activation, steps.residual, steps.bypass, source_pitch, target_pitch
    for first in range(0, rows, BLOCK):
        height = min(BLOCK, rows - first)
        for c in range(0, channels, LANES):
            x, y, z, v = (
                source + (first * a + c),
                target + (first * b + c),
                residual + (first * b + c),
                vectors + c,
            )
            if channels - c < LANES or (kind > RELU6 and (adds or far)):
                _apply_column(x, a, y, b, height, channels - c, steps, v, z, kind, adds, far)
            elif kind > RELU6:
                _apply_column(x, a, y, b, height, LANES, steps, v, z, kind, False, False)
            elif adds or far:
                _apply_column(x, a, y, b, height, LANES, steps, v, z, kind, adds, far)
            else:
                _apply_column(x, a, y, b, height, LANES, steps, v, z, kind, False, False)


@inline
def _undo_column(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, count: int,
    steps: Steps, column: Floats, residual: Maps, x: Maps, totals: Floats, activation: int, is_plain: bool,
) -> None:  # fmt: skip
    mean, gain = load(column, count), load(column + steps.channels, count)
    bias, slope = load(column + 2 * steps.channels, count), splat(steps.slope)
    next_source, distance = source + ahead(source_pitch), ahead(target_pitch)
    at_zero, at_six, has_residual = splat(steps.at_zero), splat(steps.at_six), steps.residual
    keep, bypass = is_plain or not steps.discard, steps.bypass
    has_kinks = not is_plain and (steps.at_zero != 0 or steps.at_six != 0)
    total = weighted = splat(0)
    for row in range(rows):
        here, there = row * source_pitch, row * target_pitch
        prefetch(next_source + here)
        prefetch(x + (there + distance))
        centred, value = load(x + there, count) - mean, load(source + here, count)
        if keep:
            before = centred * gain + bias
            if has_residual:
                prefetch(residual + (there + distance))
                before += load(residual + there, count)
            outer, value = value, pull_back(value, before, activation, slope)
            if has_kinks:
                value = where((before == 0.0) & (abs(at_zero) > 0.0), outer * at_zero, value)
                value = where((before == 6.0) & (at_six > 0.0), outer * at_six, value)
            store_far(target + there, value, count, bypass)
        total += value
        weighted += value * centred
    store(totals, load(totals, count) + total, count)
    store(totals + steps.channels, load(totals + steps.channels, count) + weighted, count)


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
    kind, a, b = steps.activation, source_pitch, target_pitch
    is_plain = not steps.discard and steps.at_zero == 0 and steps.at_six == 0
    for c in range(0, 0 if seen else channels, LANES):
        for row in range(SUMS):
            store(totals + (row * steps.channels + c), splat(0), channels - c)
    for first in range(0, rows, BLOCK):
        height = min(BLOCK, rows - first)
        for c in range(0, channels, LANES):
            outer, at, v, sums = source + (first * a + c), first * b + c, vectors + c, totals + c
            y, z, u = target + at, residual + at, x + at
            if channels - c < LANES or not is_plain:
                _undo_column(outer, a, y, b, height, channels - c, steps, v, z, u, sums, kind, False)
            elif RELU <= kind <= RELU6:
                _undo_column(outer, a, y, b, height, LANES, steps, v, z, u, sums, kind, True)
            else:
                _undo_column(outer, a, y, b, height, LANES, steps, v, z, u, sums, kind, True)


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
    source: Maps, source_pitch: int, rows: int, channels: int, totals: Floats, pitch: int
) -> None:
    """Moments are taken about the rough mean of the first rows, so that a large mean costs no digits."""
    for c in range(0, channels, LANES):
        first, total = load(source + c, channels - c), splat(0)
        for row in range(1, rows):
            total += load(source + (row * source_pitch + c), channels - c) - first
        store(totals + c, first + total * (1 / rows), channels - c)
        for row in range(1, MOMENTS):
            store(totals + (row * pitch + c), splat(0), channels - c)


@inline
def _measure_column(
    source: Maps, source_pitch: int, target: Maps, target_pitch: int, rows: int, count: int,
    totals: Floats, pitch: int, writes: bool, bypass: bool,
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
            store_far(target + row * target_pitch, value, count, bypass)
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
    pitch, far, writes, a, b = (
        steps.channels,
        steps.bypass,
        not (steps.affine or steps.discard),
        source_pitch,
        target_pitch,
    )
    if not seen:
        start_moments(source, source_pitch, min(rows, 2 * BLOCK), channels, totals, pitch)
    for first in range(0, rows, 2 * BLOCK):
        height = min(2 * BLOCK, rows - first)
        for c in range(0, channels, LANES):
            x, y = source + (first * a + c), target + (first * b + c)
            if channels - c < LANES or far or not writes:
                _measure_column(x, a, y, b, height, channels - c, totals + c, pitch, writes, far)
            else:
                _measure_column(x, a, y, b, height, LANES, totals + c, pitch, True, False)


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
