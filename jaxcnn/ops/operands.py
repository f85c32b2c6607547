"""The types and shapes that operators need of their arrays."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import ShapeError
from jaxcnn.window import Shape


def is_float(x: Any) -> bool:
    """Whether an array holds floating-point numbers, bfloat16 included."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def floating(*arrays: ArrayLike) -> list[Array]:
    """The arrays in their common floating-point type."""
    dtype = jnp.result_type(*arrays)
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return [jnp.asarray(array, dtype) for array in arrays]


def precise(x: Array) -> Array:
    """The array in float32 or better, as sums need."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def check_channels(shape: Shape, needed: int) -> None:
    """Refuse a shape whose last axis is not of the needed size."""
    if shape[-1] != needed:
        hint = " It looks channels-first: use jnp.moveaxis(x, 1, -1)." if shape[1] == needed else ""
        raise ShapeError(
            f"got shape {shape}, with {shape[-1]} channels on the last axis, but needs {needed}.{hint}"
        )
