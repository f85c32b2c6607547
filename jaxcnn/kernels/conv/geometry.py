"""Which cells a convolution's positions touch, along the four axes batch, depth, height and width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcnn.window import Shape, Window


class Taps(NamedTuple):
    """Along one axis, target cell `q * period + phase` sums source cells `q * stride + offset`."""

    source: int
    target: int
    stride: int
    period: int
    phases: Sequence[int]  # for each tap of the kernel
    offsets: Sequence[int]

    @property
    def is_pointwise(self) -> bool:
        return self == Taps(self.source, self.source, 1, 1, [0], [0])


class Reach(NamedTuple):
    """Along one axis, position `q` touches the cell `q * stride + offset` for each of `count` offsets.

    The `k`th offset is `first + k * hop`, or up to `drift` more.
    """

    size: int
    stride: int
    first: int
    count: int  # type: ignore[assignment]
    hop: int = 1
    drift: int = 0

    @classmethod
    def of(cls, axis: Taps) -> Reach:
        """Into the source."""
        offsets = np.unique(axis.offsets)
        hop = int(np.diff(offsets).min()) if len(offsets) > 1 else 1
        drift = offsets[-1] - offsets[0] - (len(offsets) - 1) * hop
        return cls(axis.source, axis.stride, int(offsets[0]), len(offsets), hop, int(drift))


def three_axes(values: Sequence[int], fill: int) -> Shape:
    """Values for one or two spatial axes, as depth, height and width."""
    return (fill,) * (3 - len(values)) + tuple(values)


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
    if not all(axis.is_pointwise for axis in axes):
        return list(axes)
    return [Taps(size, size, 1, 1, [0], [0]) for size in (1, 1, 1, math.prod(axis.source for axis in axes))]
