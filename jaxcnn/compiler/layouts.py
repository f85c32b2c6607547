"""Keeping feature maps channels-last, however the program views them.

A convolution's result is `(batch, *spatial, channels)`, and a program may want it transposed or reshaped. The
rules here move each such view past the operations that follow, so that it cancels at the next convolution.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax import lax

from jaxcnn.compiler.graph import (
    ELEMENTWISE,
    Node,
    Value,
    ancestors,
    call,
    compact,
    is_reshape,
    reshaped,
    transposed,
    with_results,
)
from jaxcnn.window import Shape

REDUCTIONS = {"reduce_sum": lax.reduce_sum, "reduce_max": lax.reduce_max, "reduce_min": lax.reduce_min}
# For each primitive that works along axes: its settings with an entry for each, and one that names some.
_ALONG_AXES = {
    "concatenate": ((), "dimension"),
    "pad": (("padding_config",), None),
    "rev": ((), "dimensions"),
    "slice": (("start_indices", "limit_indices", "strides"), None),
    "split": ((), "axis"),
}


class Run(NamedTuple):
    """An axis of a stored array, or a factor of one."""

    size: int
    stride: int


class View(NamedTuple):
    """A stored array whose cells are read in the order of `runs`, the slowest first."""

    array: Value
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, value: Value) -> Self:
        """What a value is, behind its reshapes and transposes."""
        if value.size and is_reshape(value):
            return cls.of(value.inputs[0])
        if value.size and value.name == "transpose":
            inner = cls.of(value.inputs[0])
            if (axes := inner.along(value.inputs[0].shape)) is not None:
                return cls(
                    inner.array, tuple(run for axis in value.params["permutation"] for run in axes[axis])
                )
        runs = (Run(n, math.prod(value.shape[axis + 1 :])) for axis, n in enumerate(value.shape) if n > 1)
        return cls(value, tuple(runs))

    def along(self, shape: Shape) -> list[list[Run]] | None:
        """The runs that make each axis of this shape, if they divide so."""
        runs = list(self.runs)
        axes: list[list[Run]] = [[] for _ in shape]
        for size, parts in zip(shape, axes, strict=True):
            while size > 1:
                run = runs.pop(0)
                if size % run.size and run.size % size:
                    return None
                if run.size > size:
                    runs.insert(0, Run(run.size // size, run.stride))
                    run = Run(size, run.stride * run.size // size)
                parts.append(run)
                size //= run.size
        return axes

    def axis_of(self, run: Run) -> int:
        """The stored axis that a run is part of."""
        shape = self.array.shape
        return next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= run.stride)

    def value(self, shape: Iterable[int]) -> Value:
        """The view as an array, by one transpose at most."""
        order = _as_stored(self.runs)
        stored = reshaped(self.array, (self.runs[i].size for i in order))
        return reshaped(transposed(stored, np.argsort(order)), shape)


def _as_stored(runs: Sequence[Run]) -> list[int]:
    return sorted(range(len(runs)), key=lambda i: -runs[i].stride)


def arranged(value: Value, order: Iterable[int], shape: Iterable[int] | None = None) -> Value:
    """The value transposed and then reshaped. That costs nothing if it is stored so."""
    value = transposed(value, order)
    return View.of(value).value(value.shape if shape is None else shape)


def storage_order(value: Value) -> list[int]:
    """The value's axes, from the slowest in memory to the fastest. Those of size one keep their place."""
    axes = View.of(value).along(value.shape) or [[]] * value.ndim
    moving = iter(sorted((a for a, runs in enumerate(axes) if runs), key=lambda a: -axes[a][0].stride))
    return [next(moving) if runs else axis for axis, runs in enumerate(axes)]


def shows_map(value: Value) -> bool:
    """Whether it is a feature map, or a view of one."""
    return View.of(value).array.is_map


def mark_maps(result: Value, source: Value) -> Value:
    """Note that an op's result is a feature map, as is its input and what that follows from cell by cell."""

    def leads_to_source(node: Node) -> bool:
        return node.name in ELEMENTWISE and node.output.shape == source.shape and not node.output.is_map

    if result.size:
        result.is_map = True
        if math.prod(source.shape[1:-1]) > 1:
            for node in ancestors([source], leads_to_source):
                for value in node.output, *node.inputs:
                    value.is_map |= value.shape == source.shape and compact(value) is value
            source.is_map = True
    return result


