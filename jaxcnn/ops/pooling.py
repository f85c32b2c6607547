"""Max and average pooling."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn import kernels
from jaxcnn.ops.convolution import INPUT, Convolution
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.operands import floating, is_float, precise
from jaxcnn.ops.primitive import Arrays, Op, Sparse
from jaxcnn.window import Padding, PerAxis, Shape, Window, spatial_shape


def max_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest value in each window, channel by channel.

    `stride` defaults to `window`; `padding` and `dilation` are as in `conv`. Padding never wins, and NaN
    always does. A tie's gradient goes to the first maximum alone. `ceil_mode` keeps a last, partial window.

    >>> max_pool(jnp.array([1.0, 3.0, 2.0, 0.0, 5.0]).reshape(1, 5, 1), 2, ceil_mode=True).ravel().tolist()
    [3.0, 2.0, 5.0]
    """
    x = jnp.asarray(x)
    placed = pool_window(x.shape, window, stride, padding, dilation, ceil_mode)
    if not is_float(x):
        lowest = False if x.dtype == bool else jnp.iinfo(x.dtype).min
        return _reduce(x, lowest, lax.max, placed)
    return MaxPool(placed)(x)[0]


def avg_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window, channel by channel; the arguments are those of `max_pool`.

    The divisor counts the input's cells, and with `count_include_pad` the padding's as well. It never
    counts what a `ceil_mode` window hangs over.

    >>> avg_pool(jnp.array([1.0, 3.0, 2.0, 0.0, 5.0]).reshape(1, 5, 1), 2, ceil_mode=True).ravel().tolist()
    [2.0, 1.0, 5.0]
    """
    (x,) = floating(x)
    placed = pool_window(x.shape, window, stride, padding, dilation, ceil_mode)
    asked = Window.over(placed.input, placed.size, placed.stride, padding, dilation)
    counts = []
    for axis, (low, high) in enumerate(asked.padding):
        starts = np.arange(placed.output[axis]) * placed.stride[axis] - low
        cells = starts[:, None] + np.arange(placed.size[axis]) * placed.dilation[axis]
        first, end = (-low, placed.input[axis] + high) if count_include_pad else (0, placed.input[axis])
        counts.append(np.maximum(((cells >= first) & (cells < end)).sum(1), 1))
    mean = WindowMean(placed)(x)[0]
    correction = math.prod(placed.size) / functools.reduce(np.multiply.outer, counts)
    return mean if (correction == 1).all() else mean * jnp.asarray(correction[None, ..., None], x.dtype)


def pool_window(
    shape: Shape,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Window:
    """Place a pool's window over an input of this shape."""
    placed = Window.over(
        spatial_shape(shape), window, window if stride is None else stride, padding, dilation
    )
    return (placed.with_overhang() if ceil_mode else placed).checked()


def _reduce(x: Array, initial: float, operation: Any, window: Window) -> Array:
    return lax.reduce_window(
        x,
        np.array(initial, x.dtype),
        operation,
        window_dimensions=(1, *window.size, 1),
        window_strides=(1, *window.stride, 1),
        padding=((0, 0), *window.padding, (0, 0)),
        window_dilation=(1, *window.dilation, 1),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def window_max(x: Array, window: Window) -> Array:
    """The definition of max pooling."""
    return _reduce(x, -np.inf, lax.max, window)


@window_max.defjvp
def _follow_first_maximum(window: Window, primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    # JAX's own rule has no dilation and no second derivative. Going one axis at a time, the last first,
    # finds the first maximum in reading order with as many slices as the window has sides, not cells.
    (x,), (tangent,) = primals, tangents
    padding = [(0, 0), *window.padding, (0, 0)]
    inside = jnp.pad(jnp.ones((1, *window.input, 1), bool), padding)
    arrays = [jnp.pad(lax.stop_gradient(x), padding), jnp.pad(tangent, padding), inside]
    for axis in reversed(range(len(window.size))):
        reach = (window.output[axis] - 1) * window.stride[axis] + 1
        taps = [
            [lax.slice_in_dim(a, start, start + reach, window.stride[axis], axis + 1) for a in arrays]
            for start in range(0, window.span[axis], window.dilation[axis])
        ]
        best, followed, found = taps[0]
        for value, change, real in taps[1:]:
            wins = real & (~found | (value > best) | (jnp.isnan(value) & ~jnp.isnan(best)))
            best, followed = jnp.where(wins, value, best), jnp.where(wins, change, followed)
            found = found | real
        arrays = [best, followed, found]
    return window_max(x, window), arrays[1]


@dataclasses.dataclass(frozen=True)
class MaxPool(OpWithGradient):
    """x -> (the maxima, a note of which tap won)."""

    window: Window

    def define(self, *args: Array) -> Arrays:
        value = window_max(args[0], self.window)
        return value, jnp.zeros_like(value, jnp.float32)

    def kernel(self, *args: Array) -> Arrays:
        return kernels.max_pool(args[0], self.window)

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        return [kernels.max_pool_grad(cotangent, notes[0], self.window)]


@dataclasses.dataclass(frozen=True)
class WindowMean(Op):
    """The mean over whole windows, padding included. On the CPU it is a depthwise convolution."""

    window: Window

    def define(self, *args: Array) -> Arrays:
        x = precise(args[0])
        return [(_reduce(x, 0, lax.add, self.window) / math.prod(self.window.size)).astype(args[0].dtype)]

    def kernel(self, *args: Array) -> Arrays:
        return self._convolution(args[0]).kernel(args[0], self._weights(args[0]))

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        return self(*args), self(*tangents)

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        spread = dataclasses.replace(self._convolution(cotangents[0]), solve_for=INPUT)
        return spread(cotangents[0], self._weights(cotangents[0]))

    def _convolution(self, x: Array) -> Convolution:
        return Convolution(self.window, groups=x.shape[-1])

    def _weights(self, x: Array) -> Array:
        return jnp.full((*self.window.size, 1, x.shape[-1]), 1 / math.prod(self.window.size), x.dtype)
