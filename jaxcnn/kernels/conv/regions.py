"""Under a wide dilation, most taps fall in the padding. So the result is cut into regions, each of which is a
convolution with only the taps that reach the array."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.window import Window

LEAST_SAVING = 256  # multiply-adds for each channel of a pixel, to pay for copying it and for more calls


class Region(NamedTuple):
    cells: tuple[slice, ...]
    taps: tuple[slice, ...]
    window: Window


def _pieces(window: Window, axis: int, of_input: bool) -> Iterator[tuple[slice, slice, int, tuple[int, int]]]:
    """Along one axis: the cells, their taps, and the size and the padding of the input."""
    n, m, dilation, low = (
        window.input[axis],
        window.output[axis],
        window.dilation[axis],
        window.padding[axis][0],
    )
    offsets = np.arange(window.size[axis]) * dilation - low
    size, other, offsets = (n, m, -offsets) if of_input else (m, n, offsets)
    for first, end in itertools.pairwise(
        np.unique(np.clip([0, size, *-offsets, *other - offsets], 0, size)).tolist()
    ):
        taps = np.flatnonzero((first + offsets >= 0) & (first + offsets < other)).tolist() or [0]
        inputs, outputs = (end - first, m) if of_input else (n, end - first)
        before = low - taps[0] * dilation + (first if of_input else -first)
        after = outputs + (len(taps) - 1) * dilation - inputs - before
        yield slice(first, end), slice(taps[0], taps[-1] + 1), inputs, (before, after)


def cut(window: Window, inputs: int, of_input: bool = False) -> list[Region]:
    """Those of the output or the input, where a tap sums this many channels. None, unless they pay."""
    if min(window.dilation, default=1) < 4 or max(window.stride) > 1 or math.prod(window.size) > 9:
        return []
    regions, whole = [], math.prod(window.input if of_input else window.output)
    for pieces in itertools.product(*(_pieces(window, i, of_input) for i in range(len(window.size)))):
        cells, taps, sides, padding = zip(*pieces, strict=True)
        size = tuple(each.stop - each.start for each in taps)
        regions.append(
            Region(cells, taps, dataclasses.replace(window, input=sides, size=size, padding=padding))
        )
    terms = sum(math.prod(each.stop - each.start for each in (*cells, *taps)) for cells, taps, _ in regions)
    return regions if (math.prod(window.size) - terms / whole) * inputs >= LEAST_SAVING else []


def joined(regions: Sequence[Region], compute: Callable[[Region], Array], axis: int = 0) -> Array:
    """The whole array, from what is computed for each region."""
    if axis == len(regions[0].cells):
        return compute(regions[0])
    bands = itertools.groupby(regions, lambda region: region.cells[axis])
    return jnp.concatenate([joined(list(band), compute, axis + 1) for _, band in bands], axis + 1)
