"""The instruction set that the kernels are compiled for."""

import os
import platform
from typing import NamedTuple

import llvmlite.binding as llvm
import numba

from jaxcnn.errors import unknown


class InstructionSet(NamedTuple):
    lanes: int  # floats in a vector
    strip_rows: tuple[int, ...]  # of sums that fit in the registers, if they are 1, 2, ... vectors wide
    multiplies_pairs: bool = False  # a lane can take the dot product of two bfloat16 with two others


TARGETS = {
    "avx512bf16": InstructionSet(16, (8, 8, 8, 6), True),
    "avx512": InstructionSet(16, (8, 8, 8, 6)),
    "avx2": InstructionSet(8, (8, 6)),
    "neon": InstructionSet(4, (8, 8, 6, 4)),
}


def _detect() -> str:
    if platform.system() not in ("Linux", "Darwin"):
        raise NotImplementedError(f"they need Linux or macOS, not {platform.system()}")
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    features = (numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()).split(",")
    if "+avx512f" in features:
        return "avx512bf16" if "+avx512bf16" in features else "avx512"
    if "+avx2" in features and "+fma" in features:
        return "avx2"
    raise NotImplementedError("they need a CPU with AVX2, AVX-512 or NEON")


# LLVM splits or joins vectors to suit the real CPU, so any target's code runs, and can be tested, anywhere.
TARGET = os.environ.get("JAXCNN_TARGET", "").lower() or _detect()
if TARGET not in TARGETS:
    raise unknown("JAXCNN_TARGET", TARGET, TARGETS)
LANES, STRIP_ROWS, MULTIPLIES_PAIRS = TARGETS[TARGET]
NATIVE_BFLOAT16 = TARGET == _detect() == "avx512bf16"
