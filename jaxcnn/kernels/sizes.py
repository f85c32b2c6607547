"""The sizes of caches, and the arithmetic of cutting work to fit them."""

import math

CACHE_LINE = 16  # floats
CACHE = 2**16  # floats that a task may keep in use: half of a small L2 cache
FAR = 2**22  # floats: half of an L3 cache


def is_far(shape: tuple[int, ...], run: int) -> bool:
    """Whether to write an array, in runs of this length, past the caches, which could not keep it."""
    return run % CACHE_LINE == 0 and math.prod(shape) >= FAR


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def even_piece(count: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest pieces, as equal as can be, that `count` splits into."""
    pieces = ceil_div(count, round_up(max(largest, 1), multiple))
    return round_up(ceil_div(count, pieces), multiple)


def spread(floats: int) -> int:
    """A row length that keeps a column's cells out of each other's cache sets."""
    return floats + CACHE_LINE if floats % (8 * CACHE_LINE) == 0 else floats


class Scratch:
    """Lays out a thread's scratch memory, each part on cache lines of its own."""

    def __init__(self, reserved: int) -> None:
        self.size = reserved

    def take(self, floats: int) -> int:
        """Reserve a part, and return where it starts."""
        start, self.size = self.size, self.size + round_up(floats, CACHE_LINE)
        return start
