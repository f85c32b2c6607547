"""Memory that a task will need soon. The matrix product fetches it bit by bit, so nothing waits for it."""

from jaxcnn.kernels.host import CACHE_LINE
from jaxcnn.kernels.memory import Floats, Words, address_of, at, inline, routine
from jaxcnn.kernels.vector import prefetch

SLOTS = 4  # the lower ones are fetched first
ADDRESS, PITCH, LENGTH, ROWS, FIELDS = range(5)
SIZE = 2 * SLOTS * FIELDS  # floats at the start of scratch memory


@inline
def start_lookahead(scratch: Floats) -> Words:
    lookahead = at(address_of(scratch), Words)
    for slot in range(SLOTS):
        lookahead[slot * FIELDS + ROWS] = 0
    return lookahead


@routine
def expect(lookahead: Words, slot: int, first: Floats, pitch: int, length: int, rows: int) -> None:
    """Ask for `rows` rows of `length` floats, `pitch` apart."""
    if pitch == length:
        pitch, length, rows = 8 * CACHE_LINE, 8 * CACHE_LINE, rows * length // (8 * CACHE_LINE)
    entry = lookahead + slot * FIELDS
    entry[ADDRESS], entry[PITCH], entry[LENGTH], entry[ROWS] = address_of(first), pitch, length, rows


@inline
def fetch(lookahead: Words, floats: int) -> None:
    """Prefetch about this many of the floats that were asked for."""
    for slot in range(SLOTS):
        entry = lookahead + slot * FIELDS
        if entry[ROWS] > 0:
            row, pitch, length, rows = at(entry[ADDRESS], Floats), entry[PITCH], entry[LENGTH], entry[ROWS]
            while floats > 0 and rows > 0:
                for i in range(0, length, CACHE_LINE):
                    prefetch(row + i)
                row, rows, floats = row + pitch, rows - 1, floats - max(length, CACHE_LINE)
            entry[ADDRESS], entry[ROWS] = address_of(row), rows
            return
