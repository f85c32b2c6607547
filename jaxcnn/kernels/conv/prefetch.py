"""A queue of memory that a task will need soon. The product fetches it bit by bit, in passing."""

from jaxcnn.kernels.conv.tiles import Axis, View, line_at, start
from jaxcnn.kernels.simd.access import prefetch
from jaxcnn.kernels.simd.memory import Floats, Maps, Words, address_of, at, inline, item_size, routine
from jaxcnn.kernels.sizes import CACHE_LINE

SLOTS = 4  # the lower ones are fetched first
ADDRESS, PITCH, LENGTH, ROWS, FIELDS = range(5)
SIZE = 2 * SLOTS * FIELDS  # floats at the start of scratch memory
LINE = 4 * CACHE_LINE  # bytes


@inline
def queue_in(scratch: Floats) -> Words:
    return at(address_of(scratch), Words)


@inline
def empty_queue(scratch: Floats) -> Words:
    for slot in range(SLOTS):
        queue_in(scratch)[slot * FIELDS + ROWS] = 0
    return queue_in(scratch)


@routine
def expect(queue: Words, slot: int, first: Maps, pitch: int, length: int, rows: int) -> None:
    """Ask for `rows` rows of `length` values, `pitch` apart."""
    pitch, length = pitch * item_size(first), length * item_size(first)
    if pitch == length:
        pitch, length, rows = 8 * LINE, 8 * LINE, rows * length // (8 * LINE)
    entry = queue + slot * FIELDS
    entry[ADDRESS], entry[PITCH], entry[LENGTH], entry[ROWS] = address_of(first), pitch, length, rows


@inline
def extent(axis: Axis) -> int:
    return min(axis.cells * axis.step, axis.size)


@routine
def expect_tile(queue: Words, slot: int, array: Maps, view: View, tile: int, channels: int) -> None:
    """Ask for the first `channels` of a tile's cells, which mostly lie in one stretch."""
    n, d, h = start(view.batch, tile), max(start(view.depth, tile), 0), max(start(view.height, tile), 0)
    first = line_at(view, n, d, h) + max(start(view.width, tile), 0) * view.channels
    cells = extent(view.batch) * extent(view.depth) * extent(view.height) * extent(view.width)
    expect(queue, slot, array + first, view.channels, channels, cells)


@inline
def fetch(queue: Words, size: int) -> None:
    """Prefetch about this many of the bytes that were asked for."""
    for slot in range(SLOTS):
        entry = queue + slot * FIELDS
        if entry[ROWS] > 0:
            row, pitch, length, rows = entry[ADDRESS], entry[PITCH], entry[LENGTH], entry[ROWS]
            while size > 0 and rows > 0:
                for i in range(0, length, LINE):
                    prefetch(at(row + i, Floats))
                row, rows, size = row + pitch, rows - 1, size - max(length, LINE)
            entry[ADDRESS], entry[ROWS] = row, rows
            return
