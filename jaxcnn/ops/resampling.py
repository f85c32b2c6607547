"""Changing the resolution."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import unknown
from jaxcnn.ops import filters
from jaxcnn.ops.convolution import INPUT, OUTPUT, Convolution, flipped
from jaxcnn.ops.operands import floating, precise
from jaxcnn.window import PerAxis, Shape, Window, per_axis, spatial_shape

METHODS = ("nearest", "linear")


def blur_pool(x: ArrayLike, window: PerAxis = 3, *, stride: PerAxis = 2, pad_mode: str = "reflect") -> Array:
    """Blur with a binomial filter, then subsample, so that a small shift of `x` changes the result little.

    Each side becomes `ceil(size / stride)`. Zhang, "Making Convolutional Networks Shift-Invariant Again",
    2019.

    >>> blur_pool(jnp.array([0.0, 1.0, 0.0, 1.0]).reshape(1, 4, 1)).ravel().tolist()
    [0.5, 0.5]
    """
    rank = len(spatial_shape(jnp.shape(x)))
    padding = [((k - 1) // 2, k // 2) for k in per_axis("window", window, rank)]
    bank = filters.binomial(window, rank=rank)
    return filters.apply(x, bank, stride=stride, padding=padding, pad_mode=pad_mode)


def upsample(
    x: ArrayLike,
    factor: PerAxis = 2,
    *,
    size: PerAxis | None = None,
    method: str = "nearest",
    align_corners: bool = False,
) -> Array:
    """Multiply each side by `factor`, or bring it to `size` if that is given.

    "nearest" repeats cells. "linear" interpolates between the cells' centres along each axis (so it is
    bilinear on images); `align_corners` makes it line up the first and last centres, not the outer edges.

    >>> upsample(jnp.array([0.0, 4.0]).reshape(1, 2, 1), method="linear").ravel().tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    x = jnp.asarray(x)
    sizes = spatial_shape(x.shape)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if size is None:
        size = [n * f for n, f in zip(sizes, per_axis("factor", factor, len(sizes)), strict=True)]
    for axis, count in enumerate(per_axis("size", size, len(sizes)), 1):
        x = _nearest(x, axis, count) if method == "nearest" else _linear(x, axis, count, align_corners)
    return x


def after_upsampling(conv: Convolution, repeats: Window) -> Convolution | None:
    """The transposed convolution that, with a `spread_kernel`, is `conv` of cells repeated by this window."""
    window = conv.window
    padding = tuple(
        (k - 1 - low, k - 1 - high) for k, (low, high) in zip(window.size, window.padding, strict=True)
    )
    is_plain = (conv.solve_for, conv.groups, max(window.stride), max(window.dilation)) == (OUTPUT, 1, 1, 1)
    if not is_plain or conv.is_product or min(map(min, padding)) < 0:
        return None
    size = tuple(k + factor - 1 for k, factor in zip(window.size, repeats.size, strict=True))
    stamp = Window(window.output, size, repeats.size, window.dilation, padding)
    return dataclasses.replace(conv, window=stamp, solve_for=INPUT)


def spread_kernel(kernel: Array, factors: Shape) -> Array:
    """What one cell adds to the outputs around it, if it is repeated by these factors and then convolved."""
    kernel = flipped(kernel).swapaxes(-1, -2)
    for axis, factor in enumerate(factors):
        shifts = (
            [(i, factor - 1 - i) if a == axis else (0, 0) for a in range(kernel.ndim)] for i in range(factor)
        )
        kernel = functools.reduce(jnp.add, (jnp.pad(kernel, shift) for shift in shifts))
    return kernel


def _nearest(x: Array, axis: int, count: int) -> Array:
    n = x.shape[axis]
    if count % n:
        return jnp.take(x, np.arange(count) * n // count, axis, mode="clip")
    # A broadcast, whose gradient is a sum where that of `take` is a slow scatter.
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    repeated = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, n, count // n, *after))
    return repeated.reshape(*before, count, *after)


def _linear(x: Array, axis: int, count: int, align_corners: bool) -> Array:
    (x,), n = floating(x), x.shape[axis]
    centres = np.linspace(0, n - 1, count) if align_corners else (np.arange(count) + 0.5) * n / count - 0.5
    share, below = np.modf(centres.clip(0, n - 1))
    low, high = (precise(jnp.take(x, below.astype(int) + step, axis, mode="clip")) for step in (0, 1))
    weight = jnp.asarray(share.reshape(*[1] * axis, count, *[1] * (x.ndim - axis - 1)), low.dtype)
    return (low * (1 - weight) + high * weight).astype(x.dtype)
