"""The preprocessing for data that comes without any, read off the training data."""

import dataclasses
import math

import numpy as np

from jaxcnn.data.images import read_image
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.splits import Split, in_parallel
from jaxcnn.errors import JaxcnnError, ShapeError

Size = int | tuple[int, int] | None
_PHOTO_SIDE = 224
_SAMPLED_FILES = 64
_SAMPLED_VALUES = 2**25


def infer_from_arrays(x: np.ndarray, size: Size) -> Preprocessing:
    """The shape and scale of a batch of examples."""
    low, high = x.min(), x.max()
    is_bytes = x.dtype == np.uint8
    white = 255.0 if is_bytes else _white(x, low, high)
    shape = x.shape[1:]
    # Two axes are a greyscale picture or a sequence with channels.
    if len(shape) == 2 and white and (min(shape) > 4 if is_bytes else shape[0] == shape[1] >= 16):
        shape = (*shape, 1)
    if len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 4:
        raise ShapeError(f"inputs of shape {x.shape} look channels-first. Pass np.moveaxis(x, 1, -1).")
    is_picture = len(shape) == 3 and shape[-1] in (1, 3)
    if size is not None:
        if not (is_picture and is_bytes):
            raise JaxcnnError(f"size applies to uint8 images only, not to {x.dtype} {x.shape}.")
        shape = (*_sides(size), shape[-1])
    if is_bytes or (is_picture and white == 255 and x.dtype.kind in "iu"):
        return Preprocessing(shape)
    return Preprocessing(shape, dtype="float32", white=white if len(shape) > 2 else None)


def _white(x: np.ndarray, low: float, high: float) -> float | None:
    """The value of white, if the values look like pixels."""
    if low >= 0 and 0.5 < high <= 1:
        return 1.0
    return 255.0 if low >= 0 and 127 < high <= 255 and not (x[:16] % 1).any() else None


def infer_from_files(paths: np.ndarray, size: Size) -> Preprocessing:
    """Small images of one size keep it, and others become squares. Grey images get one channel."""

    def describe(path: str) -> tuple[int, int, bool]:
        image = read_image(path, at_least=2 * _PHOTO_SIDE)
        return image.shape[0], image.shape[1], bool((image[..., 1:] != image[..., :1]).any())

    found = np.array(list(in_parallel(describe, paths[_sample(len(paths), _SAMPLED_FILES)])))
    sides = found[:, :2]
    if size is None:
        is_uniform = (sides == sides[0]).all() and sides.max() <= 256
        size = tuple(sides[0]) if is_uniform else min(_PHOTO_SIDE, int(np.median(sides.min(axis=1))))
    return Preprocessing((*_sides(size), 3 if found[:, 2].any() else 1))


def with_statistics(preprocessing: Preprocessing, train: Split) -> Preprocessing:
    """With the mean and deviation of each channel, over all of a small split or a sample of a large one."""
    chosen = _sample(len(train), max(16, _SAMPLED_VALUES // math.prod(preprocessing.shape)))
    rows = min(len(chosen), 16)
    padded = np.resize(chosen, (math.ceil(len(chosen) / rows), rows))
    sizes, means, variances = [], [], []
    for step, (inputs, _) in enumerate(train.gather(padded)):
        channels = inputs[: len(chosen) - step * rows].reshape(-1, inputs.shape[-1]).T
        values = np.ascontiguousarray(channels, np.float64) / (preprocessing.white or 1)
        sizes.append(values.shape[1])
        means.append(values.mean(axis=1))
        variances.append(values.var(axis=1))
    mean = np.average(means, axis=0, weights=sizes)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=sizes))
    std[std <= 1e-9 * np.abs(mean)] = 1  # a constant channel
    # Rounded, so that a fingerprint does not hang on how a CPU orders a sum.
    rounded = [tuple(float(f"{value:.8g}") for value in values) for values in (mean, std)]
    return dataclasses.replace(preprocessing, mean=rounded[0], std=rounded[1])


def _sample(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.RandomState(0).permutation(count)[:most])


def _sides(size: int | tuple[int, int]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)
