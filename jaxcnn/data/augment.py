"""Random changes to a training batch: pure functions of a key, which work under jit and vmap.

Each takes `(key, images, targets, strength)` and returns `(images, targets)`, with its own draw for each
example. Images are `(batch, *spatial, channels)` and keep their dtype, so augment first and normalise after.
A strength may be a traced value. Targets with the images' spatial axes are per pixel, and move with them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.data.preprocessing import LUMA
from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.ops.operands import is_float

Batch = tuple[Array, Array]
Strength = float | Array
_PAD_MODES = ("reflect", "zeros")


def flip(key: Array, images: Array, targets: Array, probability: Strength = 0.5, *, axis: int = -2) -> Batch:
    """Mirror each example with some probability: left to right, or along another `axis` of the images."""
    chosen = jax.random.bernoulli(key, probability, images.shape[:1])
    axis %= images.ndim

    def move(x: Array) -> Array:
        return jnp.where(_spread(chosen, x), jnp.flip(x, axis), x)

    return move(images), move(targets) if _is_per_pixel(images, targets) else targets


def pad_and_crop(
    key: Array, images: Array, targets: Array, padding: int | Array = 4, *, pad_mode: str = "reflect"
) -> Batch:
    """Shift by up to `padding` pixels along each spatial axis, and fill the gap by reflection or zeros."""
    if pad_mode not in _PAD_MODES:
        raise unknown("pad_mode", pad_mode, _PAD_MODES)
    reach = jnp.asarray(padding, jnp.int32)
    shifts = jax.random.randint(key, (images.ndim - 2, len(images), 1), -reach, reach + 1)

    def move(x: Array) -> Array:
        for axis, size in enumerate(images.shape[1:-1], 1):
            source = jnp.arange(size)[None] + shifts[axis - 1]
            if pad_mode == "reflect":
                source = size - 1 - jnp.abs(source % max(1, 2 * size - 2) - (size - 1))
            x = _take(x, source, axis)
        return x

    return move(images), move(targets) if _is_per_pixel(images, targets) else targets


def random_resized_crop(
    key: Array, images: Array, targets: Array, min_area: Strength = 0.35, *, max_aspect: Strength = 4 / 3
) -> Batch:
    """Stretch a random box, of `min_area` to all of an image, over the whole of it (Szegedy et al., 2015).

    The box is up to `max_aspect` times as wide or as tall as the image's own proportions. Pixels and float
    targets are interpolated linearly, and per-pixel labels come from the nearest pixel.
    """
    if images.ndim != 4:
        raise ShapeError(f"random_resized_crop takes (batch, height, width, channels), got {images.shape}.")
    draws = jax.random.uniform(key, (4, len(images), 1))
    log_area = jnp.log(min_area + (1 - min_area) * draws[0])
    log_aspect = (2 * draws[1] - 1) * jnp.minimum(jnp.log(max_aspect), -log_area)  # so that the box fits
    extents = jnp.exp((log_area - log_aspect) / 2), jnp.exp((log_area + log_aspect) / 2)

    def move(x: Array, nearest: bool) -> Array:
        moved = x
        for axis, size in enumerate(images.shape[1:3], 1):
            extent = extents[axis - 1]
            centres = draws[axis + 1] * (1 - extent) * size + (jnp.arange(size)[None] + 0.5) * extent
            source = jnp.clip(centres - 0.5, 0, size - 1)
            if nearest:
                moved = _take(moved, jnp.round(source).astype(jnp.int32), axis)
            else:
                weights = jax.nn.relu(1 - jnp.abs(source[..., None] - jnp.arange(size)[None, None]))
                moved = _combine(moved, weights, axis)
        return _like(moved, x)

    if _is_per_pixel(images, targets):
        targets = move(targets, nearest=not is_float(targets))
    return move(images, nearest=False), targets


def colour_jitter(key: Array, images: Array, targets: Array, strength: Strength = 0.4) -> Batch:
    """Scale brightness, contrast and, for RGB, saturation, each by a factor within `1 ± strength`."""
    factors = 1 + strength * jax.random.uniform(key, (3, len(images)), minval=-1)
    brightness, contrast, saturation = (_spread(factor, images) for factor in factors)
    x = grey = images.astype(jnp.float32)
    if images.shape[-1] == 3:
        grey = sum(weight * x[..., channel, None] for channel, weight in enumerate(LUMA))  # type: ignore[assignment]
        x = x + (saturation - 1) * (x - grey)
    level = grey.mean(axis=range(1, x.ndim), keepdims=True)
    return _like(brightness * (x + (contrast - 1) * (x - level)), images), targets


def cutout(key: Array, images: Array, targets: Array, size: Strength = 0.5) -> Batch:
    """Paint a box, `size` of each side long, in the image's mean colour (DeVries and Taylor, 2017)."""
    colour = images.mean(axis=range(1, images.ndim - 1), keepdims=True, dtype=jnp.float32)
    box = _box(key, images.shape, jnp.full(len(images), size))
    return jnp.where(box[..., None], _like(colour, images), images), targets


