"""The preprocessing for data that comes without any, read off the training data."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcnn.data import trees
from jaxcnn.data.bands import read_array
from jaxcnn.data.images import read_image
from jaxcnn.data.levels import read_mask
from jaxcnn.data.moments import offsets, rounded_moments
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.several import SeveralInputs
from jaxcnn.data.source import are_files
from jaxcnn.data.splits import Split, in_parallel
from jaxcnn.errors import JaxcnnError, ShapeError, unknown

Size = int | tuple[int, ...] | None
_CHANNELS = ("first", "last", "none")
_PHOTO_SIDE, _LARGEST_KEPT = 224, 256
_SAMPLED_FILES = 64
_SAMPLED_VALUES = 2**25


def infer(x: Any, y: Any, given: Preprocessing | None, size: Size, channels: str | None) -> Preprocessing:
    """The preprocessing of training inputs, without statistics. Masks in `y` show which axes are spatial."""
    if channels not in (None, *_CHANNELS):
        raise unknown("channels", channels, _CHANNELS)
    if are_files(x):
        paths = x[_sample(len(x), _SAMPLED_FILES)]
        if given is not None:
            return _at_the_files_depth(given, paths, channels)
        mask = read_mask(y[0])[0].shape if are_files(y) else None
        return _infer_from_files(paths, size, channels or _shown_by(mask, _look_at(x[0]).shape), bool(mask))
    if given is not None:
        return given
    masks = [part.shape[1:] for part in jax.tree.leaves(y) if part.dtype.kind != "f" and part.ndim > 2]

    def one(x: np.ndarray) -> Preprocessing:
        layout = channels or _shown_by(masks[0] if masks else None, x.shape[1:])
        steps = infer_from_arrays(x, size, None if layout == "first" else layout)
        if layout == "first" or (layout is None and size is None and _is_doubtful(steps.shape)):
            raise ShapeError(
                f"which axis of inputs of shape {x.shape} holds the channels? If they are channels-first, "
                'pass np.moveaxis(x, 1, -1). Else set channels="last", or channels="none" if no axis does.'
            )
        return steps

    return SeveralInputs(parts=jax.tree.map(one, x)) if trees.is_tree(x) else one(x)


def infer_from_arrays(x: np.ndarray, size: Size = None, channels: str | None = None) -> Preprocessing:
    """The shape and scale of a batch of examples."""
    is_bytes = x.dtype == np.uint8
    white = 255.0 if is_bytes else _white(x, x.min(), x.max())
    shape = x.shape[1:]
    if channels == "none" or not shape or (channels is None and _is_grey_picture(shape, is_bytes, white)):
        shape = (*shape, 1)
    if channels is None and len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 4:
        raise ShapeError(f"inputs of shape {x.shape} look channels-first. Pass np.moveaxis(x, 1, -1).")
    is_picture = len(shape) == 3 and shape[-1] in (1, 3)
    if size is not None:
        if not (is_picture and is_bytes):
            raise JaxcnnError(f"size applies to uint8 images only, not to {x.dtype} {x.shape}.")
        shape = (*_sides(size, 2), shape[-1])
    if is_bytes or (is_picture and white == 255 and x.dtype.kind in "iu"):
        return Preprocessing(shape)
    offset = tuple(offsets(x.reshape(-1, shape[-1])))
    return Preprocessing(shape, dtype="float32", white=white if len(shape) > 2 else None, offset=offset)


def _is_grey_picture(shape: tuple[int, ...], is_bytes: bool, white: float | None) -> bool:
    """Two axes are a greyscale picture or a sequence with channels."""
    return len(shape) == 2 and bool(white) and (min(shape) > 4 if is_bytes else shape[0] == shape[1] >= 16)


def _is_doubtful(shape: tuple[int, ...]) -> bool:
    """Whether the last axis looks more like time, a width or a depth than like channels."""
    *sides, last = shape
    if len(sides) < 2:
        return bool(sides) and sides[0] <= 16 < last and last >= 8 * sides[0]
    are_features = len(set(sides)) == 1 and sides[0] < last  # as a spectrum for each pixel of a patch
    ends_in_a_square = last == sides[-1] > 4 and (last == 16 or sides[0] != last)
    return not are_features and (last > 16 or ends_in_a_square)


def _shown_by(mask: tuple[int, ...] | None, shape: tuple[int, ...]) -> str | None:
    """Where the channels are, in an example that has a mask of this shape."""
    if mask == shape and shape[-1] > 4:
        return "none"
    return "last" if mask == shape[:-1] else "first" if mask == shape[1:] else None


def _white(x: np.ndarray, low: float, high: float) -> float | None:
    """The value of white, if the values look like pixels."""
    if low >= 0 and 0.5 < high <= 1:
        return 1.0
    return 255.0 if low >= 0 and 127 < high <= 255 and not (x[:16] % 1).any() else None


class _Look(NamedTuple):
    path: str
    shape: tuple[int, ...]
    has_channels: bool
    extremes: np.ndarray  # the least and the greatest value along the last axis, in the file's type


def _look_at(path: str) -> _Look:
    if (stored := read_array(path, deep=True)) is None:
        image = read_image(path, at_least=2 * _PHOTO_SIDE)
        shape = *image.shape[:2], 3 if (image[..., 1:] != image[..., :1]).any() else 1
        return _Look(path, shape, True, np.array([[0], [255]], np.uint8))
    rows = stored.values.reshape(-1, stored.values.shape[-1])
    return _Look(path, stored.values.shape, stored.has_channels, np.stack([rows.min(0), rows.max(0)]))


def _scale_of(looks: list[_Look]) -> dict[str, Any]:
    """The `dtype` and `white` of these files. 16-bit files may use fewer of their bits."""
    values = np.concatenate([look.extremes.ravel() for look in looks])
    if values.dtype == np.uint8:
        return {}
    if values.dtype == np.uint16:
        return {"dtype": "float32", "white": 2.0 ** max(9, int(values.max()).bit_length()) - 1}
    return {"dtype": "float32", "white": 1.0 if _white(values, values.min(), values.max()) == 1 else None}


def _at_the_files_depth(given: Preprocessing, paths: np.ndarray, channels: str | None) -> Preprocessing:
    """A model's own preprocessing, made to keep every level if the files are deeper than bytes."""
    given = dataclasses.replace(given, channels_first=True) if channels == "first" else given
    if given.dtype != "uint8" or not any(read_array(path, deep=True) for path in paths[:8]):
        return given
    scale = _scale_of(list(in_parallel(_look_at, paths)))
    return dataclasses.replace(given, **scale) if scale.get("white") else given


