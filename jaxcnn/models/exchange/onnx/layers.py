"""Rules for convolutions, products, pools and norms, in the forms that runtimes fuse."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcnn.compiler.graph import Value
from jaxcnn.models.exchange.onnx.arithmetic import activated, cast, cellwise, folded
from jaxcnn.models.exchange.onnx.moving import padded, reversed_along, sliced
from jaxcnn.models.exchange.onnx.values import (
    Axes,
    Lacking,
    Sizes,
    arranged,
    channels_first,
    constant,
    inverse,
    is_known,
    operator,
    order_of,
    picked,
    reshaped,
    seen,
    stored,
    transposed,
    unshaped,
)
from jaxcnn.ops.epilogue import Epilogue
from jaxcnn.ops.normalisation import GroupNorm, LayerNorm
from jaxcnn.ops.pooling import WindowSum

_NONE = [(0, 0)] * 2  # the padding of the batch and the channels


def _pads(pairs: Any) -> list[int]:
    return np.transpose(pairs).ravel().tolist()


def convolution(
    out: Value, x: Value, kernel: Value, *, dimension_numbers: Any, window_strides: Axes, padding: Any,
    lhs_dilation: Axes, rhs_dilation: Axes, feature_group_count: int, batch_group_count: int, **_: Any,
) -> Value:  # fmt: skip
    """lax lists each array's axes in the order that ONNX stores them in."""
    if batch_group_count > 1 or np.dtype(out.dtype).kind in "iuc":
        raise Lacking("over groups of the batch" if batch_group_count > 1 else f"of {out.dtype}")
    x, kernel = (
        transposed(cast(v, out.dtype), order)
        for v, order in zip((x, kernel), dimension_numbers, strict=False)
    )
    shape, order, taps = (
        picked(out.shape, dimension_numbers.out_spec),
        dimension_numbers.out_spec,
        kernel.shape[2:],
    )
    settings: dict[str, Any] = {"kernel_shape": taps, "dilations": rhs_dilation, "group": feature_group_count}
    if max(lhs_dilation) > 1:
        y = _transposed_convolution(x, kernel, lhs_dilation, padding, **settings)
        return seen(sliced(y, [0] * y.ndim, y.shape, (1, 1, *window_strides)), order)
    is_pointwise = max(*taps, *window_strides, feature_group_count) == 1 and not np.any(padding)
    if is_pointwise and order_of(x)[-1] == 1 and 1 not in (x.shape[1], math.prod(x.shape[2:])):
        # It is stored channels-last, after a layer norm.
        y = _linear(x, 1, transposed(reshaped(kernel, kernel.shape[:2]), (1, 0)))
        return seen(transposed(y, channels_first(y)), order)
    x = padded(x, [*_NONE, *np.minimum(padding, 0).tolist()], constant(0, x.dtype))
    pads = _pads(np.maximum(padding, 0))
    return seen(operator("Conv", [x, kernel], shape, strides=window_strides, pads=pads, **settings), order)


