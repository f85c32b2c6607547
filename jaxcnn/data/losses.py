"""Losses. A loss maps a batch of outputs and targets to an array, whose mean is minimised."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.checks import is_off
from jaxcnn.errors import ShapeError
from jaxcnn.ops.operands import is_float

Loss = Callable[[Array, Array], Array]
VOID = -1  # the label of a pixel that counts in no loss and no score


def cross_entropy(
    logits: Array, targets: Array, smoothing: ArrayLike = 0.0, class_weights: ArrayLike | None = None
) -> Array:
    """Softmax cross-entropy of each example or pixel, against integer labels or probabilities.

    `smoothing` moves that share of each target evenly over all classes (Szegedy et al., 2016). With
    `class_weights` or void pixels, the result is scaled so that its mean is the weighted mean, as in PyTorch.

    >>> round(float(cross_entropy(jnp.zeros((1, 4)), jnp.array([2]))[0]), 4)  # log 4
    1.3863
    """
    counted, (shifted, total) = _counted(logits, targets), _shifted(logits)
    weights = _per_class(1.0 if class_weights is None else class_weights, logits)
    weight = counted if class_weights is None else _weighed(weights, targets).sum(-1)
    loss = weight * jnp.log(total) - _weighed(shifted * weights, targets).sum(-1)
    if not is_off(smoothing):
        loss += smoothing * (counted * ((jnp.log(total)[..., None] - shifted) * weights).mean(-1) - loss)
    loss = jnp.where(jnp.isnan(counted), jnp.nan, loss)
    if class_weights is None and logits.ndim <= 2:
        return loss
    return loss / jnp.where(weight.mean() == 0, 1, weight.mean())


def dice_loss(logits: Array, targets: Array) -> Array:
    """One less the soft Dice score over the whole batch (Milletari et al., 2016), without void pixels.

    It is the mean over the classes that the batch's targets hold.

    >>> float(dice_loss(jnp.zeros((1, 3, 2)), jnp.array([[0, 1, VOID]])))
    0.5
    """
    counted, (shifted, total) = _counted(logits, targets), _shifted(logits)
    said, pixels = jnp.exp(shifted) * (counted / total)[..., None], range(logits.ndim - 1)
    overlap, true = (_weighed(values, targets).sum(pixels) for values in (said, jnp.ones_like(said)))
    absent = true == 0
    scores = 2 * overlap / jnp.where(absent, 1, said.sum(pixels) + true)
    return jnp.where(absent, 0, 1 - scores).sum() / jnp.maximum((~absent).sum(), 1)


def binary_cross_entropy(
    logits: Array, targets: Array, smoothing: ArrayLike = 0.0, class_weights: ArrayLike | None = None
) -> Array:
    """Sigmoid cross-entropy of each label. `class_weights` weigh its positives against its negatives."""
    targets = _aligned(logits, targets) * (1 - smoothing) + smoothing / 2
    positive = targets if class_weights is None else targets * _per_class(class_weights, targets)
    return -positive * jax.nn.log_sigmoid(logits) - (1 - targets) * jax.nn.log_sigmoid(-logits)


def squared_error(outputs: Array, targets: Array) -> Array:
    """The squared error of each value. Targets may leave out a last axis of size one."""
    return optax.squared_error(outputs, _aligned(outputs, targets))


def _shifted(logits: Array) -> tuple[Array, Array]:
    """The logits less their largest, and the sum of the exponentials of those."""
    shifted = logits - jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    return shifted, jnp.exp(shifted).sum(-1)


def _counted(logits: Array, targets: Array) -> Array:
    """The sum of each target's shares, which is zero for a void pixel."""
    _check_shapes(logits, targets, logits.shape if is_float(targets) else logits.shape[:-1])
    if is_float(targets):
        return targets.sum(-1)
    labels = targets.astype(int)
    # A label outside the classes would have no share, and so a loss of zero.
    known = (labels >= (VOID if labels.ndim > 1 else 0)) & (labels < logits.shape[-1])
    return jnp.where(known, labels != VOID, np.float32(np.nan))


def _weighed(values: Array, targets: Array) -> Array:
    """Each class's value times its share of the target. Labels select, so no one-hot array is stored."""
    if is_float(targets):
        return values * targets
    classes = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return jnp.where(targets.astype(jnp.int32)[..., None] == classes, values, 0)


def _per_class(weights: ArrayLike, targets: Array) -> Array:
    return jnp.broadcast_to(jnp.asarray(weights, jnp.float32), targets.shape)


def _aligned(outputs: Array, targets: Array) -> Array:
    if outputs.shape == (*targets.shape, 1):
        targets = targets[..., None]
    _check_shapes(outputs, targets, outputs.shape)
    return targets.astype(outputs.dtype)


def _check_shapes(outputs: Array, targets: Array, needed: tuple[int, ...]) -> None:
    if targets.shape != needed:  # broadcasting would give a loss, and a wrong one
        raise ShapeError(
            f"the model's output has shape {outputs.shape}, so the loss needs {targets.dtype} targets of "
            f"shape {needed}, but got {targets.shape}. Class labels are integers; floats mean regression."
        )
