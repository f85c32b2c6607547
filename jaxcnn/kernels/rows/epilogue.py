"""What happens to rows of pixels on their way into or out of a kernel, in place of a pass of its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.rows.activations import ACTIVATIONS, IDENTITY, activate, pull_back
from jaxcnn.kernels.simd.memory import Floats, Maps, as_floats, inline, item_size, routine
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Vector, load, prefetch, rounded, splat, store, store_far, where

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
    for _ in range(rows):
        for c in range(0, length, LANES):
            prefetch(source + (distance + c))
            store_far(target + c, load(source + c, length - c), length - c, bypass)
        source, target = source + source_pitch, target + target_pitch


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
    has_residual, activation, bypass, pitch = steps.residual, steps.activation, steps.bypass, steps.channels
    next_source, next_residual = source + ahead(source_pitch), residual + ahead(target_pitch)
    slope = splat(steps.slope)
    for first in range(0, rows, BLOCK):
        for c in range(0, channels, LANES):
            count, column = channels - c, vectors + c
            mean, gain, bias = (
                load(column, count),
                load(column + pitch, count),
                load(column + 2 * pitch, count),
            )
            for row in range(first, min(first + BLOCK, rows)):
                here, there = row * source_pitch + c, row * target_pitch + c
                prefetch(next_source + here)
                value = (load(source + here, count) - mean) * gain + bias
                if has_residual:
                    prefetch(next_residual + there)
                    value += load(residual + there, count)
                store_far(target + there, activate(value, activation, slope), count, bypass)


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
    has_residual, activation, bypass, pitch = steps.residual, steps.activation, steps.bypass, steps.channels
    next_source, distance, keep = source + ahead(source_pitch), ahead(target_pitch), not steps.discard
    slope, at_zero, at_six = splat(steps.slope), splat(steps.at_zero), splat(steps.at_six)
    has_kinks = steps.at_zero != 0 or steps.at_six != 0
    for first in range(0, rows, BLOCK):
        for c in range(0, channels, LANES):
            count, column = channels - c, vectors + c
            mean, gain, bias = (
                load(column, count),
                load(column + pitch, count),
                load(column + 2 * pitch, count),
            )
            total = weighted = splat(0)
            for row in range(first, min(first + BLOCK, rows)):
                here, there = row * source_pitch + c, row * target_pitch + c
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
            if seen + first:
                total += load(totals + c, count)
                weighted += load(totals + (pitch + c), count)
            store(totals + c, total, count)
            store(totals + (pitch + c), weighted, count)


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
    distance, pitch, bypass = 2 * ahead(source_pitch), steps.channels, steps.bypass
    writes = not (steps.affine or steps.discard)
    if not seen:
        start_moments(source, source_pitch, min(rows, 2 * BLOCK), channels, totals, pitch)
    for first in range(0, rows, 2 * BLOCK):
        height = min(2 * BLOCK, rows - first)
        for c in range(0, channels, LANES):
            count, total, square = channels - c, splat(0), splat(0)
            origin = load(totals + c, count)
            anchor = origin + load(totals + (pitch + c), count)  # the mean so far
            for row in range(first, first + height):
                prefetch(source + (row * source_pitch + c + distance))
                value = load(source + (row * source_pitch + c), count)
                if writes:
                    store_far(target + (row * target_pitch + c), value, count, bypass)
                deviation = rounded(target, value) - anchor
                total += deviation
                square += deviation * deviation
            mean = total * (1 / height)
            square -= total * mean
            square = where(square < 0.0, 0.0, square)  # by rounding
            merge(totals + c, pitch, count, anchor - origin + mean, square, splat(height))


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
