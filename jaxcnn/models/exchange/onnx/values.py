"""A graph of ONNX operators, made of the compiler's nodes and values.

jaxcnn's arrays are channels-last and ONNX's are channels-first. So a value here may be a `View`: a stored
array whose axes the program sees in another order. A rule asks for its operands `arranged` as its operator
wants them, which costs nothing if they are stored so, and gives a view of the result. A `Broadcast` waits
likewise, since most operators broadcast by themselves.
"""

import itertools
import operator as operators
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.compiler.graph import Node, Value, with_results

Axes = Sequence[int]
Sizes = Sequence[Any]  # whole numbers, or JAX's expressions in the batch size
ABSENT = Value((), None)  # an optional input that is left out


class Operator(NamedTuple):
    name: str


class Lacking(Exception):
    """A rule cannot take this case of its operation. The argument describes the case."""


def stored_type(dtype: Any) -> Any:
    """16-bit floats are widened, since few runtimes have operators for them."""
    return np.dtype("float32") if dtype in (jnp.bfloat16, jnp.float16) else dtype


def placeholder(type: Any) -> Value:
    """An input of a graph, with this shape and dtype."""
    return Value(type.shape, stored_type(type.dtype))


def constant(cells: Any, dtype: Any = None) -> Value:
    """A value that is known. A random key stays JAX's array, for working out what follows from it."""
    if isinstance(getattr(cells, "dtype", np.dtype(int)), np.dtype):
        cells = np.asarray(cells, dtype)
        cells = np.asarray(cells, stored_type(cells.dtype))
    return Value(cells.shape, cells.dtype, constant=cells)


def integers(numbers: Iterable[int]) -> Value:
    """Axes or sizes, as an operator takes them."""
    return constant(list(numbers), np.int64)


def is_known(*values: Value) -> bool:
    return all(value.constant is not None for value in values)


def is_static(shape: Sizes) -> bool:
    return all(isinstance(size, int | np.integer) for size in shape)


def operator(
    name: str, inputs: Sequence[Value], shape: Sizes | None = None, dtype: Any = None, **settings: Any
) -> Value:
    """The result of a new node: by default of the first input's shape and dtype."""
    shape, dtype = inputs[0].shape if shape is None else shape, inputs[0].dtype if dtype is None else dtype
    return _node(name, list(map(arranged, inputs)), shape, stored_type(dtype), **settings)


def _node(name: str, inputs: list[Value], shape: Sizes, dtype: Any, **settings: Any) -> Value:
    return with_results(Node(Operator(name), inputs, settings), [Value(tuple(shape), np.dtype(dtype))])


def picked(items: Sequence[Any], order: Iterable[int]) -> tuple[Any, ...]:
    """The items at these places."""
    return tuple(items[axis] for axis in order)


def inverse(order: Axes) -> tuple[int, ...]:
    return tuple(np.argsort(order).tolist())


def order_of(value: Value) -> tuple[int, ...]:
    """The order in which its axes are stored."""
    if value.name == "Broadcast":
        return order_of(value.inputs[0])
    return inverse(value.params["perm"]) if value.name == "View" else tuple(range(value.ndim))


def stored(value: Value) -> Value:
    """The array behind a view."""
    return arranged(value, order_of(value))


def seen(array: Value, order: Axes) -> Value:
    """The value which, arranged in this order, is this array."""
    return transposed(array, inverse(order))


def transposed(value: Value, order: Axes) -> Value:
    """A view with the axes in another order."""
    shape = picked(value.shape, order)
    if value.name == "Broadcast":
        return broadcast(transposed(value.inputs[0], order), shape)
    if value.name == "View":
        value, order = value.inputs[0], picked(value.params["perm"], order)
    if list(order) == sorted(order):
        return value
    if is_known(value):
        return constant(value.constant.transpose(order))
    return _node("View", [value], shape, value.dtype, perm=tuple(map(int, order)))


def arranged(value: Value, order: Axes | None = None) -> Value:
    """An array that holds the value with its axes in this order, by default their own."""
    value = value if order is None else transposed(value, order)
    if value.name == "Broadcast":
        small = arranged(value.inputs[0])
        wanted = [1 if n == m else n for n, m in zip(value.shape, small.shape, strict=True)]
        return operator("Expand", [small, sizes(wanted)], value.shape)
    if value.name != "View":
        return value
    (array,), order = value.inputs, value.params["perm"]
    if (moving := [axis for axis in order if array.shape[axis] != 1]) == sorted(moving):
        return _reshaped(array, value.shape)
    if array.name == "Transpose":
        return arranged(array.inputs[0], picked(array.params["perm"], order))
    return operator("Transpose", [array], value.shape, perm=order)


