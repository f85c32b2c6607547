"""Rules for operations that move cells: reshaping, slicing, joining, padding and gathering."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxcnn.compiler.graph import Value
from jaxcnn.models.exchange.onnx.arithmetic import cast, cellwise
from jaxcnn.models.exchange.onnx.values import (
    Axes,
    Lacking,
    Sizes,
    arranged,
    broadcast,
    compact,
    constant,
    integers,
    is_known,
    is_static,
    operator,
    order_of,
    picked,
    reshaped,
    seen,
    sizes,
    stored,
    transposed,
)

_END = 2**62


def sliced(x: Value, starts: Sizes, limits: Sizes, steps: Axes | None = None) -> Value:
    """`lax.slice`."""
    order, steps = order_of(x), steps or (1,) * x.ndim
    cut = [axis for axis in order if (starts[axis], limits[axis], steps[axis]) != (0, x.shape[axis], 1)]
    if not cut:
        return x

    def index(place: Any, axis: int) -> int:
        if is_static([place]):
            return place
        if not is_static([from_end := place - x.shape[axis]]):
            raise Lacking(f"at {place} of {x.shape[axis]} cells")
        return from_end or _END

    shape = [(end - start + step - 1) // step for start, end, step in zip(starts, limits, steps, strict=True)]
    bounds = [[index(places[axis], axis) for axis in cut] for places in (starts, limits)]
    settings = map(integers, [*bounds, map(order.index, cut), picked(steps, cut)])
    return seen(operator("Slice", [stored(x), *settings], picked(shape, order)), order)


def _along(x: Value, axis: int, start: Any, limit: Any, step: int = 1) -> Value:
    def but(others: Sizes, own: Any) -> list[Any]:
        return [*others[:axis], own, *others[axis + 1 :]]

    return sliced(x, but([0] * x.ndim, start), but(x.shape, limit), but([1] * x.ndim, step))


def reversed_along(x: Value, axes: Axes) -> Value:
    """`lax.rev`."""
    if is_known(x):
        return constant(np.flip(x.constant, tuple(axes)))
    order, back = order_of(x), [-1] * len(axes)
    settings = map(integers, [back, [-_END] * len(axes), map(order.index, axes), back])
    return seen(operator("Slice", [stored(x), *settings]), order)


def padded(x: Value, pairs: Sequence[Sequence[int]], filler: Value) -> Value:
    """`lax.pad` with a low and a high amount for each axis. One below zero crops."""
    x = sliced(
        x,
        [max(-low, 0) for low, _ in pairs],
        [n + min(high, 0) for n, (_, high) in zip(x.shape, pairs, strict=True)],
    )
    order = order_of(x)
    lows, highs = np.maximum(picked(pairs, order), 0).T.tolist()
    if not any(lows + highs):
        return x
    shape = [low + n + high for low, n, high in zip(lows, picked(x.shape, order), highs, strict=True)]
    return seen(operator("Pad", [stored(x), integers(lows + highs), filler], shape), order)


def pad(out: Value, x: Value, filler: Value, *, padding_config: Any) -> Value:
    for axis, (_, _, between) in enumerate(padding_config):
        if between:  # each cell gets an axis of its own, which is padded
            before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            pairs = [(0, between * (other == axis + 1)) for other in range(x.ndim + 1)]
            x = padded(reshaped(x, (*before, n, 1, *after)), pairs, filler)
            x = _along(
                reshaped(x, (*before, n * (between + 1), *after)), axis, 0, n * (between + 1) - between
            )
    return padded(x, [entry[:2] for entry in padding_config], filler)


def concatenate(out: Value, *parts: Value, dimension: int) -> Value:
    parts = tuple(part for part in parts if part.shape[dimension] != 0)
    if len(parts) == 1:
        return parts[0]
    order = order_of(max(parts, key=lambda part: (not is_known(part), sum(n != 1 for n in part.shape))))
    arrays = [arranged(part, order) for part in parts]
    return seen(operator("Concat", arrays, picked(out.shape, order), axis=order.index(dimension)), order)


def stack(out: Value, *parts: Value, axis: int) -> Value:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    return concatenate(out, *(reshaped(part, shape) for part in parts), dimension=axis)


def split(out: Value, x: Value, *, axis: int, sizes: Sizes | None = None) -> list[Value]:
    """`split`, and without sizes `unstack`."""
    cuts = itertools.pairwise(itertools.accumulate(sizes or [1] * x.shape[axis], initial=0))
    return [reshaped(_along(x, axis, *cut), part.shape) for cut, part in zip(cuts, out.siblings, strict=True)]


def tile(out: Value, x: Value, *, reps: Sizes) -> Value:
    order = order_of(x)
    return seen(operator("Tile", [stored(x), sizes(picked(reps, order))], picked(out.shape, order)), order)


def broadcast_in_dim(out: Value, x: Value, *, broadcast_dimensions: Axes, **_: Any) -> Value:
    small = transposed(x.inputs[0] if x.name == "Broadcast" else x, np.argsort(broadcast_dimensions).tolist())
    lengths = dict(zip(sorted(broadcast_dimensions), small.shape, strict=True))
    return broadcast(reshaped(small, [lengths.get(axis, 1) for axis in range(out.ndim)]), out.shape)


def reshape(out: Value, x: Value, *, dimensions: Axes | None = None, **_: Any) -> Value:
    x = x if dimensions is None else transposed(x, dimensions)
    return _enlarged(x, out.shape) or reshaped(x, out.shape)


def _enlarged(x: Value, shape: Sizes) -> Value | None:
    """A broadcast axis that merges into the one before repeats each cell, which is a `Resize`."""
    if x.name != "Broadcast" or is_known(small := x.inputs[0]) or x.dtype.kind != "f":
        return None
    axis, *others = (axis for axis in range(x.ndim) if small.shape[axis] != x.shape[axis])
    merged = (*x.shape[: axis - 1], math.prod(x.shape[axis - 1 : axis + 1]), *x.shape[axis + 1 :])
    if others or axis < 2 or merged != tuple(shape) or not is_static(shape[axis - 1 : axis]):
        return None
    small = reshaped(small, small.shape[:axis] + small.shape[axis + 1 :])
    array, order = stored(small), order_of(small)
    factors = np.where(np.array(order) == axis - 1, x.shape[axis], 1)
    if array.name == "Resize":
        array, factors = array.inputs[0], factors * array.inputs[2].constant
    inputs = [array, constant([], np.float32), constant(factors, np.float32)]
    settings: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return seen(operator("Resize", inputs, picked(shape, order), **settings), order)


def iota(out: Value, *, dimension: int, **_: Any) -> Value:
    count = out.shape[dimension]
    if is_static([count]):
        line = constant(np.arange(count))
    else:
        line = operator("Range", [constant(0), reshaped(sizes([count]), ()), constant(1)], [count])
    return broadcast_in_dim(out, cast(line, out.dtype), broadcast_dimensions=[dimension])


def _taken(x: Value, axis: int, indices: Value) -> Value:
    """The cells at a row of indices along an axis."""
    if is_known(indices) and len(steps := np.unique(np.diff(indices.constant))) == 1 and steps[0] > 0:
        return _along(x, axis, int(indices.constant[0]), int(indices.constant[-1]) + 1, int(steps[0]))
    order = order_of(x)
    shape = [indices.size if other == axis else x.shape[other] for other in order]
    indices = cast(indices, np.int64)
    return seen(operator("Gather", [stored(x), indices], shape, axis=order.index(axis)), order)


def _clipped(start: Value, last: Any) -> Value:
    """XLA moves a slice that would stick out, where ONNX would fail or cut it short."""
    if not is_static([last]):
        return start
    if is_known(start):
        return constant(start.constant.clip(0, last))
    return cellwise("Clip", start, constant(0, start.dtype), constant(last, start.dtype))


def _window(x: Value, axis: int, start: Value, size: Any) -> Value:
    start = _clipped(reshaped(start, ()), x.shape[axis] - size)
    if is_known(start):
        return _along(x, axis, int(start.constant), int(start.constant) + size)
    return _taken(x, axis, cellwise("Add", start, constant(np.arange(size), start.dtype)))


def dynamic_slice(out: Value, x: Value, *starts: Value, slice_sizes: Sizes) -> Value:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        x = x if size == x.shape[axis] else _window(x, axis, start, size)
    return x


def gather(
    out: Value, x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Sizes, mode: Any, **_: Any
) -> Value:
    """Slices, and a row of indices for each of some axes: what indexing and `jnp.take` make."""
    numbers, cells, rows = dimension_numbers, indices.shape[:-1], {}
    if numbers.operand_batching_dims:
        raise Lacking("with other indices for each example, as from take_along_axis")
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP  # with NaN, where ONNX Runtime raises an error
    starts = dict.fromkeys(range(x.ndim), constant(0))
    for column, axis in enumerate(numbers.start_index_map):
        start = (
            constant(indices.constant[..., column])
            if is_known(indices)
            else _along(indices, len(cells), column, column + 1)
        )
        starts[axis] = reshaped(start, cells)
    for axis, start in starts.items():
        last, size = x.shape[axis] - slice_sizes[axis], slice_sizes[axis]
        if fills and is_known(start) and not np.array_equal(start.constant, _clipped(start, last).constant):
            raise Lacking("with an index that is out of range")
        is_lone_row = tuple(numbers.start_index_map) == (axis,) and start.size != 1
        if compact(start).size == 1 and not is_lone_row:
            x = _window(x, axis, compact(start), size)
        elif size == 1:
            rows[axis] = start if fills else _clipped(start, last)
        else:
            raise Lacking("of many windows")
    if len(rows) > 1:  # each must run along an axis of its own, in order, as in `x[::2, ::2]`
        rows = {axis: compact(row) for axis, row in rows.items()}
        varying = [[a for a, n in enumerate(row.shape) if n != 1] for row in rows.values()]
        if varying != [[a] for a, n in enumerate(cells) if n != 1]:
            raise Lacking("with indices that pair up along several axes")
    for axis, row in rows.items():
        x = _taken(x, axis, reshaped(row, [row.size]))
    x = transposed(x, [*rows, *(axis for axis in range(x.ndim) if axis not in rows)])
    window = picked(out.shape, numbers.offset_dims)
    x = broadcast(reshaped(x, (*(cells if rows else [1] * len(cells)), *window)), (*cells, *window))
    return seen(
        x, [*(axis for axis in range(out.ndim) if axis not in numbers.offset_dims), *numbers.offset_dims]
    )


_UNCHANGED = "copy", "name", "optimization_barrier", "sharding_constraint", "stop_gradient", "device_put"
RULES: dict[str, Callable[..., Any]] = {
    **{
        r.__name__: r
        for r in (
            broadcast_in_dim,
            concatenate,
            dynamic_slice,
            gather,
            iota,
            pad,
            reshape,
            split,
            stack,
            tile,
        )
    },
    **dict.fromkeys(_UNCHANGED, lambda out, *operands, **_: operands),
    "dim_as_value": lambda out, dim: cast(reshaped(sizes([dim]), ()), out.dtype),
    "rev": lambda out, x, dimensions: reversed_along(x, dimensions),
    "slice": lambda out, x, start_indices, limit_indices, strides: sliced(
        x, start_indices, limit_indices, strides
    ),
    "squeeze": lambda out, x, dimensions: reshaped(x, out.shape),
    "transpose": lambda out, x, permutation: transposed(x, permutation),
    "unstack": split,
}