def _infer_from_files(paths: np.ndarray, size: Size, channels: str | None, has_masks: bool) -> Preprocessing:
    """Small images of one size keep it, and others become squares. Grey images get one channel."""
    looks = list(in_parallel(_look_at, paths))
    scale = _scale_of(looks)
    shapes = [_with_channels(look, channels, scale) for look in looks]
    for look, shape in zip(looks, shapes, strict=True):
        is_alike = shape[-1] == shapes[0][-1] or (len(shape) == 3 and {shape[-1], shapes[0][-1]} == {1, 3})
        if len(shape) != len(shapes[0]) or not is_alike or (len(shape) == 2 and shape != shapes[0]):
            raise ShapeError(
                f"{looks[0].path!r} has shape {looks[0].shape}, but {look.path!r} has {look.shape}. Give all "
                "the same bands or channels, and cut or pad signals to one length. If the last axis does not "
                'hold the channels, set channels="first" or channels="none".'
            )
    sides, count = np.array(shapes)[:, :-1], max(shape[-1] for shape in shapes)
    shape = *_sides(_usual_size(sides, has_masks) if size is None else size, sides.shape[1]), count
    if len(shape) < 3 and scale:
        scale["white"] = None
    if scale.get("white", 255) is None and channels != "first":
        scale["offset"] = offsets(np.concatenate([look.extremes.reshape(-1, count) for look in looks]))
    return Preprocessing(shape, **scale, channels_first=channels == "first")


def _with_channels(look: _Look, channels: str | None, scale: dict[str, Any]) -> tuple[int, ...]:
    shape = look.shape
    if look.has_channels or channels == "last":
        return shape
    if channels == "first":
        return *shape[1:], shape[0]
    if channels == "none" or len(shape) == 1 or _is_grey_picture(shape, not scale, scale.get("white", 255)):
        return *shape, 1
    if _is_doubtful(shape) or shape[-1] >= max(5, min(shape[:-1])):
        raise ShapeError(
            f"which axis of {look.path!r}, of shape {shape}, holds the channels? "
            'Set channels to "first" or "last", or to "none" if every axis is spatial, as in a volume.'
        )
    return shape


def _usual_size(sides: np.ndarray, has_masks: bool) -> Size:
    if (sides == sides[0]).all() and (sides.shape[1] != 2 or sides.max() <= _LARGEST_KEPT):
        return tuple(sides[0])
    if not has_masks and sides.shape[1] == 2:
        return min(_PHOTO_SIDE, int(np.median(sides.min(axis=1))))
    usual = np.median(sides, axis=0)
    usual *= min(1, _LARGEST_KEPT / usual.max())
    return tuple(
        32 * round(side / 32) if side > 64 else max(round(side), 1) for side in usual
    )  # 32 halves evenly


def with_statistics(preprocessing: Preprocessing, train: Split) -> Preprocessing:
    """With the mean and deviation of each channel, over all of a small split or a sample of a large one."""
    if isinstance(preprocessing, SeveralInputs):
        inputs = train.inputs  # type: ignore[attr-defined]
        parts = jax.tree.map(
            lambda part, x: with_statistics(part, dataclasses.replace(train, inputs=x)),  # type: ignore[type-var]
            preprocessing.parts,
            inputs,
        )
        return SeveralInputs(parts=parts)
    chosen = _sample(len(train), max(16, _SAMPLED_VALUES // math.prod(preprocessing.shape)))
    rows = min(len(chosen), 16)
    batches = train.gather(np.resize(chosen, (math.ceil(len(chosen) / rows), rows)))
    chunks = (inputs[: len(chosen) - step * rows] for step, (inputs, _) in enumerate(batches))
    mean, std = rounded_moments(chunks, preprocessing.white or 1)
    return dataclasses.replace(preprocessing, mean=mean, std=std)


def _sample(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.RandomState(0).permutation(count)[:most])


def _sides(size: Any, rank: int) -> tuple[int, ...]:
    sides = (size,) * rank if isinstance(size, int) else tuple(size)
    if len(sides) != rank:
        raise JaxcnnError(f"size needs one number or {rank}, one for each spatial axis, got {size}.")
    return sides
