"""Augmentations that hide a part of an example, or mix it with another."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.data.augment.batches import Batch, Strength, is_per_pixel, like, spread
from jaxcnn.errors import JaxcnnError
from jaxcnn.ops.operands import is_float


def cutout(key: Array, images: Array, targets: Array, size: Strength = 0.5) -> Batch:
    """Paint a box, `size` of each side long, in the image's mean colour (DeVries and Taylor, 2017)."""
    colour = images.mean(axis=range(1, images.ndim - 1), keepdims=True, dtype=jnp.float32)
    box = _box(key, images.shape, jnp.full(len(images), size))
    return jnp.where(box[..., None], like(colour, images), images), targets


def mixup(
    key: Array, images: Array, targets: Array, alpha: Strength = 0.2, *, num_classes: int | None = None
) -> Batch:
    """Blend each example and its target with the batch's previous one (Zhang et al., 2018).

    The weight follows Beta(alpha, alpha). Integer labels need `num_classes`, and come back as probabilities.
    """
    share = _lesser_share(key, alpha, len(images))
    return like(_blend(images, share), images), _blend(_soft(targets, num_classes), share)


def cutmix(
    key: Array, images: Array, targets: Array, alpha: Strength = 1.0, *, num_classes: int | None = None
) -> Batch:
    """Paste in a box from the batch's previous example, and mix the targets by area (Yun et al., 2019).

    The area follows Beta(alpha, alpha). Integer labels need `num_classes`, and come back as probabilities.
    """
    area_key, box_key = jax.random.split(key)
    box = _box(box_key, images.shape, _beta(area_key, alpha, len(images)) ** (1 / (images.ndim - 2)))
    share = box if is_per_pixel(images, targets) else box.mean(axis=range(1, box.ndim), dtype=jnp.float32)
    pasted = jnp.where(box[..., None], jnp.roll(images, 1, axis=0), images)
    return pasted, _blend(_soft(targets, num_classes), share)


def _box(key: Array, shape: tuple[int, ...], side: Array) -> Array:
    """A mask `(batch, *spatial)` of boxes centred anywhere, each `side` of the image long before clipping."""
    centres = jax.random.uniform(key, (len(shape) - 2, shape[0], 1))
    box = jnp.ones(shape[:-1], bool)
    for axis, size in enumerate(shape[1:-1], 1):
        inside = jnp.abs((jnp.arange(size)[None] + 0.5) / size - centres[axis - 1]) < side[:, None] / 2
        box &= jnp.expand_dims(inside, [other for other in range(1, box.ndim) if other != axis])
    return box


def _beta(key: Array, alpha: Strength, count: int) -> Array:
    safe = jnp.where(alpha > 0, alpha, 1.0)
    return jnp.where(alpha > 0, jax.random.beta(key, safe, safe, (count,), jnp.float32), 0)


def _lesser_share(key: Array, alpha: Strength, count: int) -> Array:
    # Each example stays the larger part of its own blend, so none is lost from the batch.
    share = _beta(key, alpha, count)
    return jnp.minimum(share, 1 - share)


def _blend(x: Array, share: Array) -> Array:
    x, share = x.astype(jnp.float32), spread(share, x).astype(jnp.float32)
    return (1 - share) * x + share * jnp.roll(x, 1, axis=0)


def _soft(targets: Array, num_classes: int | None) -> Array:
    if is_float(targets):
        return targets
    if num_classes is None:
        raise JaxcnnError("mixing integer labels needs the number of classes. Pass num_classes.")
    return jax.nn.one_hot(targets, num_classes)
