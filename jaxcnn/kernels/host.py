"""What the kernels need to know about this CPU."""

import math
import os
import platform

import llvmlite.binding as llvm
import numba

from jaxcnn.errors import unknown

# Floats in a vector; and, for a tile 1, 2, ... vectors wide, the rows that fit in the registers.
TARGETS = {"avx512": (16, (8, 8, 8, 6)), "avx2": (8, (8, 6)), "neon": (4, (8, 8, 6, 4))}


def _detect() -> str:
    if platform.system() not in ("Linux", "Darwin"):
        raise NotImplementedError(f"they need Linux or macOS, not {platform.system()}")
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    features = (numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()).split(",")
    if "+avx512f" in features:
        return "avx512"
    if "+avx2" in features and "+fma" in features:
        return "avx2"
    raise NotImplementedError("they need a CPU with AVX2, AVX-512 or NEON")


# LLVM splits or joins vectors to suit the real CPU, so any target's tiling runs, and can be tested, anywhere.
TARGET = os.environ.get("JAXCNN_TARGET", "").lower() or _detect()
if TARGET not in TARGETS:
    raise unknown("JAXCNN_TARGET", TARGET, TARGETS)
LANES, TILE_ROWS = TARGETS[TARGET]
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
