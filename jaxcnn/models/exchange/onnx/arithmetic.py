"""Rules for work cell by cell, and for reductions. Each takes the traced result, then the operands."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcnn.compiler.graph import Value
from jaxcnn.models.exchange.onnx.values import (
    Axes,
    arranged,
    broadcast,
    compact,
    constant,
    integers,
    is_known,
    operator,
    order_of,
    picked,
    reshaped,
    seen,
    stored,
    stored_type,
    unshaped,
)
from jaxcnn.ops.activations import Activation

_SAME_NAME = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log max min neg pow sign sin
sinh sqrt tan tanh"""
_RENAMED = {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
}
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "hard_swish": ("HardSwish", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
}
# The operators whose second and third inputs are weights and a bias: the axis of each that has the channels.
_WEIGHTED = {"Conv": (0, 1), "ConvTranspose": (1, 1), "BatchNormalization": (0, 1), "Linear": (1, -1)}


def cellwise(name: str, *operands: Value, dtype: Any = None, **settings: Any) -> Value:
    """An operator that broadcasts, applied in the order in which its largest operand is stored."""
    rank = max(operand.ndim for operand in operands)
    parts = [compact(operand) for operand in operands]
    lead = max(parts, key=lambda p: (not is_known(p), p.ndim, sum(n != 1 for n in p.shape), p.name == "View"))
    order = order_of(lead) if lead.ndim else tuple(range(rank))
    arrays = [
        reshaped(part, ())
        if not part.ndim or (is_known(part) and part.size == 1 and part is not lead)
        else arranged(part, order)
        for part in parts
    ]
    result = operator(
        name, arrays, _common_shape(arrays), operands[-1].dtype if dtype is None else dtype, **settings
    )
    return broadcast(seen(result, order) if result.ndim else result, _common_shape(operands))


def _common_shape(values: Any) -> list[Any]:
    shapes = [value.shape for value in values if value.ndim]
    return [next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True)]


def activated(x: Value, activation: Activation) -> Value:
    """One of the activations that the compiler recognises."""
    match activation.name:
        case "identity":
            return x
        case "relu6":
            return cellwise("Clip", x, constant(0, x.dtype), constant(6, x.dtype))
        case "leaky_relu":
            return cellwise("LeakyRelu", x, alpha=float(activation.slope))
        case "silu":
            return cellwise("Mul", x, cellwise("Sigmoid", x))
    name, settings = _ACTIVATIONS[activation.name]
    return cellwise(name, x, **settings)


def folded(x: Value, gain: Any = 1.0, bias: Any = 0.0) -> Value | None:
    """`x * gain + bias`, for constants, by other weights in the operator that makes `x`, if there is one."""
    array, order = stored(x), order_of(x)
    if x.uses > 1 or array.name not in _WEIGHTED or not is_known(*array.inputs[1:]):
        return None
    (source, weights, *rest), (axis, channels) = array.inputs, _WEIGHTED[array.name]
    count, shape = array.shape[channels], [1] * x.ndim
    shape[order[channels]] = count
    if weights.shape[axis] != count or any(
        np.broadcast_shapes(shape, np.shape(v)) != tuple(shape) for v in (gain, bias)
    ):
        return None
    gain, bias = (np.broadcast_to(v, shape).ravel().astype(np.float64) for v in (gain, bias))
    if (gain != 1).any():
        scaled = np.moveaxis(np.moveaxis(weights.constant, axis, -1) * gain, -1, axis)
        weights = constant(scaled, weights.dtype)
    shift = constant((rest[0].constant if rest else 0) * gain + bias, weights.dtype)
    return seen(operator(array.name, [source, weights, shift, *rest[1:]], array.shape, **array.params), order)


def _by_constant(x: Value, other: Value, change: Callable[[Any], Any]) -> Value | None:
    """`folded`, if the other operand is a constant, from which `change` makes the gain and the bias."""
    small = compact(other)
    fits = is_known(small) and list(x.shape) == _common_shape([x, other]) and x.dtype.kind == "f"
    return folded(x, *change(small.constant.astype(np.float64))) if fits else None


def add(out: Value, a: Value, b: Value) -> Value:
    if a.shape == out.shape and number(b) == 0:
        return a
    found = _by_constant(a, b, lambda c: (1, c)) or _by_constant(b, a, lambda c: (1, c))
    return found or cellwise("Add", a, b)


def sub(out: Value, a: Value, b: Value) -> Value:
    return _by_constant(a, b, lambda c: (1, -c)) or cellwise("Sub", a, b)


def mul(out: Value, a: Value, b: Value, **_: Any) -> Value:
    a, b = cast(a, out.dtype), cast(b, out.dtype)
    found = _by_constant(a, b, lambda c: (c, 0)) or _by_constant(b, a, lambda c: (c, 0))
    return found or cellwise("Mul", a, b)


