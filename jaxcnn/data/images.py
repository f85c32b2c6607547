"""Finding and decoding image files."""

import contextlib
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxcnn.errors import JaxcnnError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000

# Not all that Pillow opens: its EPS reader runs Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
# HEIC is listed, though unreadable, so that a phone's photos raise an error and are not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".pbm", ".pgm", ".ppm", ".heic", ".heif"),
)
_DAMAGE = (
    *(OSError, EOFError, ValueError, SyntaxError),  # Pillow raises SyntaxError for a broken PNG
    *(struct.error, zlib.error, zipfile.BadZipFile, tarfile.TarError),
)
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn what a missing or damaged file raises into an error that names the file."""
    try:
        yield
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise JaxcnnError(f"cannot read {os.fspath(path)!r}: {cause}.") from None


def read_image(path: str | os.PathLike[str], *, at_least: int | None = None) -> np.ndarray:
    """An image file as upright `uint8` RGB, `(height, width, 3)`, with transparency composited on white.

    With `at_least`, a JPEG is decoded at 1/2, 1/4 or 1/8 scale if both sides stay that long, which is faster.
    """
    return np.array(decode(path, at_least))


def decode(path: str | os.PathLike[str], at_least: int | None) -> "Image":
    """`read_image`, as a Pillow image."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"it has more than {MAX_PIXELS:,} pixels. Scale it down"
    with reading(path):
        try:
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(too_large)
                if at_least:
                    image.draft(None, (at_least, at_least))
                _scale_transparent_colour(image)
                ImageOps.exif_transpose(image, in_place=True)
                return _rgb(image)
        except Image.DecompressionBombError:
            raise ValueError(too_large) from None
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_FORMATS)}. Convert or remove it") from None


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


def _rgb(image: "Image") -> "Image":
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


def visible_entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without what editors, archivers and operating systems leave there."""
    with reading(folder), os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def walk_images(folder: str | os.PathLike[str], parents: tuple[str, ...] = ()) -> Iterator[str]:
    """`list_images` as strings, which take a fifth of the memory of paths."""
    real = os.path.realpath(folder)
    if real in parents:  # a link back to a folder above
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk_images(entry.path, (*parents, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth under a folder, once each and by name. Hidden files are left out."""
    return [Path(path) for path in walk_images(folder)]
