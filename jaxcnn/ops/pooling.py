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
from jaxcnn.ops.convolution import INPUT, OUTPUT, Convolution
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
    (mean,) = WindowSum(placed, 1 / math.prod(placed.size))(x)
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


def _to_first_maximum_of_each_tile(x: Array, cotangent: Array, window: Window) -> Array:
    """The gradient of a max pool whose windows lie side by side, which needs no scatter."""
    batch, channels, within = x.shape[0], x.shape[-1], range(2, 2 * x.ndim - 2, 2)
    covered = [n * k for n, k in zip(window.output, window.size, strict=True)]
    tiles = x[:, *map(slice, covered)].reshape(batch, *_interleaved(window), channels)
    rows = jnp.moveaxis(tiles, within, range(len(within)))
    first = rows.reshape(math.prod(window.size), *cotangent.shape).argmax(0)
    taps = np.arange(math.prod(window.size)).reshape(
        [n if a in within else 1 for a, n in enumerate(tiles.shape)]
    )
    routed = jnp.where(taps == jnp.expand_dims(first, within), jnp.expand_dims(cotangent, within), 0)
    rest = [(0, n - m) for n, m in zip(window.input, covered, strict=True)]
    return jnp.pad(routed.reshape(batch, *covered, channels), [(0, 0), *rest, (0, 0)])


def _interleaved(window: Window) -> list[int]:
    return [size for pair in zip(window.output, window.size, strict=True) for size in pair]


@dataclasses.dataclass(frozen=True)
class MaxPool(OpWithGradient):
    """x -> (the maxima, a note of which tap won)."""

    window: Window

    def define(self, *args: Array) -> Arrays:
        value = window_max(args[0], self.window)
        return value, jnp.zeros_like(value, kernels.tap_dtype(value.dtype, self.window))

    def batched(self, *types: Any) -> Sequence[bool]:
        return [True]

    def kernel(self, *args: Array) -> Arrays:
        return kernels.max_pool(args[0], self.window)

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        return [kernels.max_pool_grad(cotangent, notes[0], self.window)]

    def define_gradient(self, args: Arrays, cotangent: Array, moving: Sequence[bool]) -> Arrays:
        if max(self.window.dilation) > 1:
            return super().define_gradient(args, cotangent, moving)
        if self.window.stride == self.window.size and not any(map(any, self.window.padding)):
            return [_to_first_maximum_of_each_tile(args[0], cotangent, self.window)]
        # JAX's own rule compiles quickly for any window. NaN must beat numbers, and those the padding.
        x = jnp.nan_to_num(args[0], nan=np.inf, posinf=np.inf)
        return jax.vjp(lambda x: _reduce(x, -np.inf, lax.max, self.window), x)[1](cotangent)


@dataclasses.dataclass(frozen=True)
class WindowSum(Op):
    """The sum over each window, times `weight`; or its transpose, which spreads each cell over its window.

    On the CPU it is a depthwise convolution.
    """

    window: Window
    weight: float = 1.0
    transposed: bool = False

    def define(self, *args: Array) -> Arrays:
        x, window = precise(args[0]) * self.weight, self.window
        if not self.transposed:
            return [_reduce(x, 0, lax.add, window).astype(args[0].dtype)]
        shape = x.shape[0], *window.input, x.shape[-1]
        if self.is_upsampling:
            x = jnp.expand_dims(x, range(2, 2 * x.ndim - 2, 2))
            x = jnp.broadcast_to(x, (shape[0], *_interleaved(window), shape[-1])).reshape(shape)
        else:
            (x,) = jax.vjp(lambda x: _reduce(x, 0, lax.add, window), jnp.zeros_like(x, shape=shape))[1](x)
        return [x.astype(args[0].dtype)]

    @property
    def stages(self) -> list[str]:
        return ["upsampling" if self.is_upsampling else "transposed " * self.transposed + "sum pool"]

    @property
    def is_upsampling(self) -> bool:
        """Whether it repeats each cell, and does no more."""
        tiles = [n * k for n, k in zip(self.window.output, self.window.size, strict=True)]
        return self.transposed and self.window == Window.over(tiles, self.window.size, self.window.size, 0, 1)

    def batched(self, *types: Any) -> Sequence[bool]:
        return [True]

    def kernel(self, *args: Array) -> Arrays:
        channels = args[0].shape[-1]
        weights = jnp.full((*self.window.size, 1, channels), self.weight, jnp.float32)
        return Convolution(self.window, channels, INPUT if self.transposed else OUTPUT).kernel(
            args[0], weights
        )

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        return self(*args), self(*tangents)

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        return dataclasses.replace(self, transposed=not self.transposed)(*cotangents)
