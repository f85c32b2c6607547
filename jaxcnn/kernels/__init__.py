"""The CPU fast path: kernels in Python, compiled by numba and called through XLA's FFI.

Only `jaxcnn.ops` imports this package, and numba loads only when a program is first lowered for the CPU.
"""

import functools
import importlib.util
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxcnn.window import Window

if TYPE_CHECKING:
    from jaxcnn.kernels.catalogue import *  # noqa: F403

LARGEST_ARRAY = 2**31 - 1  # the kernels' tables hold 32-bit offsets


def accept(types: Sequence[Any]) -> bool:
    """Whether the kernels can take arrays of these shapes and dtypes."""
    return (
        all(t.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for t in types)
        and all(isinstance(size, int) for t in types for size in t.shape)
        and all(0 < math.prod(t.shape) <= LARGEST_ARRAY for t in types)
        and _available()
    )


def tap_dtype(dtype: Any, window: Window) -> Any:
    """In which a max pool notes the tap that won: its input's own, if that can count so far."""
    return dtype if dtype == jnp.bfloat16 and math.prod(window.size) <= 256 else jnp.float32


@functools.cache
def _available() -> bool:
    try:
        importlib.import_module("jaxcnn.kernels.catalogue").load()
    except (ImportError, NotImplementedError, OSError) as error:
        warnings.warn(
            f"jaxcnn is using XLA, which is slower, in place of its CPU kernels: {error}", stacklevel=1
        )
        return False
    return True


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        return getattr(importlib.import_module("jaxcnn.kernels.catalogue"), name)
