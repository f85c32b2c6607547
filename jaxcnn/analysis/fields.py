"""Receptive fields: run a traced program on the range of input cells that each value depends on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.extend import core

from jaxcnn.analysis.programs import body_of, mark_of
from jaxcnn.compiler.graph import ELEMENTWISE
from jaxcnn.window import Shape

Field = Shape | Literal["whole input", "unknown"]
Stride = tuple[float, ...] | None

_REDUCING = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
# For each primitive that only moves cells, how many of its operands are data. The rest are indices.
_MOVING = {"concatenate": None, "stack": None, "pad": 2, "dynamic_update_slice": 2} | dict.fromkeys(
    (
        "dynamic_slice",
        "gather",
        "reshape",
        "rev",
        "slice",
        "split",
        "squeeze",
        "tile",
        "transpose",
        "unstack",
    ),
    1,
)
_KEEPING_THE_STEP = ("concatenate", "dynamic_slice", "pad", "slice", "split")


@dataclasses.dataclass(frozen=True)
class _Reach:
    """What an array depends on.

    Attributes:
        bounds: for each cell and spatial axis of the input, minus the first input cell and then the last, so
            that a union is a maximum. Its shape is the array's, or 1 where that changes nothing, and then
            `2 * rank`. Minus infinity is no cell, and NaN is unknown.
        extent: for each axis, its size times the input cells from one of its cells to the next, or NaN.
    """

    bounds: np.ndarray
    extent: np.ndarray


# What is known of a variable: its reach, or how to compute a constant, or None for weights.
_Value = _Reach | Callable[[], Any] | None


def receptive_fields(program: core.ClosedJaxpr, inputs: int, shape: Shape) -> dict[int, tuple[Field, Stride]]:
    """By layer number, the field and the total stride.

    The program's first arguments are its `inputs`. Those of this `shape` count as one image, and the rest as
    weights.
    """
    sizes = shape[1:-1]
    cells = np.moveaxis(np.indices(sizes, np.float32), 0, -1)[None, ..., None, :]
    start = _Reach(np.concatenate([-cells, cells], -1), np.array(shape, float))
    found: dict[int, tuple[Field, Stride]] = {}

    def note(number: int, value: _Value, output: Shape) -> None:
        found[number] = _describe(value, output, sizes)

    is_image = [i < inputs and t.shape[:-1] == shape[:-1] for i, t in enumerate(program.in_avals)]
    _run(program, [start if flag else None for flag in is_image], note)
    return found


def _describe(value: _Value, shape: Shape, sizes: Shape) -> tuple[Field, Stride]:
    if not isinstance(value, _Reach):
        return (0,) * len(sizes), None
    steps = (value.extent / shape)[1:-1] if len(shape) == len(value.extent) else np.array(np.nan)
    stride = None if np.isnan(steps).any() else tuple(steps.round(6).tolist())
    spans = (value.bounds.reshape(-1, 2, len(sizes)).sum(1) + 1).max(0, initial=0)
    if np.isnan(spans).any():
        return "unknown", stride
    return "whole input" if (spans == sizes).all() else tuple(map(int, spans)), stride


def _run(program: core.ClosedJaxpr, args: Sequence[_Value], note: Callable[..., None]) -> list[_Value]:
    values: dict[Any, _Value] = dict(zip(program.jaxpr.invars, args, strict=True))
    values |= zip(program.jaxpr.constvars, map(_constant, program.consts), strict=True)

    def read(var: Any) -> _Value:
        return _constant(var.val) if isinstance(var, core.Literal) else values[var]

    for equation in program.jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        if (mark := mark_of(equation)) and mark[0] == "-":
            note(int(mark[1:]), operands[0], _shape(equation.invars[0]))
        values |= zip(equation.outvars, _step(equation, operands, note), strict=True)
    return [read(var) for var in program.jaxpr.outvars]


def _step(equation: core.JaxprEqn, operands: list[Any], note: Callable[..., None]) -> Sequence[_Value]:
    name, settings, count = equation.primitive.name, equation.params, len(equation.outvars)
    if body := body_of(equation):
        return _run(body, operands, note)
    reached = {i: value for i, value in enumerate(operands) if isinstance(value, _Reach)}
    if not reached:
        if None in operands:
            return [None] * count
        results = functools.cache(lambda: _bind(equation, *(operand() for operand in operands)))
        return [functools.partial(lambda i: results()[i], i) for i in range(count)]
    first = next(iter(reached.values()))
    shape, output = _shape(equation.invars[0]), _shape(equation.outvars[0])
    if name in ELEMENTWISE:
        return [_union(list(reached.values()))]
    if name in _REDUCING.split():
        axes = tuple(settings["axes"])
        bounds = first.bounds.max(axes, initial=-np.inf)
        loses_space = len(shape) == len(first.extent) and any(0 < axis < len(shape) - 1 for axis in axes)
        return [_Reach(bounds, first.extent * (np.nan if loses_space else 1))]
    if name == "broadcast_in_dim":
        kept = dict(zip(settings["broadcast_dimensions"], first.bounds.shape, strict=False))
        bounds = first.bounds.reshape(*(kept.get(axis, 1) for axis in range(len(output))), -1)
        return [_Reach(bounds, first.extent)]
    if name == "dot_general":
        return [_union([_product(equation, side, reach) for side, reach in reached.items()])]
    if name == "conv_general_dilated" and list(reached) == [0]:
        return [_convolved(equation, first)]
    if name.startswith("reduce_window_"):
        names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
        return [_slid(first, shape, output, *(settings[name] for name in names))]
    if name in _MOVING and all(map(callable, operands[_MOVING[name] or len(operands) :])):
        return _moved(equation, operands, reached)
    if name == "scan":
        return _scanned(equation, operands, first, note)
    lost = np.full(first.bounds.shape[-1], np.nan, np.float32)
    return [_Reach(lost[(None,) * len(_shape(var))], first.extent * np.nan) for var in equation.outvars]


def _union(reaches: list[_Reach]) -> _Reach:
    bounds = functools.reduce(np.maximum, (reach.bounds for reach in reaches))
    return _Reach(bounds, functools.reduce(np.fmin, (reach.extent for reach in reaches)))


def _product(equation: core.JaxprEqn, side: int, reach: _Reach) -> _Reach:
    """One operand's part in a `dot_general`, whose axes are the batch's, the left's and the right's."""
    summed, batch = (tuple(axes[side]) for axes in equation.params["dimension_numbers"])
    free = [axis for axis in range(reach.bounds.ndim - 1) if axis not in summed + batch]
    bounds = reach.bounds.max(summed, keepdims=True).transpose(*batch, *free, *summed, -1)
    bounds = bounds.reshape(*bounds.shape[: len(batch) + len(free)], -1)
    start = len(batch) + (0 if side else len(free))
    others = range(start, start + len(_shape(equation.outvars[0])) - len(batch) - len(free))
    keeps_axes = side == 0 and [*batch, *free] == list(range(len(reach.extent) - 1))
    return _Reach(np.expand_dims(bounds, tuple(others)), reach.extent * (1 if keeps_axes else np.nan))


def _convolved(equation: core.JaxprEqn, reach: _Reach) -> _Reach:
    settings = equation.params
    layouts = settings["dimension_numbers"]
    variables = *equation.invars, *equation.outvars
    shape, kernel, output = (
        tuple(np.take(_shape(v), axes)) for v, axes in zip(variables, layouts, strict=True)
    )
    reach = _transposed(reach, layouts.lhs_spec)
    reach = _Reach(reach.bounds.max(1, keepdims=True), reach.extent)
    strides, spread, dilation = (
        (1, 1, *settings[n]) for n in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = ((0, 0), (0, 0), *settings["padding"])
    reach = _slid(reach, shape, output, (1, 1, *kernel[2:]), strides, padding, spread, dilation)
    return _transposed(reach, np.argsort(layouts.out_spec).tolist())


def _slid(reach: _Reach, shape: Shape, output: Shape, *window: Sequence[Any]) -> _Reach:
    """The union over each place of a window: its size, stride, padding, input dilation and own dilation."""
    bounds = reach.bounds
    for axis, (size, stride, (low, high), spread, dilation) in enumerate(zip(*window, strict=True)):
        if (size, stride, low, high, spread) == (1, 1, 0, 0, 1):
            continue
        union = np.array(-np.inf, np.float32)
        for tap in range(size):
            cells, between = np.divmod(np.arange(output[axis]) * stride + tap * dilation - low, spread)
            real = (between == 0) & (cells >= 0) & (cells < shape[axis])
            real = real.reshape(-1, *[1] * (bounds.ndim - axis - 1))
            union = np.maximum(union, np.where(real, bounds.take(cells, axis, mode="clip"), -np.inf))
        bounds = union
    return _Reach(bounds, _stretched(reach, shape, output, np.divide(window[1], window[3])))


def _moved(equation: core.JaxprEqn, operands: list[Any], reached: dict[int, _Reach]) -> list[_Reach]:
    """Let the primitive move the bounds as it moves the data, one of them at a time to save memory."""
    name, settings = equation.primitive.name, equation.params
    index = max(reached, key=lambda i: math.prod(_shape(equation.invars[i])))
    main, shape = reached[index], _shape(equation.invars[index])
    if name == "transpose":
        return [_transposed(main, settings["permutation"])]
    data = equation.invars[: _MOVING[name]]
    indices = [operand() for operand in operands[len(data) :]]
    fill = {"fill_value": -np.inf} if name == "gather" else {}

    def move(row: int) -> list[np.ndarray]:
        rows = [
            reached[i].bounds[..., row] if i in reached else np.float32(-np.inf) for i in range(len(data))
        ]
        arrays = [np.broadcast_to(a, _shape(var)) for a, var in zip(rows, data, strict=True)]
        return [_compact(np.asarray(result)) for result in _bind(equation, *arrays, *indices, **fill)]

    results = []
    for var, *rows in zip(equation.outvars, *map(move, range(main.bounds.shape[-1])), strict=True):
        extent = main.extent
        if name in _KEEPING_THE_STEP:
            spread = [1 + between for *_, between in settings.get("padding_config", ())]
            extent = _stretched(
                main, shape, _shape(var), np.divide(settings.get("strides") or 1, spread or 1)
            )
        results.append(_Reach(np.stack(np.broadcast_arrays(*rows), -1), extent))
    return results


def _scanned(equation: core.JaxprEqn, operands: list[Any], like: _Reach, note: Any) -> list[Any]:
    """Run a `scan` step by step."""
    settings = equation.params
    # Each JAX release counts the operands differently. Only the scanned ones lose an axis in the body.
    body = settings["jaxpr"]
    carried = sum(_shape(v) == t.shape for v, t in zip(equation.outvars, body.out_avals, strict=True))
    fixed = sum(_shape(v) == t.shape for v, t in zip(equation.invars, body.in_avals, strict=True)) - carried
    constants, carry, steps = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
    nothing = np.full(like.bounds.shape[-1], -np.inf, np.float32)
    carry, history = [value if isinstance(value, _Reach) else None for value in carry], []
    for step in range(settings["length"])[:: -1 if settings["reverse"] else 1]:
        inputs = [
            _Reach(value.bounds[step % len(value.bounds)], value.extent)
            if isinstance(value, _Reach)
            else None
            for value in steps
        ]
        results = _run(body, [*constants, *carry, *inputs], note)
        carry = [value if isinstance(value, _Reach) else None for value in results[:carried]]
        history.append(results[carried:])
    stacked = []
    for var, *values in zip(equation.outvars[carried:], *history, strict=True):
        empty = nothing[(None,) * (len(_shape(var)) - 1)]
        rows = [value.bounds if isinstance(value, _Reach) else empty for value in values]
        bounds = np.stack(np.broadcast_arrays(*rows))
        stacked.append(_Reach(bounds[::-1] if settings["reverse"] else bounds, like.extent))
    return [*carry, *stacked]


def _transposed(reach: _Reach, order: Sequence[int]) -> _Reach:
    extent = reach.extent[list(order)] if len(order) == len(reach.extent) else reach.extent
    return _Reach(reach.bounds.transpose(*order, -1), extent)


def _stretched(reach: _Reach, shape: Shape, output: Shape, steps: Any) -> np.ndarray:
    """The extent of an output whose neighbouring cells are `steps` of the operand's apart."""
    factors = np.divide(output, np.maximum(shape, 1)) * steps
    if len(shape) == len(reach.extent):
        return reach.extent * factors
    return reach.extent * (1 if (factors[:-1] == 1).all() else np.nan)


def _compact(array: np.ndarray) -> np.ndarray:
    for axis in reversed(range(array.ndim)):
        first = array[(slice(None),) * axis + (slice(1),)]
        if np.array_equal(array, np.broadcast_to(first, array.shape), equal_nan=True):
            array = first
    return array.copy()


def _bind(equation: core.JaxprEqn, *operands: Any, **changes: Any) -> list[Any]:
    with jax.ensure_compile_time_eval():
        results = equation.primitive.bind(*operands, **equation.params | changes)
    return results if equation.primitive.multiple_results else [results]


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _shape(var: Any) -> Shape:
    return var.aval.shape
