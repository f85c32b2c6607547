"""From lax's convolutions, products, pools and repeats to our ops."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcnn.compiler.constants import known
from jaxcnn.compiler.graph import Node, Value, call, compact, is_reshape, reshaped, scalar, transposed
from jaxcnn.compiler.layouts import View, arranged, mark_maps, shows_map, storage_order
from jaxcnn.ops.convolution import INPUT, KERNEL, OUTPUT, Convolution, flipped, regrouped
from jaxcnn.ops.gradient import Gradient
from jaxcnn.ops.moments import Differentiable, Moments
from jaxcnn.ops.pooling import MaxPool, WindowSum
from jaxcnn.ops.primitive import Op
from jaxcnn.window import Window

DTYPES = jnp.float32, jnp.bfloat16, jnp.float16
POOLS = "reduce_window_max", "reduce_window_sum", "select_and_scatter_add"


def _obstacle(node: Node) -> str:
    """Why the kernels cannot take a node's arrays, if they cannot."""
    values = *node.inputs, node.output
    if other := next((value.dtype for value in values if value.dtype not in DTYPES), None):
        node.note = f"the kernels have no {other}"
    elif not all(value.size for value in values):
        node.note = "an array is empty"
    elif isinstance(node.params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset):
        node.note = "it asks for an algorithm"
    return node.note


def _operands(node: Node) -> list[Value]:
    dtype = node.output.dtype
    return [
        v if v.dtype == dtype else call(lax.convert_element_type, v, new_dtype=dtype) for v in node.inputs
    ]


def _apply(op: Op, x: Value, *others: Value) -> Value:
    return mark_maps(call(op, x, *others), x)


def ours(node: Node) -> None:
    """An op that is ours already needs no lifting."""
    gives_vectors = (
        isinstance(node.op, Moments | Differentiable) or getattr(node.op, "solve_for", 0) == KERNEL
    )
    if isinstance(node.op, Op) and not gives_vectors and node.output.ndim == node.inputs[0].ndim > 1:
        mark_maps(node.output, node.inputs[0])


def convolution(node: Node) -> Value | None:
    """`conv_general_dilated` is a convolution or one of its two gradients, whichever suits its arrays."""
    if node.name != "conv_general_dilated" or _obstacle(node):
        return None
    if not 3 <= node.output.ndim <= 5:
        node.note = "the kernels take 1, 2 or 3 spatial axes"
        return None
    (lhs, rhs), params = _operands(node), node.params
    (batch, feature, *space), (outputs, inputs, *taps), out = params["dimension_numbers"]
    size = tuple(rhs.shape[axis] for axis in taps)
    make = functools.partial(Convolution, precision=params["precision"])
    is_image = shows_map(rhs) or math.prod(size) > math.prod(node.output.shape[axis] for axis in out[2:])
    if params["batch_group_count"] > 1 or (
        feature < batch and is_image and params["feature_group_count"] == 1
    ):
        x, y = arranged(lhs, (feature, *space, batch)), arranged(rhs, (inputs, *taps, outputs))
        result = _kernel_gradient(x, y, params, tuple(node.output.shape[axis] for axis in out[2:]), make)
        return transposed(result, np.argsort((*out[2:], out[0], out[1])))
    x, groups = arranged(lhs, (batch, *space, feature)), params["feature_group_count"]
    is_reversed = rhs.name == "rev" and set(rhs.params["dimensions"]) == set(taps)
    spread, strides, dilation = (tuple(params[n]) for n in ("lhs_dilation", "window_strides", "rhs_dilation"))
    window = Window(x.shape[1:-1], size, strides, dilation, tuple(map(tuple, params["padding"])))
    pairs = _transposed_padding(window)
    is_transposed = max(spread) > 1 or (is_reversed and outputs < inputs and groups == 1)
    if is_transposed and max(strides) == 1 and min(low for low, _ in pairs) >= 0:
        kernel = arranged(rhs.inputs[0] if is_reversed else rhs, (*taps, outputs, inputs))
        kernel = kernel if is_reversed else call(flipped, kernel)
        window = Window(tuple(node.output.shape[axis] for axis in out[2:]), size, spread, dilation, pairs)
        kernel = kernel if groups == 1 else call(regrouped, kernel, groups=groups)
        result = _apply(make(window, groups, INPUT), x, kernel)
    else:
        x, window = _padded(x, window, spread)
        result = _apply(make(window, groups), x, arranged(rhs, (*taps, inputs, outputs)))
    return transposed(result, np.argsort((out[0], *out[2:], out[1])))


