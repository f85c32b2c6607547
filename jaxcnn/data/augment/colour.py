"""Augmentations that change colours, and TrivialAugment."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.data.augment.batches import Batch, Strength, like, spread
from jaxcnn.data.augment.geometry import linear_map, warp
from jaxcnn.data.preprocessing import LUMA

OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "brightness"),
    *("saturation", "contrast", "sharpness", "posterise", "solarise", "autocontrast", "equalise"),
)


def colour_jitter(key: Array, images: Array, targets: Array, strength: Strength = 0.4) -> Batch:
    """Scale brightness, contrast and, for RGB, saturation, each by a factor within `1 ± strength`."""
    factors = 1 + strength * jax.random.uniform(key, (3, len(images)), minval=-1)
    return like(_enhanced(images.astype(jnp.float32), *factors), images), targets


def trivial_augment(
    key: Array, images: Array, targets: Array, probability: Strength = 1.0, *, pad_mode: str = "reflect"
) -> Batch:
    """Give each example, with some probability, one of `OPERATIONS` at a random strength.

    This is TrivialAugment with the wide ranges (Müller and Hutter, 2021).
    """
    draws = jax.random.uniform(key, (3, len(images)))
    operation = jnp.where(draws[0] < probability, (draws[1] * len(OPERATIONS)).astype(jnp.int32), 0)
    return operate(images, targets, operation, 2 * draws[2] - 1, pad_mode)


def operate(images: Array, targets: Array, operation: Array, strength: Array, pad_mode: str) -> Batch:
    """Give each example its `operation`, an index into `OPERATIONS`, at its `strength` from -1 to 1."""

    def amount(name: str) -> Array:
        return jnp.where(operation == OPERATIONS.index(name), strength, 0)

    def choose(name: str, changed: Array) -> Array:
        return jnp.where(spread(operation == OPERATIONS.index(name), x), changed, x)

    matrix = linear_map(135 * amount("rotate"), 0.99 * amount("shear_x"), 0.99 * amount("shear_y"))
    reach = (min(32, side // 2) for side in images.shape[-3:-1])  # so that a small image stays in view
    shifts = [jnp.round(most * amount(f"translate_{axis}")) for axis, most in zip("yx", reach, strict=False)]
    images, targets = warp(images, targets, matrix, jnp.stack(shifts, 1), pad_mode)

    x, spatial = images.astype(jnp.float32), range(1, images.ndim - 1)
    low, high = x.min(spatial, keepdims=True), x.max(spatial, keepdims=True)
    black, step = jnp.float32(0), jnp.float32(1)
    if images.dtype != jnp.uint8:  # whose white is unknown, so each example's own range stands in
        black = jnp.minimum(low.min(-1, keepdims=True), 0)
        step = jnp.maximum(high.max(-1, keepdims=True) - black, 1e-30) / 255
    x, low, high = ((values - black) / step for values in (x, low, high))
    levels, size = jnp.round(x), spread(jnp.abs(strength), x)
    x = choose("equalise", _equalised(levels.astype(jnp.int32)))
    x = _enhanced(x, *(1 + 0.99 * amount(name) for name in ("brightness", "contrast", "saturation")))
    x += 0.99 * spread(amount("sharpness"), x) * (x - _smoothed(x))
    x = choose("posterise", levels - levels % 2 ** jnp.round(6 * size))
    x = choose("solarise", jnp.where(x >= 255 * (1 - size), 255 - x, x))
    x = choose("autocontrast", jnp.where(high > low, (x - low) * 255 / jnp.maximum(high - low, 1e-30), x))
    return like(jnp.clip(x, 0, 255) * step + black, images), targets


def _enhanced(x: Array, brightness: Array, contrast: Array, saturation: Array) -> Array:
    grey: Any = x
    if x.shape[-1] == 3:
        grey = sum(weight * x[..., channel, None] for channel, weight in enumerate(LUMA))
        x = x + (spread(saturation, x) - 1) * (x - grey)
    level = grey.mean(axis=range(1, x.ndim), keepdims=True)
    return spread(brightness, x) * (x + (spread(contrast, x) - 1) * (x - level))


def _smoothed(x: Array) -> Array:
    """Pillow's smoothing: a 3×3 mean in which the centre weighs five. The border stays."""
    if min(x.shape[-3:-1]) < 3:
        return x
    rows = x[..., :-2, :, :] + x[..., 1:-1, :, :] + x[..., 2:, :, :]
    box = rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :]
    return x.at[..., 1:-1, 1:-1, :].set((box + 4 * x[..., 1:-1, 1:-1, :]) / 13)


def _equalised(levels: Array) -> Array:
    """Levels from 0 to 255, spread so that each channel of each example has a flat histogram."""

    def one(channel: Array) -> Array:
        counts = jnp.bincount(channel.ravel(), length=256)
        step = (channel.size - counts[channel.max()]) // 255
        table = (step // 2 + jnp.cumsum(counts) - counts) // jnp.maximum(step, 1)
        return jnp.where(step > 0, jnp.minimum(table, 255)[channel], channel)

    return jax.vmap(jax.vmap(one, -1, -1))(levels)
