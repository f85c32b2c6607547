"""What the augmentations share."""

import jax.numpy as jnp
from jax import Array

from jaxcnn.errors import ShapeError
from jaxcnn.ops.operands import is_float

Batch = tuple[Array, Array]
Strength = float | Array


def is_per_pixel(images: Array, targets: Array) -> bool:
    """Whether the targets have the images' spatial axes, and so move with them."""
    matches = targets.shape[: images.ndim - 1] == images.shape[:-1]
    if not matches and targets.ndim == images.ndim > 3:
        raise ShapeError(f"per-pixel targets {targets.shape} cannot follow images of {images.shape}.")
    return matches


def spread(values: Array, x: Array) -> Array:
    """Values for the leading axes of `x`, shaped to broadcast over the rest."""
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def like(values: Array, x: Array) -> Array:
    """The values in the dtype of `x`, rounded and clipped if that holds integers."""
    if is_float(values) and jnp.issubdtype(x.dtype, jnp.integer):
        values = jnp.clip(jnp.round(values), jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return values.astype(x.dtype)
