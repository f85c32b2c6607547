"""The types and shapes that operators need of their arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.window import Shape


def is_float(x: Any) -> bool:
    """Whether an array holds floating-point numbers, bfloat16 included."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def floating(*arrays: ArrayLike) -> list[Array]:
    """The arrays in their common floating-point type."""
    dtype: Any = jnp.result_type(*arrays)
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return [jnp.asarray(array, dtype) for array in arrays]


def real(x: ArrayLike) -> Array:
    """The array in a floating-point type, provided that it is not complex."""
    (x,) = floating(x)
    if not is_float(x):
        raise JaxcnnError(
            f"got {x.dtype} but a norm needs real numbers. Make the real and imaginary parts channels of "
            "their own, with jnp.concatenate([x.real, x.imag], -1)."
        )
    return x


def precise(x: Array) -> Array:
    """The array in float32 or better, as sums need."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def per_channel(x: Array, **vectors: ArrayLike) -> list[Array]:
    """The vectors in float32 or better, provided that each has one entry per channel of `x`."""
    for name, vector in vectors.items():
        shape: Shape = jnp.shape(vector)
        if shape != x.shape[-1:]:
            hint = " It looks channels-first: use jnp.moveaxis(x, 1, -1)." if shape == x.shape[1:2] else ""
            raise ShapeError(f"got shape {x.shape}, but {name} needs a last axis of size {shape}.{hint}")
    return [jnp.asarray(vector, jnp.promote_types(x.dtype, jnp.float32)) for vector in vectors.values()]


def spread(vector: Array, rank: int) -> Array:
    """A vector of channels, or one for each example, with axes of size one for the cells."""
    return lax.expand_dims(vector, range(vector.ndim - 1, rank - 1))


def by_example(function: Callable[..., Any], per_example: bool) -> Callable[..., Any]:
    """The function, mapped over the batch if asked."""
    return jax.vmap(function) if per_example else function


def check_channels(shape: Shape, needed: int) -> None:
    """Refuse a shape whose last axis is not of the needed size."""
    if shape[-1] != needed:
        hint = " It looks channels-first: use jnp.moveaxis(x, 1, -1)." if shape[1] == needed else ""
        raise ShapeError(
            f"got shape {shape}, with {shape[-1]} channels on the last axis, but needs {needed}.{hint}"
        )
