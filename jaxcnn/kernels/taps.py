"""Which cells a convolution's positions touch, along the four axes batch, depth, height and width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.boxes import Reach, View, three_axes
from jaxcnn.kernels.winograd import SIDE, TILE
from jaxcnn.window import Window


class Taps(NamedTuple):
    """Along one axis, target cell `q * period + phase` sums source cells `q * stride + offset`."""

    source: int
    target: int
    stride: int
    period: int
    phases: Sequence[int]  # for each tap of the kernel
    offsets: Sequence[int]


def forward_taps(window: Window, batch: int) -> list[Taps]:
    """The four axes of a convolution."""
    lows = three_axes([low for low, _ in window.padding], 0)
    fields = (window.input, window.output, window.size, window.stride, window.dilation)
    axes = zip(*(three_axes(field, 1) for field in fields), lows, strict=True)
    return [Taps(batch, batch, 1, 1, [0], [0])] + [
        Taps(source, target, stride, 1, [0] * size, [k * dilation - low for k in range(size)])
        for source, target, size, stride, dilation, low in axes
    ]


def backward_taps(window: Window, batch: int) -> list[Taps]:
    """Those of its gradient by the input. The pixels at each offset within a stride take their own taps."""
    return [
        Taps(target, source, 1, stride, [o % stride for o in offsets], [-(o // stride) for o in offsets])
        for source, target, stride, _, _, offsets in forward_taps(window, batch)
    ]


def simplified(axes: Sequence[Taps]) -> list[Taps]:
    """Where each pixel reads only itself, all pixels are one line, which can be cut anywhere."""
    if any(axis != Taps(axis.source, axis.source, 1, 1, [0], [0]) for axis in axes):
        return list(axes)
    return [Taps(size, size, 1, 1, [0], [0]) for size in (1, 1, 1, math.prod(axis.source for axis in axes))]


def reaches(axes: Sequence[Taps], use_winograd: bool) -> tuple[list[Reach], list[Reach]]:
    """The cells of the source and of the target that a position touches. For Winograd it is a whole tile."""
    source = [Reach(axis.source, axis.stride, axis.offsets) for axis in axes]
    target = [Reach(axis.target, axis.period, [0]) for axis in axes]
    for i in (2, 3) if use_winograd else ():
        source[i] = Reach(axes[i].source, TILE, range(min(axes[i].offsets), min(axes[i].offsets) + SIDE))
        target[i] = Reach(axes[i].target, TILE, range(TILE))
    return source, target


def tap_cells(axes: Sequence[Taps], view: View) -> np.ndarray:
    """For each tap, in the kernel's order, the cell that it reads, counted from a position's corner."""
    offsets = np.meshgrid(*(np.subtract(axis.offsets, min(axis.offsets)) for axis in axes), indexing="ij")
    return np.ravel_multi_index(offsets, view.cells).ravel()
