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

from jaxcnn.checks import is_off
from jaxcnn.data import trees
from jaxcnn.data.augment.batches import Batch, spread
from jaxcnn.data.augment.colour import colour_jitter, trivial_augment
from jaxcnn.data.augment.geometry import PAD_MODES, affine, flip, pad_and_crop, random_resized_crop
from jaxcnn.data.augment.mixing import cutmix, cutout, mixup
from jaxcnn.errors import JaxcnnError, unknown

__all__ = [
    "Augmentation",
    "affine",
    "colour_jitter",
    "cutmix",
    "cutout",
    "flip",
    "mixup",
    "pad_and_crop",
    "random_resized_crop",
    "trivial_augment",
]
_GREATEST = {"pad": math.inf, "mixup": math.inf, "cutmix": math.inf, "rotate": 180, "shear": 60}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Augmentations in a fixed order, as one function `(key, images, targets) -> (images, targets)`.

    A strength of 0 leaves a step out. Strengths may be traced, and are the leaves of this pytree.

    Attributes:
        crop: the most area that `random_resized_crop` cuts away, as a fraction.
        rotate, scale, shear: the strengths of `affine`.
        pad: the pixels of `pad_and_crop`.
        pad_mode: what fills the gaps that moving an image leaves.
        flip, vertical_flip: the probability of mirroring left to right, and top to bottom.
        trivial: the probability of `trivial_augment`.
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
    rotate: float = 0.0
    scale: float = 0.0
    shear: float = 0.0
    trivial: float = 0.0

    def __post_init__(self) -> None:
        if self.pad_mode not in PAD_MODES:
            raise unknown("pad_mode", self.pad_mode, PAD_MODES)
        for name, value in vars(self).items():
            most = _GREATEST.get(name, 1)
            if isinstance(value, int | float) and not 0 <= value <= most:
                raise JaxcnnError(f"the augmentation {name} must be from 0 to {most}, got {value}.")
            if value is True and name != "pad_mode":  # flip=True would mirror every image, always
                raise JaxcnnError(f"the augmentation {name} takes a number, such as flip=0.5, not true.")

    def __call__(self, key: Array, images: Any, targets: Any, num_classes: Any = None) -> tuple[Any, Any]:
        """Augment a batch. To mix integer labels, give `num_classes`: they come back as probabilities.

        In pytrees, the parts of an example all get the same draw. `num_classes` then has the targets' form.
        """
        if not (trees.is_tree(images) or trees.is_tree(targets)):
            return self._augment(key, images, targets, num_classes)
        lead = max(jax.tree.leaves(images), key=jnp.ndim)
        labels = jnp.zeros(len(lead))

        def follow(part: Array, count: int | None) -> Array:
            return self._augment(key, lead, part, count)[1]

        def change(part: Array) -> Array:
            return self._augment(key, part, labels, None)[0] if part.ndim == lead.ndim else follow(part, None)

        counts = (
            num_classes
            if isinstance(num_classes, dict | tuple)
            else jax.tree.map(lambda _: num_classes, targets)
        )
        return jax.tree.map(change, images), jax.tree.map(follow, targets, counts)

    def _augment(self, key: Array, images: Array, targets: Array, num_classes: int | None) -> Batch:
        # Each step keeps its key whichever others are added, so that stored runs resume as they began.
        keys = [*jax.random.split(key, 8), *(jax.random.fold_in(key, index) for index in (8, 9))]
        warp = functools.partial(affine, scale=self.scale, shear=self.shear, pad_mode=self.pad_mode)
        steps: list[tuple[int, Any, list[Any]]] = [
            (0, lambda key, x, y, crop: random_resized_crop(key, x, y, 1 - crop), [self.crop]),
            (8, warp, [self.rotate, self.scale, self.shear]),
            (1, functools.partial(pad_and_crop, pad_mode=self.pad_mode), [self.pad]),
            (2, flip, [self.flip]),
            (3, functools.partial(flip, axis=1), [self.vertical_flip]),
            (9, functools.partial(trivial_augment, pad_mode=self.pad_mode), [self.trivial]),
            (4, colour_jitter, [self.jitter]),
            (5, cutout, [self.cutout]),
        ]
        for index, step, strengths in steps:
            if not all(map(is_off, strengths)):
                images, targets = step(keys[index], images, targets, strengths[0])
        mixed = [
            step(keys[6], images, targets, alpha, num_classes=num_classes)
            for alpha, step in ((self.mixup, mixup), (self.cutmix, cutmix))
            if not is_off(alpha)
        ]
        if len(mixed) < 2:
            return mixed[0] if mixed else (images, targets)
        coin = jax.random.bernoulli(keys[7], shape=images.shape[:1])
        blends = (self.mixup > 0) & (coin | (self.cutmix == 0))
        return jax.tree.map(lambda a, b: jnp.where(spread(blends, a), a, b), *mixed)
