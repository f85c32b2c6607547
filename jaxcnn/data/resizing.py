"""Resizing examples and masks with any number of spatial axes."""

import math
from collections.abc import Sequence

import numpy as np


def covering(
    own: tuple[int, ...], sides: tuple[int, ...], crop_pct: float, *, squash: bool
) -> tuple[int, ...]:
    """The size to bring an example to, before its centre of `sides` is cut out."""
    if own == sides:  # as `prepare` leaves an array of the right shape, so that a file and its array agree
        return own
    wanted = tuple(math.floor(side / crop_pct) for side in sides)
    if squash:
        return wanted
    if len(set(wanted)) > 1:  # timm rounds for an oblong target, and truncates for a square one
        ratio = min(length / side for length, side in zip(own, wanted, strict=True))
        return tuple(round(length / ratio) for length in own)
    return tuple(wanted[0] * length // min(own) for length in own)


def smooth(example: np.ndarray, sides: Sequence[int], interpolation: str) -> np.ndarray:
    """An example, `(*spatial, channels)`, resized in float32 by a Pillow filter, an axis at a time."""
    from PIL import Image

    for axis, side in enumerate(sides):
        if example.shape[axis] != side:
            moved = np.moveaxis(example, axis, -1)
            rows = Image.fromarray(np.ascontiguousarray(moved, np.float32).reshape(-1, moved.shape[-1]))
            resized = rows.resize((side, rows.height), Image.Resampling[interpolation.upper()])
            example = np.moveaxis(np.asarray(resized).reshape(*moved.shape[:-1], side), -1, axis)
    return example


def nearest(mask: np.ndarray, sides: Sequence[int]) -> np.ndarray:
    """A mask resized so that each pixel takes the value under its centre."""
    for axis, side in enumerate(sides):
        if mask.shape[axis] != side:
            mask = mask.take((2 * np.arange(side) + 1) * mask.shape[axis] // (2 * side), axis)
    return mask
