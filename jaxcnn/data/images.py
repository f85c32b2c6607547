"""Decoding image files."""

import contextlib
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcnn.errors import JaxcnnError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. Scale it down"

# Not all that Pillow opens: its EPS reader runs Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000")
_DAMAGE = (
    *(OSError, EOFError, ValueError, SyntaxError),  # Pillow raises SyntaxError for a broken PNG
    *(struct.error, zlib.error, zipfile.BadZipFile, tarfile.TarError),
)
_ORIENTATION = 0x0112
# For each EXIF orientation: whether to swap the axes, and which of them to mirror after that.
_TURNS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], damage: tuple[type[Exception], ...] = _DAMAGE) -> Iterator[None]:
    """Turn what a missing or damaged file raises into an error that names the file."""
    try:
        yield
    except damage as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".") or "it is damaged"
        raise JaxcnnError(f"cannot read {os.fspath(path)!r}: {cause}.") from None


def read_image(path: str | os.PathLike[str], *, at_least: int | None = None) -> np.ndarray:
    """An image file as upright `uint8` RGB, `(height, width, 3)`, with transparency composited on white.

    With `at_least`, a JPEG is decoded at 1/2, 1/4 or 1/8 scale if both sides stay that long, which is faster.
    """
    return np.array(decode(path, at_least))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator["Image"]:
    """An image file of which only the header has been read. Damage met while it is open names the file."""
    from PIL import Image, UnidentifiedImageError

    with reading(path):
        try:
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(TOO_LARGE)
                yield image
        except Image.DecompressionBombError:
            raise ValueError(TOO_LARGE) from None
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_FORMATS)}. Convert or remove it") from None


def decode(path: str | os.PathLike[str], at_least: int | None) -> "Image":
    """`read_image`, as a Pillow image."""
    with opened(path) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        _scale_transparent_colour(image)
        return as_rgb(upright(image))


def upright(image: "Image") -> "Image":
    """The image, decoded and turned as its EXIF says. Pillow's own way fails on a tag of a wrong type."""
    from PIL.Image import Transpose

    image.load()
    try:
        swapped, mirrored = _turn(image.getexif().get(_ORIENTATION))
    except _DAMAGE:  # the pixels are whole
        return image
    image = image.transpose(Transpose.TRANSPOSE) if swapped else image
    for axis in mirrored:
        image = image.transpose((Transpose.FLIP_TOP_BOTTOM, Transpose.FLIP_LEFT_RIGHT)[axis])
    return image


def upright_array(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """`upright`, for `(height, width, channels)`."""
    swapped, mirrored = _turn(orientation)
    return np.flip(pixels.swapaxes(0, 1) if swapped else pixels, mirrored)


def _turn(orientation: Any) -> tuple[bool, tuple[int, ...]]:
    if isinstance(orientation, tuple | bytes) and orientation:
        orientation = orientation[0]
    return _TURNS.get(int(orientation or 1), (False, ()))


def _scale_transparent_colour(image: "Image") -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None:
        return
    layout = image.tile[0][3]  # type: ignore[attr-defined]
    if layout == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    elif layout in ("L;2", "L;4") and colour <= (top := 2 ** int(layout[-1]) - 1):
        image.info["transparency"] = colour * 255 // top


def as_rgb(image: "Image") -> "Image":
    """An image of any mode in 8-bit RGB, with transparency composited on white."""
    from PIL import Image

    if image.mode[0] in "IF":  # deep greyscale, which `convert` would clip to white
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not within 0 to {white}. Pass such data to from_arrays")
        grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
