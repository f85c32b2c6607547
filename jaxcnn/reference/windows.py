"""Sliding a window: the one idea under convolution and pooling.

Along one axis, list the cells that each window covers. For 5 cells, a window of 3, a stride of 2 and one cell
of padding on each side, they are

    -1  0  1
     1  2  3
     3  4  5

where -1 and 5 lie in the padding. `patches` looks these cells up. A convolution is then a weighted sum of
each patch, and a pool is its mean or its maximum.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.errors import ShapeError, unknown
from jaxcnn.window import Padding, PerAxis, Shape


@dataclasses.dataclass(frozen=True)
class Axis:
    """A window sliding along `size` cells, with `low` cells of padding before them and `high` after."""

    size: int
    window: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def span(self) -> int:
        """The distance from the window's first tap to its last, both included."""
        return self.dilation * (self.window - 1) + 1

    def cells(self, ceil_mode: bool = False) -> np.ndarray:
        """The cells under each window, a row per window.

        >>> Axis(size=5, window=3, stride=2, dilation=1, low=1, high=1).cells().tolist()
        [[-1, 0, 1], [1, 2, 3], [3, 4, 5]]
        """
        starts = []
        for start in itertools.count(-self.low, self.stride):
            overhang = start + self.span - (self.size + self.high)
            # ceil_mode keeps one more window if it covers something new and starts before the input's end.
            if overhang > 0 and not (ceil_mode and overhang < self.stride and start < self.size):
                break
            starts.append(start)
        if not starts:
            raise ShapeError(f"the window does not fit: {self}. Use a larger input or more padding.")
        return np.array([range(start, start + self.span, self.dilation) for start in starts])


def each(value: Any, rank: int) -> list[Any]:
    """A setting for each of `rank` axes, from one for all or one for each."""
    values = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value] * rank
    if len(values) != rank:
        raise ShapeError(f"{value!r} has {len(values)} entries but needs {rank}.")
    return values


def slide(sizes: Shape, window: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis) -> list[Axis]:
    """An `Axis` for each spatial size."""
    axes = []
    settings = [each(setting, len(sizes)) for setting in (window, stride, dilation, padding)]
    for size, taps, step, gap, pad in zip(sizes, *settings, strict=True):
        if min(taps, step, gap) < 1:
            raise ShapeError(f"{window=}, {stride=} and {dilation=} must all be 1 or more.")
        axis = Axis(size, taps, step, gap, low=0, high=0)
        low, high = _named_padding(pad.lower(), axis) if isinstance(pad, str) else each(pad, 2)
        axes.append(dataclasses.replace(axis, low=low, high=high))
    return axes


def _named_padding(name: str, axis: Axis) -> tuple[int, int]:
    last_start = max(range(0, axis.size, axis.stride), default=0)
    sticking_out = max(last_start + axis.span - axis.size, 0)
    pairs = {
        "valid": (0, 0),  # every window lies inside
        "full": (axis.span - 1, axis.span - 1),  # every window that touches the input
        "causal": (axis.span - 1, 0),  # no window sees the future
        "same": (math.floor(sticking_out / 2), math.ceil(sticking_out / 2)),  # a window for every stride
    }
    if name not in pairs:
        raise unknown("padding", name, pairs)
    return pairs[name]


def output_size(
    size: PerAxis,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> int | Shape:
    """Count the windows."""
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    counts = tuple(len(axis.cells(ceil_mode)) for axis in slide(sizes, window, stride, padding, dilation))
    return counts if isinstance(size, Sequence) else counts[0]


def grid(cells: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Combine the axes' cells: for each axis, the coordinate of `[*output position, tap]`.

    The taps are in reading order, as in a flattened kernel.
    """
    positions = np.indices([len(rows) for rows in cells])[..., None]
    taps = np.indices([rows.shape[1] for rows in cells]).reshape(len(cells), *[1] * len(cells), -1)
    return [rows[position, tap] for rows, position, tap in zip(cells, positions, taps, strict=True)]


def inside(cells: Sequence[np.ndarray], sizes: Shape) -> np.ndarray:
    """Which entries of `patches` come from an input of these sizes, and not from its padding."""
    within = [(index >= 0) & (index < size) for index, size in zip(grid(cells), sizes, strict=True)]
    return np.all(within, axis=0)[None, ..., None]


def patches(x: Array, cells: Sequence[np.ndarray], fill: float = 0) -> Array:
    """`(batch, *output position, tap, channels)`: what each window sees, with `fill` outside of `x`."""
    sizes = x.shape[1:-1]
    indices = [index.clip(0, size - 1) for index, size in zip(grid(cells), sizes, strict=True)]
    return jnp.where(inside(cells, sizes), x[:, *indices], fill)
