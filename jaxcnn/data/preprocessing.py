"""What happens to an input before a model sees it: in training, evaluation and prediction alike."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.data.images import MAX_PIXELS, decode, reading
from jaxcnn.errors import JaxcnnError, ShapeError, unknown

_CHOICES = {
    "dtype": ("uint8", "float32"),
    "crop_mode": ("center", "squash"),
    "interpolation": ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"),
}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """`prepare` makes a batch of `shape` and `dtype` on the host, and `normalise` scales it on the device.

    Attributes:
        shape: of one example, `(*spatial, channels)`.
        mean, std: per channel, or one for all. For pixels they are on a scale where white is 1.
        dtype: "uint8" for bytes, which refuses floats because their scale is unknown, or "float32".
        white: the value of a white pixel, or None if the inputs are not pixels.
        crop_pct: an image is resized to `shape / crop_pct`, then its centre is cut out, as in timm.
        crop_mode: "center" keeps the aspect ratio in that resizing, and "squash" does not.
        interpolation: the name of one of Pillow's filters.

    >>> Preprocessing((28, 28, 1)).prepare(np.zeros((480, 640, 3), np.uint8)).shape
    (1, 28, 28, 1)
    """

    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    dtype: str = "uint8"
    white: float | None = 255.0
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        for name, kind in (("shape", int), ("mean", float), ("std", float)):
            object.__setattr__(self, name, tuple(map(kind, np.ravel(getattr(self, name)))))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if min(self.shape, default=0) < 1 or not 0 < self.crop_pct <= 1:
            raise JaxcnnError(f"shape must be positive and crop_pct above 0 and at most 1. Got {self}.")
        if not {len(self.mean), len(self.std)} <= {1, self.shape[-1]}:
            raise JaxcnnError(f"mean and std need one value per channel, or one for all. Got {self}.")
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise JaxcnnError(f"mean and std must be finite, and std above 0. Got {self}.")

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values."""
        return {name: list(v) if isinstance(v, tuple) else v for name, v in vars(self).items()}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        try:
            return cls(**settings)
        except TypeError as error:
            raise JaxcnnError(f"these are not this version's preprocessing settings: {error}.") from None

    @property
    def takes_images(self) -> bool:
        """Whether the inputs are greyscale or RGB pictures, so that any image can be made to fit."""
        return self.white is not None and len(self.shape) == 3 and self.shape[-1] in (1, 3)

    def read(self, path: str | os.PathLike[str], *, draft: bool = False) -> np.ndarray:
        """One example from an image file. `draft`, for training only, decodes a large JPEG at less cost."""
        # Twice the final size leaves the filter enough pixels to hide the difference. Stored runs hold a
        # fingerprint of the decoded pixels, so another scale would keep them from resuming.
        at_least = math.ceil(2 * max(self.shape) / self.crop_pct) if draft else None
        picture = decode(path, at_least)
        with reading(path):
            return self._fitted(picture)

    def resize(self, image: np.ndarray) -> np.ndarray:
        """One example from a `uint8` image of any size: greyscale, RGB or RGBA."""
        from PIL import Image

        if image.dtype != np.uint8 or not _is_picture(image.shape):
            raise self._misfit(image)
        picture = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        if picture.mode == "RGBA":
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
        return self._fitted(picture)

    def prepare(self, inputs: Any) -> np.ndarray:
        """A batch for `normalise` from a batch, one example, an image file, or a list of examples or files.

        Images of another size or channel count are made to fit. Preparing twice changes nothing.
        """
        if isinstance(inputs, str | os.PathLike):
            return self.read(inputs)[None]
        if isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], list | int | float)):
            empty = np.empty((0, *self.shape), self.dtype)
            return np.concatenate([empty, *(self.prepare(example) for example in inputs)])
        if hasattr(inputs, "getbands"):  # a Pillow image, whose array may hold palette indices
            raise JaxcnnError("got a Pillow image. Pass its file's path, or an array from read_image.")
        array = np.asarray(inputs)
        forms = [self.shape, self.shape[:-1]] if self.shape[-1] == 1 else [self.shape]
        if array.shape in forms or array.shape[1:] in forms:
            return self._cast(array.reshape(-1, *self.shape))
        batch = array[None] if _is_picture(array.shape) else array
        is_flattened = array.shape[1:] == (math.prod(self.shape),)
        fits = self.takes_images and _is_picture(batch.shape[1:])
        if not fits or is_flattened or self._is_channels_first(array):
            raise self._misfit(array)
        if self.dtype == "uint8":
            batch = self._cast(batch)
        return np.array([self.resize(image) for image in batch], self.dtype).reshape(-1, *self.shape)

    def normalise(self, batch: Any) -> Array:
        """A prepared batch as the float32 that the model takes. Works under jit."""
        if self.dtype == "uint8" and batch.dtype != np.uint8:
            raise _not_bytes(batch)
        if batch.shape[-1:] != self.shape[-1:]:
            raise self._misfit(batch)
        white = self.white or 1
        mean, std = (np.array(v, ndmin=batch.ndim) * white for v in (self.mean, self.std))
        return (jnp.asarray(batch, jnp.float32) - mean.astype(np.float32)) * (1 / std).astype(np.float32)

    def _fitted(self, picture: Any) -> np.ndarray:
        from PIL import Image

        if not self.takes_images:
            raise JaxcnnError(f"this model takes arrays of shape {self.shape}, not images. Pass an array.")
        if picture.mode != (mode := "L" if self.shape[-1] == 1 else "RGB"):
            picture = picture.convert(mode)
        height, width = self._resized_size(picture.height, picture.width)
        top, left = round((height - self.shape[0]) / 2), round((width - self.shape[1]) / 2)
        if height * width > MAX_PIXELS:
            raise JaxcnnError(f"an image of size {picture.size} is too thin to resize. Crop it first.")
        picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.asarray(picture.crop((left, top, left + self.shape[1], top + self.shape[0])))
        return self._cast(pixels.reshape(self.shape))

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        if (height, width) == self.shape[:2]:  # as in `prepare`, so that a file and its array agree
            return height, width
        rows, columns = (math.floor(side / self.crop_pct) for side in self.shape[:2])
        if self.crop_mode == "squash":
            return rows, columns
        if rows != columns:  # timm rounds for an oblong target, and truncates for a square one
            ratio = min(height / rows, width / columns)
            return round(height / ratio), round(width / ratio)
        short = min(height, width)
        return rows * height // short, columns * width // short

    def _cast(self, array: np.ndarray) -> np.ndarray:
        """The array in `dtype`, unless its values are on another scale than the training data's."""
        if array.dtype == np.uint8:
            return array if self.dtype == "uint8" else array * np.float32((self.white or 255) / 255)
        if self.dtype == "uint8":
            if array.dtype.kind not in "iu" or array.min(initial=0) < 0 or array.max(initial=0) > 255:
                raise _not_bytes(array)
            return array.astype(np.uint8)
        array = np.asarray(array, np.float32)
        peak = array.max(initial=0)
        if (self.white == 1 and peak > 32) or (self.white == 255 and 0 < peak <= 1):
            raise JaxcnnError(
                f"this model takes pixels from 0 to {self.white:g}, but the brightest here is {peak:g}. "
                "Scale them as the training data was scaled."
            )
        return array

    def _is_channels_first(self, array: Any) -> bool:
        moved = (self.shape[-1], *self.shape[:-1])
        pictures = self.takes_images and array.ndim > 2 and array.shape[-3] in (1, 3) and array.shape[-1] > 4
        return array.shape[-len(moved) :] == moved or pictures

    def _misfit(self, array: Any) -> ShapeError:
        hint = " It looks channels-first: move the channels last." if self._is_channels_first(array) else ""
        resized = " (only uint8 images are resized)" if self.takes_images else ""
        return ShapeError(
            f"each input must have shape {self.shape}{resized}, got {array.dtype} {array.shape}.{hint}"
        )


def _is_picture(shape: tuple[int, ...]) -> bool:
    return 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4)))


def _not_bytes(array: Any) -> JaxcnnError:
    return JaxcnnError(
        f"this model takes uint8 pixels from 0 to 255 and normalises them itself, got {array.dtype}. "
        "Pass the original bytes or, for floats from 0 to 1, (x * 255).round().astype('uint8')."
    )
