"""Convolution as a weighted sum of each patch, and its transpose."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import unknown
from jaxcnn.reference.windows import each, grid, inside, patches, slide
from jaxcnn.window import Padding, PerAxis


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = "same",
    dilation: PerAxis = 1,
    groups: int = 1,
    pad_mode: str = "zeros",
    flip: bool = False,
) -> Array:
    """Multiply each patch by the kernel, and sum over its taps and channels.

    >>> x = jnp.array([1.0, 2.0, 4.0, 7.0]).reshape(1, 4, 1)
    >>> conv(x, jnp.array([-1.0, 1.0]).reshape(2, 1, 1), padding="valid").ravel().tolist()
    [1.0, 2.0, 3.0]
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    axes = slide(x.shape[1:-1], kernel.shape[:-2], stride, padding, dilation)
    seen = patches(x, [_redirect(axis.cells(), axis.size, pad_mode) for axis in axes])
    weights = _by_group(kernel, groups)
    if flip:
        weights = weights[::-1]
    # Each group of output channels sees only its own group of input channels.
    seen = seen.reshape(*seen.shape[:-1], groups, kernel.shape[-2])
    y = jnp.einsum("...tgi,tigo->...go", seen, weights)  # t: tap, g: group, i: input, o: output
    return y.reshape(*y.shape[:-2], kernel.shape[-1])


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = "same",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """`conv` backwards: each value of `x` scales the kernel into a patch, and the patches are added up."""
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    counts = x.shape[1:-1]  # a window for each cell of x
    enlarged = tuple(count * step for count, step in zip(counts, each(stride, len(counts)), strict=True))
    axes = slide(enlarged, kernel.shape[:-2], stride, padding, dilation)
    cells = [
        np.arange(count)[:, None] * axis.stride + np.arange(axis.window) * axis.dilation - axis.low
        for count, axis in zip(counts, axes, strict=True)
    ]
    if isinstance(padding, str) and padding.lower() == "same":
        sizes = enlarged
    else:  # up to the last cell that a window reaches, less the padding
        extras = each(output_padding, len(counts))
        sizes = tuple(c.max() + 1 - axis.high + e for c, axis, e in zip(cells, axes, extras, strict=True))

    channels = groups * kernel.shape[-2]
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    stamps = jnp.einsum("...go,tigo->...tgi", grouped, _by_group(kernel, groups))
    stamps = jnp.where(inside(cells, sizes), stamps.reshape(*stamps.shape[:-2], channels), 0)
    indices = [index.clip(0, size - 1) for index, size in zip(grid(cells), sizes, strict=True)]
    return jnp.zeros((x.shape[0], *sizes, channels), stamps.dtype).at[:, *indices].add(stamps)


def _by_group(kernel: Array, groups: int) -> Array:
    """The kernel as `(tap, input, group, output)`."""
    *window, inputs, outputs = kernel.shape
    return kernel.reshape(math.prod(window), inputs, groups, outputs // groups)


def _redirect(cells: np.ndarray, size: int, pad_mode: str) -> np.ndarray:
    """Point each cell of the padding at the cell that it copies."""
    there_and_back = np.array([*range(size), *range(size - 2, 0, -1)])
    sources = {
        "zeros": cells,
        "reflect": there_and_back[cells % len(there_and_back)],
        "edge": cells.clip(0, size - 1),
        "wrap": cells % size,
    }
    if pad_mode not in sources:
        raise unknown("pad_mode", pad_mode, sources)
    return sources[pad_mode]