def channels_first(x: Value) -> tuple[int, ...]:
    """The order in which ONNX wants the axes of a feature map."""
    return 0, x.ndim - 1, *range(1, x.ndim - 1)


def entering(x: Value) -> Value:
    """An input, stored as the first convolution will want it."""
    return seen(arranged(x, channels_first(x)), channels_first(x))


def broadcast(value: Value, shape: Sizes) -> Value:
    """The value repeated along its axes of size one."""
    if value.shape == tuple(shape):
        return value
    small = value.inputs[0] if value.name == "Broadcast" else value
    small = reshaped(small, (1,) * (len(shape) - small.ndim) + small.shape)
    if is_known(small) and is_static(shape):
        return constant(np.broadcast_to(small.constant, shape))
    return _node("Broadcast", [small], shape, value.dtype)


def compact(value: Value) -> Value:
    """The value with size one along each axis over which it is known to repeat."""
    value = value.inputs[0] if value.name == "Broadcast" else value
    if not is_known(value):
        return value
    cells = value.constant
    for axis in range(value.ndim):
        cells = first if (cells == (first := cells.take([0], axis))).all() else cells
    return constant(cells)


def reshaped(value: Value, shape: Sizes) -> Value:
    """The same cells in another shape. Axes that only split or merge stay where they are stored."""
    shape, order = tuple(shape), order_of(value)
    if value.shape == shape:
        return value
    old, new = _groups(value.shape, shape), _groups(shape, value.shape)
    moving = [axis for axis in order if axis in old]
    groups = list(dict.fromkeys(old[axis] for axis in moving))
    if is_known(value) or moving != [axis for group in groups for axis in old if old[axis] == group]:
        return _reshaped(arranged(value), shape)
    places, last = [axis for group in groups for axis in new if new[axis] == group], len(shape) - 1
    for axis in (axis for axis in reversed(range(len(shape))) if axis not in new):
        # An axis of size one goes where a feature map has it, since it may yet be broadcast.
        places.insert(
            1 if axis == last else len(places) if axis + 1 == last else places.index(axis + 1), axis
        )
    return seen(_reshaped(stored(value), picked(shape, places)), places)


def _groups(shape: Sizes, other: Sizes) -> dict[int, int]:
    """For each axis not of size one: how many of the runs of axes that both shapes share lie before it."""
    ends, groups, count = list(itertools.accumulate(other, operators.mul)), {}, 0
    for axis, end in enumerate(itertools.accumulate(shape, operators.mul)):
        if shape[axis] != 1:
            groups[axis] = count
            count += end in ends
    return groups


def unshaped(array: Value) -> Value:
    """The array before any reshape."""
    return array.inputs[0] if array.name == "Reshape" else array


def _reshaped(array: Value, shape: Sizes) -> Value:
    array = array if array.shape == tuple(shape) else unshaped(array)
    if array.shape == tuple(shape):
        return array
    if is_known(array):
        return constant(array.constant.reshape(shape))
    wanted = list(shape)
    if len(free := [axis for axis, size in enumerate(shape) if not is_static([size])]) == 1:
        wanted[free[0]] = 0 if free == [0] and shape[0] == array.shape[0] else -1  # 0 keeps a size
    return operator("Reshape", [array, sizes(wanted)], shape)


def sizes(shape: Sizes) -> Value:
    """A shape, as an operator takes it. Its symbolic sizes are multiples of the batch size."""
    if is_static(shape):
        return integers(shape)
    factors = [0 if is_static([size]) else _batches_in(size) for size in shape]
    batch = _node("Shape", [], [1], np.int64, end=1)  # of the model's first input
    multiples = operator("Mul", [integers(factors), batch])
    return operator("Add", [multiples, integers(0 if f else n for f, n in zip(factors, shape, strict=True))])


def _batches_in(size: Any) -> int:
    (batch,) = jax.export.symbolic_shape("batch", scope=size.scope)
    factor = size // batch
    if not is_static([factor]) or factor * batch != size:
        raise Lacking(f"with an axis of size {size}")
    return factor