def _kernel_gradient(x: Value, y: Value, params: Any, size: tuple[int, ...], make: Any) -> Value:
    """The window is an image, and the result is a kernel."""
    spread, stride, dilation = (tuple(params[n]) for n in ("lhs_dilation", "rhs_dilation", "window_strides"))
    window = Window(x.shape[1:-1], size, stride, dilation, tuple(map(tuple, params["padding"])))
    groups = params["batch_group_count"]
    pairs = _transposed_padding(window)
    if max(spread) > 1 == max(stride) == groups and min(low for low, _ in pairs) >= 0:
        # That of a transposed convolution, where the two images trade places.
        window = _fitted(Window(y.shape[1:-1], size, spread, dilation, pairs), x.shape[1:-1])
        result = call(flipped, call(make(window, 1, KERNEL), y, x))
        return transposed(result, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    x, window = _padded(x, window, spread, keep_high=True)
    return call(make(_fitted(window, y.shape[1:-1]), groups, KERNEL), x, y)


def _transposed_padding(window: Window) -> tuple[tuple[int, int], ...]:
    axes = zip(window.span, window.padding, strict=True)
    return tuple((span - 1 - low, span - 1 - high) for span, (low, high) in axes)


def _fitted(window: Window, output: Sequence[int]) -> Window:
    """The window with the high padding that gives just this output."""
    axes = zip(window.input, window.span, window.stride, window.padding, output, strict=True)
    padding = tuple((low, (m - 1) * s + span - n - low) for n, span, s, (low, _), m in axes)
    return dataclasses.replace(window, padding=padding)


def _padded(x: Value, window: Window, spread: Sequence[int], keep_high: bool = False) -> tuple[Value, Window]:
    """Crop, and put zeros between the cells, in a step of its own."""
    axes = zip(window.padding, spread, strict=True)
    config = [(min(low, 0), 0 if keep_high else min(high, 0), s - 1) for (low, high), s in axes]
    if not any(map(any, config)):
        return x, window
    if any(
        (n - 1) * s + 1 + low + high < 1
        for n, s, (low, high, _) in zip(window.input, spread, config, strict=True)
    ):
        config = [
            (*pair, s - 1) for pair, s in zip(window.padding, spread, strict=True)
        ]  # nothing would be left
    x = call(lax.pad, x, scalar(0, x.dtype), padding_config=((0, 0, 0), *config, (0, 0, 0)))
    rest = tuple((a - low, b - high) for (a, b), (low, high, _) in zip(window.padding, config, strict=True))
    return x, dataclasses.replace(window, input=x.shape[1:-1], padding=rest)


def product(node: Node) -> Value | None:
    """A product with a matrix, along the axis that is stored last, is a convolution of one cell."""
    if node.name != "dot_general" or _obstacle(node):
        return None
    operands, (summed, (batched, _)) = _operands(node), node.params["dimension_numbers"]
    # The data is the operand with more axes, or else the one that was computed.
    side = max(
        (0, 1),
        key=lambda i: (operands[i].ndim, shows_map(operands[i]), bool(View.of(operands[i]).array.node)),
    )
    x, matrix = operands[side], operands[1 - side]
    order = storage_order(x)
    if batched or len(summed[0]) != 1 or matrix.ndim != 2 or x.ndim > 5 or order[-1] != summed[side][0]:
        node.note = "it is no product of channels with a matrix"
        return None
    (inputs,), cell = summed[1 - side], (1,) * (x.ndim - 2)
    x, is_plain = arranged(x, order), storage_order(matrix)[0] == inputs
    kernel = arranged(matrix, (inputs, 1 - inputs) if is_plain else (1 - inputs, inputs))
    window = Window.over(x.shape[1:-1], 1, 1, 0, 1)
    op = Convolution(window, 1, OUTPUT if is_plain else INPUT, node.params["precision"], is_product=True)
    result = _apply(op, x, reshaped(kernel, cell + kernel.shape))
    free = list(np.argsort(order[:-1]))
    return transposed(result, [x.ndim - 1, *free] if side else [*free, x.ndim - 1])


def _as_image(x: Value, is_still: Sequence[bool]) -> tuple[list[int], list[int], tuple[int, ...]] | None:
    """An order of the axes with a batch first and channels last; the spatial ones; and the shape so made.

    The batch and the channels are axes along which the window is still.
    """
    order = storage_order(x)
    still = [axis for axis in order if is_still[axis]]
    channels = still[-1:] if len(still) > 1 or still != order[:1] or x.ndim > 3 else still
    others = [axis for axis in order if axis not in channels]
    count = 1 if others and is_still[others[0]] else 0
    while count < len(others) - 1 and is_still[others[count]] and x.shape[others[count]] == 1 and x.ndim > 4:
        count += 1  # left by vmap
    space = others[count:]
    sizes = [
        math.prod(x.shape[axis] for axis in axes)
        for axes in (others[:count], *([a] for a in space), channels)
    ]
    return (others + channels, space, tuple(sizes)) if 1 <= len(space) <= 3 else None


def pool(node: Node, pooled: dict[Any, Value]) -> Value | None:
    """`reduce_window` by maximum or sum, and the gradient of the first. `pooled` holds those so far."""
    if node.name not in POOLS or _obstacle(node):
        return None
    x, params = node.inputs[-1], node.params
    ones = (1,) * x.ndim
    fields = params["window_dimensions"], params["window_strides"], params.get("window_dilation", ones)
    padding = tuple(map(tuple, params["padding"]))
    image = _as_image(
        x, [(k, s, pair) == (1, 1, (0, 0)) for k, s, _, pair in zip(*fields, padding, strict=True)]
    )
    is_plain = tuple(params.get("base_dilation", ones)) == ones and min(map(min, padding)) >= 0
    if image is None or not is_plain or params.get("select_prim", lax.ge_p) is not lax.ge_p:
        node.note = "the kernels have no such window"
        return None
    order, space, shape = image
    size, stride, dilation = (tuple(field[axis] for axis in space) for field in fields)
    window = Window(shape[1:-1], size, stride, dilation, tuple(padding[axis] for axis in space))
    x = arranged(x, order, shape)
    op = WindowSum(window) if node.name == "reduce_window_sum" else MaxPool(window)
    if (op, x) not in pooled:
        pooled[op, x] = _apply(op, x)
    result = pooled[op, x]
    if node.name == "select_and_scatter_add":
        cotangent = arranged(node.inputs[0], order, result.shape)
        result = _apply(Gradient(MaxPool(window), (True,)), x, result.siblings[1], cotangent)
    return transposed(reshaped(result, (node.output.shape[axis] for axis in order)), np.argsort(order))


def upsampling(node: Node) -> Value | None:
    """Each cell repeated along some axes: by a broadcast and a reshape, or by a gather."""
    if node.name not in ("reshape", "gather") or node.output.dtype not in DTYPES or not node.output.size:
        return None
    x = _gathered(node) if node.name == "gather" else _broadcast(node.output)
    if x is None or not shows_map(x):
        return None
    factors = [m // n for m, n in zip(node.output.shape, x.shape, strict=True)]
    if (image := _as_image(x, [factor == 1 for factor in factors])) is None:
        return None
    order, space, shape = image
    x, sizes = arranged(x, order, shape), [factors[axis] for axis in space]
    if isinstance(x.op, WindowSum) and x.op.is_upsampling and x.op.weight == 1:  # along other axes
        x, sizes = x.inputs[0], [a * b for a, b in zip(sizes, x.op.window.size, strict=True)]
    window = Window.over([node.output.shape[axis] for axis in space], sizes, sizes, 0, 1)
    result = _apply(WindowSum(window, transposed=True), x)
    return transposed(reshaped(result, (node.output.shape[axis] for axis in order)), np.argsort(order))


def _broadcast(result: Value) -> Value | None:
    """What a reshaped broadcast repeats the cells of, if that is what it does."""
    if not is_reshape(result) or (small := compact(wide := result.inputs[0])).size == wide.size:
        return None
    parts = [(n, m == 1) for n, m in zip(wide.shape, small.shape, strict=True) if n > 1]
    sizes = []
    for size in result.shape:  # each axis must be some of the source's, and then some that are broadcast
        cells = repeats = 1
        while cells * repeats < size:
            n, is_broadcast = parts.pop(0)
            if not is_broadcast and repeats > 1:
                return None
            cells, repeats = (cells, repeats * n) if is_broadcast else (cells * n, repeats)
        if cells * repeats != size:
            return None
        sizes.append(cells)
    return reshaped(small, sizes)


def _gathered(node: Node) -> Value | None:
    """What a gather repeats the cells of, if that is what it does."""
    (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or indices.shape[1:] != (1,) or node.output.ndim != x.ndim:
        return None
    (axis,), count = numbers.start_index_map, indices.size
    others = tuple(other for other in range(x.ndim) if other != axis)
    is_take = (tuple(numbers.offset_dims), tuple(numbers.collapsed_slice_dims)) == (others, (axis,))
    if not is_take or node.output.shape != (*x.shape[:axis], count, *x.shape[axis + 1 :]):
        return None
    cells = known(indices)
    repeats = np.arange(x.shape[axis]).repeat(count // x.shape[axis])
    return (
        x if cells is not None and count > x.shape[axis] and np.array_equal(cells.ravel(), repeats) else None
    )
