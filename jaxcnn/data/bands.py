"""Files that hold more than 8-bit grey or RGB can: deep and many-band images, stacks of pages, and `.npy`."""

import math
import os
from typing import Any, NamedTuple

import numpy as np

from jaxcnn.data.images import MAX_PIXELS, TOO_LARGE, opened, reading, upright, upright_array

_NEVER_DEEP = (".jpg", ".jpeg", ".webp", ".bmp", ".gif")


class Stored(NamedTuple):
    """A file's values in their own type, and whether the file says that the last axis holds channels."""

    values: np.ndarray
    has_channels: bool


def read_array(path: str | os.PathLike[str], *, deep: bool) -> Stored | None:
    """Every level, band and page of a file. None for a picture of 8 bits or, unless `deep`, of any depth."""
    name = os.fspath(path).lower()
    with reading(path, (Exception,)):  # a damaged header makes these parsers raise anything
        if name.endswith(".npy"):
            return _read_npy(path)
        if name.endswith((".tif", ".tiff")) and (stored := _read_tiff(path, deep)):
            return stored
    return _read_deep(path) if deep and not name.endswith(_NEVER_DEEP) else None


def _read_npy(path: str | os.PathLike[str]) -> Stored:
    values = np.lib.format.open_memmap(path, "r")  # which believes no header that overstates the size
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise ValueError(f"it holds {values.dtype} {values.shape}. Save an array of real numbers")
    return Stored(np.array(values), False)


def _read_tiff(path: str | os.PathLike[str], deep: bool) -> Stored | None:
    import tifffile

    with open(path, "rb") as start:
        if start.read(2) not in (b"II", b"MM"):  # another format under this name
            return None
    with tifffile.TiffFile(path) as file:
        series = [s for s in file.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)] or file.series
        if not series or len({(s.shape, s.dtype) for s in series}) > 1:
            raise ValueError(f"it holds {len(series)} images of different kinds. Save each in its own file")
        page, axes = series[0].keyframe, "Q" * (len(series) > 1) + series[0].axes
        # Of the bands past those of the colour space, only one that is marked as alpha is not data.
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
        is_picture = set(axes) <= set("YXS") and len(page.extrasamples) == has_alpha
        # Pillow has every compression without a further package, and reads one band at any usual depth.
        if is_picture and (
            page.bitspersample <= 8 or not deep or ("S" not in axes and page.compression != 1)
        ):
            return None
        if (
            math.prod(n for n, axis in zip(series[0].shape, series[0].axes, strict=True) if axis != "S")
            > MAX_PIXELS
        ):
            raise ValueError(TOO_LARGE)
        values = np.stack([s.asarray() for s in series]) if len(series) > 1 else series[0].asarray()
        orientation = page.tags.valueof("Orientation")
    bands = [index for index, axis in enumerate(axes) if axis in "CS"]
    if not bands and set(axes) - set("ZYX"):  # pages, which may be slices or bands
        return Stored(values, False)
    values = np.moveaxis(values, bands, range(-len(bands), 0))
    values = values.reshape(*values.shape[: len(axes) - len(bands)], -1)
    if has_alpha:
        values = _on_white(values, premultiplied=page.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA)
    return Stored(upright_array(values, orientation) if values.ndim == 3 else values, True)


def _read_deep(path: str | os.PathLike[str]) -> Stored | None:
    with opened(path) as image:
        if image.mode[0] in "IF":
            values = np.asarray(upright(image))[..., None]
            is_16_bit = values.dtype.kind == "u" or image.format in ("PNG", "PPM")
            return Stored(values.astype(np.uint16) if is_16_bit else values, True)
        layout = image.tile[0][3] if image.format == "PNG" else None  # type: ignore[attr-defined]
        if layout not in ("RGB;16B", "RGBA;16B"):
            return None
        high = np.asarray(upright(image), np.uint16)
    # Pillow keeps the high byte of each value in colour. Told of the other byte order, it keeps the low one.
    with opened(path) as image:
        tiles: Any = image.tile  # type: ignore[attr-defined]
        tiles[0] = tiles[0]._replace(args=layout[:-1] + "L")
        values = high << 8 | np.asarray(upright(image))
    return Stored(_on_white(values, premultiplied=False) if values.shape[-1] == 4 else values, True)


def _on_white(values: np.ndarray, *, premultiplied: bool) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    alpha = values[..., -1:] / white
    blended = values[..., :-1] * (1 if premultiplied else alpha) + white * (1 - alpha)
    return (blended if white == 1 else np.rint(blended)).astype(values.dtype)
