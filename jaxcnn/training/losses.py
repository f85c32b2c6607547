"""Losses. A loss maps a batch of outputs and targets to an array, whose mean is minimised."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import ShapeError
from jaxcnn.ops.operands import is_float

Loss = Callable[[Array, Array], Array]


def cross_entropy(logits: Array, targets: Array, smoothing: ArrayLike = 0.0) -> Array:
    """Softmax cross-entropy of each example or pixel, against integer labels or probabilities.

    `smoothing` moves that share of each target evenly over all classes (Szegedy et al., 2016).

    >>> round(float(cross_entropy(jnp.zeros((1, 4)), jnp.array([2]))[0]), 4)  # log 4
    1.3863
    """
    if not is_float(targets):
        _check_shapes(logits, targets, logits.shape[:-1])
        # A label outside the classes would have no one in its row, and so a loss of zero.
        known = (targets >= 0) & (targets.astype(int) < logits.shape[-1])
        targets = jnp.where(known[..., None], jax.nn.one_hot(targets.astype(int), logits.shape[-1]), jnp.nan)
    _check_shapes(logits, targets, logits.shape)
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing))


def squared_error(outputs: Array, targets: Array) -> Array:
    """The squared error of each value. Targets may leave out a last axis of size one."""
    if outputs.shape == (*targets.shape, 1):
        targets = targets[..., None]
    _check_shapes(outputs, targets, outputs.shape)
    return optax.squared_error(outputs, targets.astype(outputs.dtype))


def _check_shapes(outputs: Array, targets: Array, needed: tuple[int, ...]) -> None:
    if targets.shape != needed:  # broadcasting would give a loss, and a wrong one
        raise ShapeError(
            f"the model's output has shape {outputs.shape}, so the loss needs {targets.dtype} targets of "
            f"shape {needed}, but got {targets.shape}. Class labels are integers; floats mean regression."
        )
