"""The values that masks hold, as integers: a grey level or palette index as it is, and a colour packed."""

import os
import re
from typing import Any

import numpy as np

from jaxcnn.data.bands import read_array
from jaxcnn.data.images import opened, reading, upright

COLOUR = 1 << 24  # added to 0xRRGGBB. A grey is its level, whether its file is grey or RGB


def pack_colours(rgb: Any) -> np.ndarray:
    """The level of each pixel of RGB, which is the last axis."""
    red, green, blue = np.moveaxis(np.asarray(rgb, np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def level_name(level: int, *, as_colour: bool = False) -> str:
    """A level as a user writes it.

    >>> level_name(255), level_name(255, as_colour=True), level_name(level_of("#804080"))
    ('255', '#ffffff', '#804080')
    """
    if level >= COLOUR:
        return f"#{level - COLOUR:06x}"
    return f"#{level * 0x010101:06x}" if as_colour else str(level)


def level_of(name: str) -> int | None:
    """The inverse of `level_name`, or None for any other text."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", name):
        return int(pack_colours(list(bytes.fromhex(name[1:]))))
    return int(name) if re.fullmatch(r"-?\d+", name) else None


def read_mask(path: str | os.PathLike[str]) -> tuple[np.ndarray, list[int] | None]:
    """The level of each pixel in a file, upright, and its palette if it has one."""
    if (stored := read_array(path, deep=True)) is not None:
        mask, has_channels = stored
        with reading(path):
            if has_channels and mask.shape[-1] > 1:
                raise ValueError(
                    f"a mask has one band, and this has {mask.shape[-1]}. Save each pixel's class"
                )
            if mask.dtype.kind == "f" and (mask % 1 != 0).any():
                raise ValueError("it holds fractions. Save a whole number for each pixel's class")
        return (mask[..., 0] if mask.shape[-1] == 1 else mask).astype(np.int32), None
    with opened(path) as stored_image:
        image = upright(stored_image)
        if image.mode in ("1", "L", "P"):
            return np.asarray(image).astype(np.uint8), image.getpalette() if image.mode == "P" else None
        pixels = np.asarray(image.convert("RGBA"))
        return np.where(pixels[..., 3] == 0, 0, pack_colours(pixels[..., :3])), None
