"""Augmentations that move pixels, and any per-pixel targets with them."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.data.augment.batches import Batch, Strength, is_per_pixel, like, spread
from jaxcnn.data.losses import VOID
from jaxcnn.errors import ShapeError, unknown
from jaxcnn.ops.operands import is_float

PAD_MODES = ("reflect", "zeros")


def flip(key: Array, images: Array, targets: Array, probability: Strength = 0.5, *, axis: int = -2) -> Batch:
    """Mirror each example with some probability: left to right, or along another `axis` of the images."""
    chosen = jax.random.bernoulli(key, probability, images.shape[:1])
    axis %= images.ndim

    def move(x: Array) -> Array:
        return jnp.where(spread(chosen, x), jnp.flip(x, axis), x)

    return move(images), move(targets) if is_per_pixel(images, targets) else targets


def pad_and_crop(
    key: Array, images: Array, targets: Array, padding: int | Array = 4, *, pad_mode: str = "reflect"
) -> Batch:
    """Shift by up to `padding` pixels along each spatial axis, and fill the gap by reflection or zeros."""
    reach = jnp.asarray(padding, jnp.int32)
    shifts = jax.random.randint(key, (images.ndim - 2, len(images), 1), -reach, reach + 1)

    def move(x: Array, gap: int) -> Array:
        for axis, size in enumerate(images.shape[1:-1], 1):
            source = _padded(jnp.arange(size)[None] + shifts[axis - 1], size, pad_mode)
            x = _take(x, source, axis, gap)
        return x

    return move(images, 0), move(targets, _gap_in(targets)) if is_per_pixel(images, targets) else targets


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
            moved = (
                _take(moved, jnp.round(source).astype(jnp.int32), 1)
                if nearest
                else _between_rows(moved, source)
            )
            # Unless each step is finished before the next, XLA gathers single values and not rows.
            moved = lax.optimization_barrier(lax.optimization_barrier(moved).swapaxes(1, 2))
        return like(moved, x)

    if is_per_pixel(images, targets):
        targets = move(targets, nearest=not is_float(targets))
    return move(images, nearest=False), targets


def affine(
    key: Array,
    images: Array,
    targets: Array,
    rotate: Strength = 15.0,
    *,
    scale: Strength = 0.0,
    shear: Strength = 0.0,
    pad_mode: str = "reflect",
) -> Batch:
    """Turn up to `rotate` degrees, zoom either way by up to `1 + scale`, and slant by up to `shear` degrees.

    All are about the centre, in the plane of the last two spatial axes.
    """
    draws = jax.random.uniform(key, (3, len(images)), minval=-1)
    slant = jnp.tan(jnp.radians(shear * draws[2]))
    matrix = linear_map(rotate * draws[0], slant, jnp.zeros_like(slant))
    matrix *= spread((1 + scale) ** draws[1], matrix)
    return warp(images, targets, matrix, jnp.zeros((len(images), 2)), pad_mode)


def linear_map(degrees: Array, slant_x: Array, slant_y: Array) -> Array:
    """A matrix for each example, `(batch, 2, 2)`, that slants and then turns a `(row, column)`."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    rows = (cos - sin * slant_x, cos * slant_y - sin), (sin + cos * slant_x, sin * slant_y + cos)
    return jnp.moveaxis(jnp.array(rows), -1, 0)


def warp(images: Array, targets: Array, matrix: Array, shift: Array, pad_mode: str) -> Batch:
    """Take each pixel from `matrix @ position + shift`, where a position is `(row, column)` from the centre.

    Pixels and float targets are interpolated linearly, and per-pixel labels come from the nearest pixel.
    """
    if images.ndim < 4:
        raise ShapeError(f"turning and slanting need two or more spatial axes, got {images.shape}.")
    sides, first = images.shape[-3:-1], images.ndim - 3
    rows, columns = (
        grid[None] - (side - 1) / 2 for grid, side in zip(jnp.indices(sides), sides, strict=True)
    )
    matrix, shift = matrix[..., None, None], shift[..., None, None]
    source = [
        matrix[:, i, 0] * rows + matrix[:, i, 1] * columns + shift[:, i] + (sides[i] - 1) / 2 for i in (0, 1)
    ]

    def move(x: Array, nearest: bool, gap: int) -> Array:
        planes = jnp.moveaxis(x, (first, first + 1), (1, 2))
        pixels = planes.reshape(len(x), math.prod(sides), -1)

        def at(*place: Array) -> Array:
            row, column = (
                _padded(p.astype(jnp.int32), side, pad_mode) for p, side in zip(place, sides, strict=True)
            )
            index = jnp.where((column >= 0) & (column < sides[1]), row * sides[1] + column, -1)
            return _take(pixels, index.reshape(len(x), -1), 1, gap).reshape(planes.shape)

        if nearest:
            moved = at(*map(jnp.round, source))
        else:
            top, left = map(jnp.floor, source)
            down, right = spread(source[0] - top, planes), spread(source[1] - left, planes)
            upper, lower = ((1 - right) * at(row, left) + right * at(row, left + 1) for row in (top, top + 1))
            moved = like((1 - down) * upper + down * lower, x)
        return jnp.moveaxis(moved, (1, 2), (first, first + 1))

    if is_per_pixel(images, targets):
        targets = move(targets, not is_float(targets), _gap_in(targets))
    return move(images, False, 0), targets


def _padded(source: Array, size: int, pad_mode: str) -> Array:
    """The positions, with those beyond the edges reflected back if that is the mode."""
    if pad_mode not in PAD_MODES:
        raise unknown("pad_mode", pad_mode, PAD_MODES)
    return size - 1 - jnp.abs(source % max(1, 2 * size - 2) - (size - 1)) if pad_mode == "reflect" else source


def _gap_in(targets: Array) -> int:
    """The target of a pixel from beyond the edges: void, if the type can hold that."""
    return VOID if jnp.issubdtype(targets.dtype, jnp.signedinteger) else 0


def _take(x: Array, source: Array, axis: int, gap: int = 0) -> Array:
    """Each example's own `source` positions along an axis, and `gap` where they lie outside."""
    # With the axis moved to the front, XLA copies whole rows instead of single pixels.
    rows = jax.vmap(lambda example, index: example.at[index].get(mode="clip"))(
        jnp.moveaxis(x, axis, 1), source
    )
    inside = (source >= 0) & (source < x.shape[axis])
    return jnp.moveaxis(jnp.where(spread(inside, rows), rows, jnp.array(gap, x.dtype)), 1, axis)


def _between_rows(x: Array, source: Array) -> Array:
    """Each example's own `source` positions along its first axis, interpolated linearly."""
    rows = jax.vmap(lambda example, index: example.at[index.astype(jnp.int32)].get(mode="clip"))
    above, below = (rows(x, whole(source)).astype(jnp.float32) for whole in (jnp.floor, jnp.ceil))
    return above + spread(source - jnp.floor(source), above) * (below - above)
