"""What happens to an input before a model sees it: in training, evaluation and prediction alike."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.data import resizing, trees
from jaxcnn.data.bands import read_array
from jaxcnn.data.images import MAX_PIXELS, as_rgb, decode, reading, upright
from jaxcnn.data.source import check_finite
from jaxcnn.errors import JaxcnnError, ShapeError, unknown

LUMA = (0.299, 0.587, 0.114)
_CHOICES = {
    "dtype": ("uint8", "float32"),
    "crop_mode": ("center", "squash"),
    "crop_rounding": ("nearest", "floor"),
    "interpolation": ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"),
}
_STORED_IF_SET = ("crop_rounding", "normalised_floats", "channels_first", "offset")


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
        crop_rounding: of half an odd margin: "nearest", as in timm, or "floor", as in transformers.
        normalised_floats: whether a model of bytes takes floats too, as they are.
        channels_first: whether `.npy` files and the pages of TIFFs have their channels first.
        offset: per channel, subtracted by `prepare` from values whose differences float32 would round away.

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
    crop_rounding: str = "nearest"
    normalised_floats: bool = False
    channels_first: bool = False
    offset: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name, kind in (("shape", int), ("mean", float), ("std", float), ("offset", float)):
            object.__setattr__(self, name, tuple(map(kind, np.ravel(getattr(self, name)))))
        if not any(self.offset):
            object.__setattr__(self, "offset", ())
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if min(self.shape, default=0) < 1 or not 0 < self.crop_pct <= 1:
            raise JaxcnnError(f"shape must be positive and crop_pct above 0 and at most 1. Got {self}.")
        if not {len(self.mean), len(self.std), len(self.offset) or 1} <= {1, self.shape[-1]}:
            raise JaxcnnError(f"mean and std need one value per channel, or one for all. Got {self}.")
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise JaxcnnError(f"mean and std must be finite, and std above 0. Got {self}.")

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values."""
        kept = {n: v for n, v in vars(self).items() if n not in _STORED_IF_SET or v != getattr(type(self), n)}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in kept.items()}

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> Preprocessing:
        """The inverse of `to_dict`."""
        from jaxcnn.data.several import SeveralInputs

        try:
            tree = trees.from_json(settings, lambda leaf: Preprocessing(**leaf))
        except TypeError as error:
            raise JaxcnnError(f"these are not this version's preprocessing settings: {error}.") from None
        return tree if isinstance(tree, Preprocessing) else SeveralInputs(parts=tree)

    def describe(self) -> str:
        """One prepared example in a few words, such as "28×28 with 1 channel of uint8"."""
        *sides, channels = self.shape
        parts = f"{channels} {'channel' if sides else 'value'}{'s' * (channels > 1)} of {self.dtype}"
        return f"{'×'.join(map(str, sides))} with {parts}" if sides else parts

    def example(self, batch: Any = 1) -> Any:
        """The shape and dtype of a prepared batch, for `jax.eval_shape`."""
        return jax.ShapeDtypeStruct((batch, *self.shape), self.dtype)

    def uncropped(self) -> Self:
        """The same, but resizing all of an example, as masks need."""
        return dataclasses.replace(self, crop_mode="squash", crop_pct=1.0)

    @property
    def takes_images(self) -> bool:
        """Whether the inputs are greyscale or RGB pictures, so that any image can be made to fit."""
        return self.white is not None and len(self.shape) == 3 and self.shape[-1] in (1, 3)

    def read(self, path: str | os.PathLike[str], *, draft: bool = False) -> np.ndarray:
        """One example from an image or `.npy` file. `draft`, for training, decodes a large JPEG faster."""
        # Twice the final size leaves the filter enough pixels to hide the difference. Runs of format 1 hold a
        # fingerprint of the decoded pixels, so another scale would keep them from resuming.
        at_least = math.ceil(2 * max(self.shape) / self.crop_pct) if draft else None
        example = self._opened(path, at_least)
        with reading(path):
            return self._fitted(example)

    def whole(self, example: Any) -> np.ndarray:
        """A file, a Pillow image or an array at its own size, in the model's channels and dtype."""
        example = self._opened(example)
        return example if isinstance(example, np.ndarray) else self._pixels(example)

    def resize(self, example: Any) -> np.ndarray:
        """One example from an array or a Pillow image of any size. Bytes may be greyscale, RGB or RGBA."""
        return self._fitted(self._opened(example))

    def prepare(self, inputs: Any) -> Any:
        """A batch for `normalise` from a batch, one example, an image file, or a list of examples or files.

        Images of another size or channel count are made to fit. Preparing twice changes nothing.
        """
        if isinstance(inputs, str | os.PathLike):
            return self.read(inputs)[None]
        if hasattr(inputs, "getbands"):
            return self.resize(inputs)[None]
        if isinstance(inputs, Mapping):
            raise JaxcnnError(f"this model has one input, {self.describe()}, but got a dict. Pass an array.")
        if isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], list | int | float)):
            batches = [self.prepare(example) for example in inputs] or [
                np.empty((0, *self.shape), self.dtype)
            ]
            if len({batch.dtype for batch in batches}) > 1:
                raise JaxcnnError("these inputs mix bytes with floats that are normalised. Pass one kind.")
            return np.concatenate(batches)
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
        if batch.dtype != np.uint8 and (self.white or 0) <= 255:
            raise self._misfit(array)
        return np.array([self.resize(image) for image in batch], self.dtype).reshape(-1, *self.shape)

    def normalise(self, batch: Any) -> Any:
        """A prepared batch as the float32 that the model takes. Works under jit."""
        if self.dtype == "uint8" and batch.dtype != np.uint8 and not self._is_normalised(batch):
            raise _not_bytes(batch)
        if batch.shape[-1:] != self.shape[-1:]:
            raise self._misfit(batch)
        if self._is_normalised(batch):
            return jnp.asarray(batch, jnp.float32)
        white = self.white or 1
        mean, std = (np.array(v, ndmin=batch.ndim) * white for v in (self.mean, self.std))
        return (jnp.asarray(batch, jnp.float32) - mean.astype(np.float32)) * (1 / std).astype(np.float32)

    def _is_normalised(self, array: Any) -> bool:
        return self.normalised_floats and self.dtype == "uint8" and jnp.issubdtype(array.dtype, jnp.floating)

    def _opened(self, example: Any, at_least: int | None = None) -> Any:
        """An example at its own size: a Pillow image if it is a picture of bytes, and else a cast array."""
        from PIL import Image

        if isinstance(example, str | os.PathLike):
            stored = read_array(example, deep=self.dtype != "uint8" or not self.takes_images)
            picture = None if stored else decode(example, at_least)
            with reading(example):
                return self._from_file(*stored) if stored else self._picture(picture)
        if hasattr(example, "getbands"):
            if example.mode[0] not in "IF" or self.dtype == "uint8":
                return self._picture(as_rgb(upright(example)))
            return self._from_file(np.asarray(upright(example))[..., None], True)
        array = np.asarray(example)
        if self.takes_images and array.dtype == np.uint8 and _is_picture(array.shape):
            picture = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
            return self._picture(as_rgb(picture) if picture.mode == "RGBA" else picture)
        return self._cast(self._in_channels(array))

    def _picture(self, picture: Any) -> Any:
        if not self.takes_images:
            raise JaxcnnError(f"this model takes arrays of shape {self.shape}, not images. Pass an array.")
        mode = "L" if self.shape[-1] == 1 else "RGB"
        return picture if picture.mode == mode else picture.convert(mode)

    def _pixels(self, picture: Any) -> np.ndarray:
        return self._cast(np.asarray(picture).reshape(picture.height, picture.width, -1))

    def _from_file(self, values: np.ndarray, has_channels: bool) -> Any:
        values = self._in_channels(
            np.moveaxis(values, 0, -1) if self.channels_first and not has_channels else values
        )
        if values.dtype.kind == "f":
            check_finite("values", values)
        if values.dtype == np.uint8:
            return self._opened(values)
        if values.dtype == np.uint16 and self.dtype != "uint8" and self.white in (1, 255):
            values = values * np.float32(self.white / 65535)
        return self._cast(values)

    def _in_channels(self, array: np.ndarray) -> np.ndarray:
        """One example with the model's channels. A grey picture is repeated, and colours give their luma."""
        example = array[..., None] if array.ndim == len(self.shape) - 1 else array
        if self.takes_images and example.ndim == 3 and {example.shape[-1], self.shape[-1]} == {1, 3}:
            return (
                example.repeat(3, -1)
                if self.shape[-1] == 3
                else (example @ LUMA).astype(array.dtype)[..., None]
            )
        if example.ndim != len(self.shape) or example.shape[-1] != self.shape[-1] or not example.size:
            raise self._misfit(array)
        return example

    def _fitted(self, example: Any) -> np.ndarray:
        from PIL import Image

        is_array, sides = isinstance(example, np.ndarray), self.shape[:-1]
        own = example.shape[:-1] if is_array else example.size[::-1]
        if len(sides) == 1 and own != sides:  # stretching a signal would change its frequencies
            raise self._misfit(example)
        size = resizing.covering(own, sides, self.crop_pct, squash=self.crop_mode == "squash")
        if math.prod(size) > MAX_PIXELS:
            raise JaxcnnError(f"an image of size {own} is too thin to resize. Crop it first.")
        rounding: Any = round if self.crop_rounding == "nearest" else math.floor
        starts = [rounding((whole - side) / 2) for whole, side in zip(size, sides, strict=True)]
        centre = tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))
        if not is_array:
            return self._pixels(example.resize(size[::-1], Image.Resampling[self.interpolation.upper()]))[
                centre
            ]
        resized = resizing.smooth(example, size, self.interpolation)[centre]
        return resized if resized.dtype == example.dtype else np.rint(resized).clip(0, 255).astype(np.uint8)

    def _cast(self, array: np.ndarray) -> np.ndarray:
        """The array in `dtype`, unless its values are on another scale than the training data's."""
        if array.dtype == np.uint8:
            return array if self.dtype == "uint8" else array * np.float32((self.white or 255) / 255)
        if self._is_normalised(array):
            return np.asarray(array, np.float32)
        if self.dtype == "uint8":
            if array.dtype.kind not in "iu" or array.min(initial=0) < 0 or array.max(initial=0) > 255:
                raise _not_bytes(array)
            return array.astype(np.uint8)
        if self.offset:
            shifted = array - np.array(self.offset)
            is_prepared = (array.dtype == np.float32) & (np.abs(array) < np.abs(shifted))
            array = np.where(is_prepared, array, shifted)
        array = np.asarray(array, np.float32)
        peak = array.max(initial=0) if self.white else 0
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
        "Pass the original bytes or, for floats from 0 to 1, (x * 255).round().astype('uint8'). "
        "For floats that are already normalised, set normalised_floats in its preprocessing."
    )