def cancel_views(node: Node) -> Value | None:
    """A run of reshapes and transposes of a feature map."""
    if (node.name == "transpose" or is_reshape(node.output)) and shows_map(node.inputs[0]):
        view = View.of(node.output)
        return None if view.array is node.output else view.value(node.output.shape)
    return None


def elementwise(node: Node) -> Value | None:
    """Work cell by cell is done on the stored array, with the other operands arranged to match."""
    if node.name not in ELEMENTWISE or node.params.get("sharding") is not None:
        return None
    shape = node.output.shape
    lead = next((View.of(v) for v in node.inputs if v.shape == shape and shows_map(v)), None)
    if lead is None or (axes := lead.along(shape)) is None:
        return None
    runs = [run for parts in axes for run in parts]
    order = _as_stored(runs)
    if lead.array.shape == shape and order == sorted(order):
        node.output.is_map = True
        return None

    def to_match(operand: Value) -> Value:
        small = compact(operand)
        sizes = [
            run.size if n > 1 else 1 for n, parts in zip(small.shape, axes, strict=True) for run in parts
        ]
        # A stored axis is broadcast whole, or not at all.
        kept = {lead.axis_of(run) for run, n in zip(runs, sizes, strict=True) if n > 1}
        whole = tuple(run.size if lead.axis_of(run) in kept else 1 for run in runs)
        small = _broadcast(reshaped(small, sizes), whole)
        small = arranged(small, order, (n if axis in kept else 1 for axis, n in enumerate(lead.array.shape)))
        return _broadcast(small, lead.array.shape) if operand.shape == shape else small

    stored = Node(node.op, [to_match(v) if v.ndim else v for v in node.inputs], node.params)
    with_results(stored, [Value(lead.array.shape, node.output.dtype)]).is_map = True
    return View(stored.output, lead.runs).value(shape)


def _broadcast(value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    return call(lax.broadcast_in_dim, value, shape=shape, broadcast_dimensions=tuple(range(len(shape))))


def reduction(node: Node) -> Value | None:
    """Whole stored axes are reduced first. What is left is small."""
    if node.name not in REDUCTIONS or node.inputs[0].is_map or not shows_map(node.inputs[0]):
        return None
    view, reduce = View.of(node.inputs[0]), REDUCTIONS[node.name]
    if (axes := view.along(node.inputs[0].shape)) is None:
        return None
    kept = [run for axis, parts in enumerate(axes) if axis not in node.params["axes"] for run in parts]
    partly = {view.axis_of(run) for run in kept}
    whole = [
        a
        for a, n in enumerate(view.array.shape)
        if a not in partly and (n > 1 or 0 < a < view.array.ndim - 1)
    ]
    left = sorted((r for parts in axes for r in parts if view.axis_of(r) in partly), key=lambda r: -r.stride)
    result = call(reduce, view.array, axes=tuple(whole)) if whole else view.array
    result.is_map |= view.array.ndim > 2 and whole == [view.array.ndim - 1]  # each cell has kept its place
    result = reshaped(result, (run.size for run in left))
    if rest := tuple(i for i, run in enumerate(left) if run not in kept):
        result = call(reduce, result, axes=rest)
    return arranged(result, np.argsort(_as_stored(kept)), node.output.shape)


def along_axes(node: Node) -> list[Value] | None:
    """Slicing, padding and joining are done on the stored arrays."""
    lead = next((value for value in node.inputs if value.ndim and shows_map(value)), None)
    if node.name not in _ALONG_AXES or lead is None:
        return None
    order, (for_each, naming), params = storage_order(lead), _ALONG_AXES[node.name], dict(node.params)
    for name in for_each:
        params[name] = params[name] and tuple(params[name][axis] for axis in order)
    if naming:
        named: Any = params[naming]
        params[naming] = tuple(map(order.index, named)) if np.ndim(named) else order.index(named)
    stored = Node(node.op, [arranged(value, order) if value.ndim else value for value in node.inputs], params)
    with_results(stored, [Value(tuple(v.shape[axis] for axis in order), v.dtype) for v in node.outputs])
    for result in stored.outputs:
        result.is_map = result.size > 0
    return [transposed(result, np.argsort(order)) for result in stored.outputs]