def mixup(
    key: Array, images: Array, targets: Array, alpha: Strength = 0.2, *, num_classes: int | None = None
) -> Batch:
    """Blend each example and its target with the batch's previous one (Zhang et al., 2018).

    The weight follows Beta(alpha, alpha). Integer labels need `num_classes`, and come back as probabilities.
    """
    share = _lesser_share(key, alpha, len(images))
    return _like(_blend(images, share), images), _blend(_soft(targets, num_classes), share)


def cutmix(
    key: Array, images: Array, targets: Array, alpha: Strength = 1.0, *, num_classes: int | None = None
) -> Batch:
    """Paste in a box from the batch's previous example, and mix the targets by area (Yun et al., 2019).

    The area follows Beta(alpha, alpha). Integer labels need `num_classes`, and come back as probabilities.
    """
    area_key, box_key = jax.random.split(key)
    box = _box(box_key, images.shape, _beta(area_key, alpha, len(images)) ** (1 / (images.ndim - 2)))
    share = box if _is_per_pixel(images, targets) else box.mean(axis=range(1, box.ndim), dtype=jnp.float32)
    pasted = jnp.where(box[..., None], jnp.roll(images, 1, axis=0), images)
    return pasted, _blend(_soft(targets, num_classes), share)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Augmentations in a fixed order, as one function `(key, images, targets) -> (images, targets)`.

    A strength of 0 leaves a step out. Strengths may be traced, and are the leaves of this pytree.

    Attributes:
        crop: the most area that `random_resized_crop` cuts away, as a fraction.
        pad, pad_mode: the pixels and the filling of `pad_and_crop`.
        flip, vertical_flip: the probability of mirroring left to right, and top to bottom.
        jitter: the strength of `colour_jitter`.
        cutout: the side of `cutout`'s box, as a fraction of the image's.
        mixup, cutmix: alpha. With both, each example gets one or the other.

    >>> images, labels = jnp.zeros((4, 8, 8, 3), jnp.uint8), jnp.arange(4)
    >>> augment = Augmentation(flip=0.5, pad=2, mixup=0.2)
    >>> images, targets = jax.jit(augment, static_argnums=3)(jax.random.key(0), images, labels, 10)
    >>> images.dtype.name, targets.shape
    ('uint8', (4, 10))
    """

    crop: float = 0.0
    pad: int = 0
    pad_mode: str = dataclasses.field(default="reflect", metadata={"static": True})
    flip: float = 0.0
    vertical_flip: float = 0.0
    jitter: float = 0.0
    cutout: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    def __post_init__(self) -> None:
        if self.pad_mode not in _PAD_MODES:
            raise unknown("pad_mode", self.pad_mode, _PAD_MODES)
        for name, value in vars(self).items():
            most = math.inf if name in ("pad", "mixup", "cutmix") else 1
            if isinstance(value, int | float) and not 0 <= value <= most:
                raise JaxcnnError(f"the augmentation {name} must be from 0 to {most}, got {value}.")
            if value is True and name != "pad_mode":  # flip=True would mirror every image, always
                raise JaxcnnError(f"the augmentation {name} takes a number, such as flip=0.5, not true.")

    def __call__(self, key: Array, images: Array, targets: Array, num_classes: int | None = None) -> Batch:
        """Augment a batch. To mix integer labels, give `num_classes`: they come back as probabilities."""
        keys = jax.random.split(key, 8)
        steps: list[tuple[Any, Any]] = [
            (self.crop, lambda key, x, y, crop: random_resized_crop(key, x, y, 1 - crop)),
            (self.pad, functools.partial(pad_and_crop, pad_mode=self.pad_mode)),
            (self.flip, flip),
            (self.vertical_flip, functools.partial(flip, axis=1)),
            (self.jitter, colour_jitter),
            (self.cutout, cutout),
        ]
        for index, (strength, step) in enumerate(steps):
            if _is_on(strength):
                images, targets = step(keys[index], images, targets, strength)
        mixed = [
            step(keys[6], images, targets, alpha, num_classes=num_classes)
            for alpha, step in ((self.mixup, mixup), (self.cutmix, cutmix))
            if _is_on(alpha)
        ]
        if len(mixed) < 2:
            return mixed[0] if mixed else (images, targets)
        coin = jax.random.bernoulli(keys[7], shape=images.shape[:1])
        blends = (self.mixup > 0) & (coin | (self.cutmix == 0))
        return jax.tree.map(lambda a, b: jnp.where(_spread(blends, a), a, b), *mixed)


def _is_on(strength: Strength) -> bool:
    return isinstance(strength, Array) or strength != 0


def _is_per_pixel(images: Array, targets: Array) -> bool:
    matches = targets.shape[: images.ndim - 1] == images.shape[:-1]
    if not matches and targets.ndim == images.ndim > 3:
        raise ShapeError(f"per-pixel targets {targets.shape} cannot follow images of {images.shape}.")
    return matches


def _spread(values: Array, x: Array) -> Array:
    """Values for the leading axes of `x`, shaped to broadcast over the rest."""
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def _like(values: Array, x: Array) -> Array:
    if is_float(values) and jnp.issubdtype(x.dtype, jnp.integer):
        values = jnp.clip(jnp.round(values), jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return values.astype(x.dtype)


def _take(x: Array, source: Array, axis: int) -> Array:
    """Each example's own `source` positions along an axis, and zero where they lie outside."""
    # With the axis moved to the front, XLA copies whole rows instead of single pixels.
    rows = jax.vmap(lambda example, index: example.at[index].get(mode="clip"))(
        jnp.moveaxis(x, axis, 1), source
    )
    inside = (source >= 0) & (source < x.shape[axis])
    return jnp.moveaxis(jnp.where(_spread(inside, rows), rows, jnp.zeros((), x.dtype)), 1, axis)


def _combine(x: Array, weights: Array, axis: int) -> Array:
    """Each example's own weighted sums along an axis, as one batched matrix product."""
    rows = jnp.moveaxis(x, axis, 1).astype(jnp.float32)
    return jnp.moveaxis(jnp.einsum("nij,nj...->ni...", weights, rows, precision="highest"), 1, axis)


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
    x, share = x.astype(jnp.float32), _spread(share, x).astype(jnp.float32)
    return (1 - share) * x + share * jnp.roll(x, 1, axis=0)


def _soft(targets: Array, num_classes: int | None) -> Array:
    if is_float(targets):
        return targets
    if num_classes is None:
        raise JaxcnnError("mixing integer labels needs the number of classes. Pass num_classes.")
    return jax.nn.one_hot(targets, num_classes)
