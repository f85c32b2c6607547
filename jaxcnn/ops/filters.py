"""Fixed filters: to `apply` to each channel, or to start a convolution with, as in `kernel_init="sobel"`.

A bank is a NumPy array `(*window, 1, filters)`: a kernel for `conv` on one channel. `rank` is the number of
spatial axes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.ops.convolution import conv
from jaxcnn.ops.operands import floating
from jaxcnn.window import PerAxis, Shape, per_axis, spatial_shape


def apply(x: ArrayLike, bank: ArrayLike, **settings: Any) -> Array:
    """Run every filter over every channel, with the `settings` of `conv`.

    Filter `f` of channel `c` becomes channel `c * filters + f`.

    >>> ramp = jnp.arange(9.0).reshape(1, 3, 3, 1)
    >>> apply(ramp, sobel(), padding="valid").ravel().tolist()
    [24.0, 8.0]
    """
    (x,) = floating(x)
    spatial_shape(x.shape)
    return conv(x, jnp.tile(jnp.asarray(bank, x.dtype), x.shape[-1]), groups=x.shape[-1], **settings)


def sobel(*, rank: int = 2) -> np.ndarray:
    """A smoothed derivative along each axis in turn; positive where the values rise."""
    return _bank(_outer([-1, 0, 1] if a == axis else [1, 2, 1] for a in range(rank)) for axis in range(rank))


def laplacian(*, rank: int = 2) -> np.ndarray:
    """The sum of the second differences along the axes."""
    terms = (_outer([1, -2, 1] if a == axis else [0, 1, 0] for a in range(rank)) for axis in range(rank))
    return _bank(terms).sum(-1, keepdims=True)


def box(window: PerAxis = 3, *, rank: int = 2) -> np.ndarray:
    """The mean of the window."""
    return _blur(np.ones(k) for k in per_axis("window", window, rank))


def binomial(window: PerAxis = 3, *, rank: int = 2) -> np.ndarray:
    """A blur by a row of Pascal's triangle, such as `1 2 1`."""
    return _blur([float(math.comb(k - 1, i)) for i in range(k)] for k in per_axis("window", window, rank))


def gaussian(window: PerAxis = 5, sigma: float | None = None, *, rank: int = 2) -> np.ndarray:
    """A Gaussian blur that sums to one. `sigma` defaults to a fifth of the window."""
    if sigma is not None and not sigma > 0:
        raise JaxcnnError(f"sigma={sigma!r} must be more than 0.")
    sizes = per_axis("window", window, rank)
    return _blur(np.exp(-0.5 * (_offsets(k) / (sigma or k / 5)) ** 2) for k in sizes)


def gabor(
    window: PerAxis = 7,
    orientations: int = 4,
    *,
    wavelengths: Sequence[float] | None = None,
    sigma: float | None = None,
) -> np.ndarray:
    """2-D waves under a `gaussian`: a cosine and a sine for each wavelength and then each orientation.

    The first orientation runs along the rows, and so finds vertical stripes. Each filter sums to zero and has
    length one. By default there is one wavelength: half the window, and at least three cells.
    """
    height, width = per_axis("window", window, 2, least=3)
    (count,) = per_axis("orientations", orientations, 1)
    envelope = gaussian(window, sigma)[..., 0, 0]
    filters = []
    for wavelength in wavelengths or [max(min(height, width) / 2, 3)]:
        if not wavelength > 2:
            raise JaxcnnError(f"wavelengths={wavelengths} must each exceed 2 cells, the finest a grid holds.")
        for angle in np.arange(count) * np.pi / count:
            along = np.add.outer(_offsets(height) * np.sin(angle), _offsets(width) * np.cos(angle))
            for wave in np.cos(2 * np.pi * along / wavelength), np.sin(2 * np.pi * along / wavelength):
                balanced = envelope * (wave - (envelope * wave).sum())
                filters.append(balanced / np.linalg.norm(balanced))
    return _bank(filters)


def haar(*, rank: int = 2) -> np.ndarray:
    """The orthonormal Haar wavelets, the local sum first. With `stride=2`, `conv_transpose` inverts them."""
    return _bank(map(_outer, itertools.product([[1, 1], [1, -1]], repeat=rank))) / 2 ** (rank / 2)


_BANKS: dict[str, Callable[[Shape, int], np.ndarray]] = {
    "sobel": lambda window, _: sobel(rank=len(window)),
    "laplacian": lambda window, _: laplacian(rank=len(window)),
    "box": lambda window, _: box(window, rank=len(window)),
    "binomial": lambda window, _: binomial(window, rank=len(window)),
    "gaussian": lambda window, _: gaussian(window, rank=len(window)),
    "gabor": lambda window, outputs: gabor(window, (outputs + 1) // 2),
    "haar": lambda window, _: haar(rank=len(window)),
}
NAMES = tuple(_BANKS)


def kernel(name: str, shape: Shape) -> np.ndarray:
    """A kernel `(*window, in, out)` whose outputs take the named bank's filters in turn.

    Each filter sees the mean of its input channels. "gabor" has as many orientations as the outputs hold.
    """
    if name not in _BANKS:
        raise unknown("filter", name, NAMES)
    *window, inputs, outputs = shape
    if not window or (name == "gabor" and len(window) != 2):
        raise ShapeError(f"the {name} filters do not fit a kernel with {len(window)} spatial axes.")
    bank = _BANKS[name](tuple(window), outputs)
    if bank.shape[:-2] != tuple(window):
        raise ShapeError(f"got window {tuple(window)} but the {name} filters need {bank.shape[:-2]}.")
    return np.broadcast_to(bank[..., np.arange(outputs) % bank.shape[-1]] / inputs, shape)


def _offsets(size: int) -> np.ndarray:
    return np.arange(size) - (size - 1) / 2


def _outer(rows: Iterable[Any]) -> np.ndarray:
    return functools.reduce(np.multiply.outer, (np.asarray(row, float) for row in rows))


def _bank(filters: Iterable[np.ndarray]) -> np.ndarray:
    return np.stack(list(filters), axis=-1)[..., None, :]


def _blur(rows: Iterable[Any]) -> np.ndarray:
    weights = _outer(rows)
    return _bank([weights / weights.sum()])