def _transposed_convolution(x: Value, kernel: Value, strides: Axes, padding: Any, **settings: Any) -> Value:
    (outputs, inputs, *taps), groups = kernel.shape, settings["group"]
    kernel = reshaped(reversed_along(kernel, range(2, x.ndim)), (groups, outputs // groups, inputs, *taps))
    kernel = reshaped(
        transposed(kernel, (0, 2, 1, *range(3, x.ndim + 1))), (groups * inputs, outputs // groups, *taps)
    )
    reach = (np.array(taps) - 1) * settings["dilations"]
    cropped, added = (np.maximum(sign * (reach[:, None] - padding), 0) for sign in (1, -1))
    extra = np.minimum(added[:, 1], np.array(strides) - 1)
    added[:, 1] -= extra
    sides = (np.array(x.shape[2:]) - 1) * strides + reach + 1 - cropped.sum(1) + extra
    settings |= {"strides": strides, "pads": _pads(cropped), "output_padding": extra.tolist()}
    y = operator("ConvTranspose", [x, kernel], (x.shape[0], outputs, *sides.tolist()), **settings)
    return padded(y, [*_NONE, *added.tolist()], constant(0, x.dtype))


def product(out: Value, a: Value, b: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    a, b, (summed, batched) = cast(a, out.dtype), cast(b, out.dtype), dimension_numbers
    if not batched[0] and len(summed[0]) == 1 and b.ndim == 2 <= a.ndim:
        return _linear(a, summed[0][0], transposed(b, (summed[1][0], 1 - summed[1][0])))
    left, right = (
        list(string.ascii_lowercase[: a.ndim]),
        list(string.ascii_lowercase[a.ndim : a.ndim + b.ndim]),
    )
    for mine, theirs in zip((*summed[0], *batched[0]), (*summed[1], *batched[1]), strict=True):
        right[theirs] = left[mine]
    result = [
        *picked(left, batched[0]),
        *(letter for letter in left + right if (left + right).count(letter) == 1),
    ]
    terms = ("".join(picked(letters, order_of(value))) for letters, value in ((left, a), (right, b)))
    return operator(
        "Einsum", [stored(a), stored(b)], out.shape, equation=f"{','.join(terms)}->{''.join(result)}"
    )


def _linear(x: Value, axis: int, matrix: Value) -> Value:
    """The product of an axis with a matrix, whose columns become the last axis."""
    x = transposed(x, [*(other for other in range(x.ndim) if other != axis), axis])
    last, order, shape = x.ndim - 1, order_of(x), (*x.shape[:-1], matrix.shape[1])
    if 2 < x.ndim <= 5 and order[1] == last:
        kernel = reshaped(transposed(matrix, (1, 0)), (*matrix.shape[::-1], *[1] * (x.ndim - 2)))
        return seen(operator("Conv", [stored(x), kernel], picked(shape, order)), order)
    source = unshaped(stored(x))
    if (
        order == (0, 1)
        and source.name == "Transpose"
        and source.params["perm"][0] == 0
        and source.shape[0] == x.shape[0]
    ):
        # A flattened map stays as it is stored, and the matrix's rows move instead.
        rows = reshaped(matrix, (*source.shape[1:], shape[-1]))
        rows = transposed(rows, (*inverse(source.params["perm"][1:]), source.ndim - 1))
        x, matrix = reshaped(source.inputs[0], x.shape), reshaped(rows, matrix.shape)
    order = (*(axis for axis in order if axis != last), last)
    return seen(operator("Linear", [arranged(x, order), matrix], picked(shape, order)), order)


def _pool(
    name: str, out: Value, x: Value, *, window_dimensions: Sizes, window_strides: Axes, padding: Any,
    window_dilation: Axes, base_dilation: Axes = (1,), weight: float = 1,
) -> Value:  # fmt: skip
    """`reduce_window` by maximum, or by sum and then times `weight`."""
    still = [a for a in order_of(x) if (window_dimensions[a], window_strides[a], *padding[a]) == (1, 1, 0, 0)]
    if len(still) < 2 or not 3 <= x.ndim <= 5 or max(base_dilation) > 1 or x.dtype.kind != "f":
        raise Lacking("that is no pool of floats with a batch and channels")
    space = [axis for axis in order_of(x) if axis not in still[:2]]
    order, taps, pairs = (
        [*still[:2], *space],
        picked(window_dimensions, space),
        np.array(picked(padding, space)),
    )
    inside = pairs.clip(0, np.array(taps)[:, None] - 1)  # ONNX Runtime pads by less than a window
    filler = constant(-np.inf if name == "MaxPool" else 0, x.dtype)
    x = padded(transposed(x, order), [*_NONE, *(pairs - inside).tolist()], filler)
    settings: dict[str, Any] = {
        "kernel_shape": taps,
        "strides": picked(window_strides, space),
        "pads": _pads(inside),
    }
    if max(window_dilation) > 1:  # ONNX Runtime's int8 average pool refuses the setting, even at one
        settings["dilations"] = picked(window_dilation, space)
    if name == "AveragePool":
        settings["count_include_pad"] = 1
    y = seen(operator(name, [x], picked(out.shape, order), **settings), order)
    factor = 1 if name == "MaxPool" else weight * math.prod(taps)
    return y if math.isclose(factor, 1) else cellwise("Mul", y, constant(factor, y.dtype))


def window_sum(out: Value, x: Value, *, op: WindowSum) -> Value | None:
    if op.transposed:
        return None
    size, stride, dilation = (
        (1, *each, 1) for each in (op.window.size, op.window.stride, op.window.dilation)
    )
    settings: dict[str, Any] = {
        "window_dimensions": size,
        "window_strides": stride,
        "window_dilation": dilation,
    }
    return _pool(
        "AveragePool", out, x, padding=((0, 0), *op.window.padding, (0, 0)), weight=op.weight, **settings
    )


def epilogue(out: Value, x: Value, *vectors: Value, op: Epilogue) -> Value | None:
    """An activation, a group norm, or a norm with stored statistics."""
    if isinstance(op.affine, GroupNorm) and x.ndim > 2:
        x, vectors = _group_norm(op.affine, x, *vectors[3:]), ()
    elif op.pool or op.residual or op.per_example or not is_known(*vectors) or (vectors and x.ndim < 2):
        return None
    if vectors:
        pairs = zip(op.affine.coefficients(*(vector.constant for vector in vectors)), (0, 1, 0), strict=True)
        centre, gain, bias = (
            np.full(x.shape[-1], neutral if v is None else v, np.float64) for v, neutral in pairs
        )
        x = folded(x, gain, bias - centre * gain) or _stored_norm(x, centre, gain, bias)
    return activated(x, op.activation)


def _stored_norm(x: Value, centre: Any, gain: Any, bias: Any) -> Value:
    vectors = [constant(vector, x.dtype) for vector in (gain, bias, centre, np.ones_like(gain))]
    order = channels_first(x)
    return seen(operator("BatchNormalization", [arranged(x, order), *vectors], epsilon=0.0), order)


def _group_norm(norm: GroupNorm, x: Value, scale: Value, bias: Value) -> Value:
    array = arranged(x, order := channels_first(x))
    groups = reshaped(array, (x.shape[0], norm.groups, math.prod(x.shape[1:]) // norm.groups))
    neutral = [constant(np.full(norm.groups, value), x.dtype) for value in (1, 0)]
    y = operator("InstanceNormalization", [groups, *neutral], epsilon=float(norm.eps))
    y = seen(arranged(reshaped(y, array.shape)), order)
    scale, bias = (reshaped(vector, (*[1] * (x.ndim - 1), x.shape[-1])) for vector in (scale, bias))
    return cellwise("Add", cellwise("Mul", y, scale), bias)


def layer_norm(out: Value, x: Value, scale: Value, bias: Value, *, op: LayerNorm) -> Value:
    """ONNX normalises the last axis alone, so this is the one layer that is stored channels-last."""
    order = (*(axis for axis in order_of(x) if axis != x.ndim - 1), x.ndim - 1)
    return seen(
        operator("LayerNormalization", [arranged(x, order), scale, bias], epsilon=float(op.eps)), order
    )


RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": convolution,
    "dot_general": product,
    "reduce_window_max": functools.partial(_pool, "MaxPool"),
    "reduce_window_sum": functools.partial(_pool, "AveragePool"),
    "Epilogue": epilogue,
    "LayerNorm": layer_norm,
    "WindowSum": window_sum,
}