def div(out: Value, a: Value, b: Value) -> Value:
    """A quotient may be the end of a mean or of a hard sigmoid."""
    divisor, array = number(b), unshaped(stored(a))
    if a.shape == out.shape and divisor == 1:
        return a
    if a.shape == out.shape and a.dtype.kind == "f" and divisor:
        result = None
        if array.name == "ReduceSum":
            result = _mean(array, divisor)
        elif array.name == "Clip" and list(map(number, array.inputs[1:])) == [0, divisor]:
            result = operator("HardSigmoid", array.inputs[:1], alpha=1 / divisor, beta=0.0)
        if result:
            return seen(arranged(reshaped(result, picked(a.shape, order_of(a)))), order_of(a))
    return (_by_constant(a, b, lambda c: (1 / c, 0)) if divisor else None) or cellwise("Div", a, b)


def _mean(total: Value, divisor: float) -> Value | None:
    x, axes = total.inputs[0], total.inputs[1].constant.tolist()
    if math.prod(picked(x.shape, axes)) != divisor:
        return None
    if axes == list(range(2, x.ndim)):
        return operator("GlobalAveragePool", [x], total.shape)
    return operator("ReduceMean", total.inputs, total.shape)


def number(value: Value) -> float | None:
    """The one number that fills the value, if it is known."""
    small = compact(value)
    return float(small.constant.item()) if is_known(small) and small.size == 1 else None


def cast(x: Value, dtype: Any) -> Value:
    dtype = stored_type(np.dtype(dtype))
    if is_known(x):
        return constant(x.constant.astype(dtype))
    return x if x.dtype == dtype else cellwise("Cast", x, dtype=dtype, to=dtype)


def select(out: Value, which: Value, *cases: Value) -> Value:
    if (index := number(which)) is not None:
        return cases[int(index)]
    if out.dtype == bool:  # ONNX Runtime chooses among numbers alone
        numbers = [cast(case, np.int32) for case in cases]
        return cast(select(numbers[0], which, *numbers), bool)
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = (
            which
            if which.dtype == bool
            else cellwise("Equal", which, constant(index, which.dtype), dtype=bool)
        )
        result = cellwise("Where", chosen, case, result)
    return result


def _logical(name: str, out: Value, *operands: Value) -> Value:
    return cellwise(name if out.dtype == bool else f"Bitwise{name}", *operands)


def _plain(name: str, out: Value, *operands: Value, **_: Any) -> Value:
    return cellwise(name, *operands, dtype=out.dtype)


def _reduction(name: str, out: Value, x: Value, *, axes: Axes, **_: Any) -> Value:
    """It keeps the axes, as a global pool does, and a reshape then drops them."""
    if all(x.shape[axis] == 1 for axis in axes) and name.startswith("Reduce"):
        return reshaped(x, out.shape)
    order = order_of(x)
    places, shape = sorted(map(order.index, axes)), [1 if axis in axes else x.shape[axis] for axis in order]
    if name.startswith("Arg"):
        result = operator(name, [stored(x)], shape, np.int64, axis=places[0])
    else:
        result = operator(name, [stored(x), integers(places)], shape)
    return reshaped(cast(seen(result, order), out.dtype), out.shape)


def cumsum(out: Value, x: Value, *, axis: int, reverse: bool) -> Value:
    order = order_of(x)
    return seen(operator("CumSum", [stored(x), constant(order.index(axis))], reverse=int(reverse)), order)


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_plain, name.title()) for name in _SAME_NAME.split()},
    **{name: functools.partial(_plain, other) for name, other in _RENAMED.items()},
    **{name: functools.partial(_logical, name.title()) for name in ("and", "or", "xor", "not")},
    **{
        f"reduce_{name}": functools.partial(_reduction, f"Reduce{name.title()}")
        for name in ("sum", "max", "min", "prod")
    },
    **{f"arg{name}": functools.partial(_reduction, f"Arg{name.title()}") for name in ("max", "min")},
    **{rule.__name__: rule for rule in (add, sub, mul, div, cumsum)},
    "convert_element_type": lambda out, x, **_: cast(x, out.dtype),
    "select_n": select,
    "relu": lambda out, x: activated(x, Activation("relu")),
    "relu6": lambda out, x: activated(x, Activation("relu6")),
    "rem": lambda out, a, b: cellwise("Mod", a, b, fmod=1),
    "round": lambda out, x, rounding_method: cellwise("Round", x) if rounding_method else None,
}


def _power(x: Any, y: int) -> Any:
    product = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return product if y >= 0 else 1 / product


# Operations that ONNX lacks, in terms of those that it has.
DEFINITIONS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: lax.exp(x * math.log(2)),
    "expm1": lambda x, **_: lax.exp(x) - 1,
    "integer_pow": _power,
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "log1p": lambda x, **_: lax.log(1 + x),
    "ne": lambda a, b: ~lax.eq(a, b),
    "reduce_and": lambda x, axes, **_: x.astype(int).min(axes) > 0,
    "reduce_or": lambda x, axes, **_: x.astype(int).max(axes) > 0,
    "round": lambda x, **_: lax.sign(x) * lax.floor(lax.abs(x) + 0.5),  # halves away from zero
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "square": lambda x, **_: x * x,
}
