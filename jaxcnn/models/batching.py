"""From whatever a user passes to `predict`, to prepared batches."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.cores import CORES
from jaxcnn.data import Preprocessing, SeveralInputs, list_images, trees
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.models.storage import local_path

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Fits = Callable[[Preprocessing], bool]  # whether the model takes inputs of that shape
_PHOTO = 224 * 224 * 3  # values


def files_in(paths: Paths) -> list[Path]:
    """The files, and in place of each folder the images under it."""
    files = []
    for path in map(local_path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise JaxcnnError(f"{path} does not exist. Give image files, or folders of them.")
        found = list_images(path) if path.is_dir() else [path]
        if not found:
            raise JaxcnnError(f"{path} holds no images. Give image files, or folders of them.")
        files += found
    return files


def items_of(inputs: Any, rank: int) -> Iterator[Any] | None:
    """Each file, image or array in the inputs, or None if they are one batch of examples of this rank."""
    listed = isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], list | int | float))
    if not listed and not isinstance(inputs, Iterator):
        if getattr(inputs, "ndim", 0) > rank:
            return None
        inputs = [inputs]  # perhaps one example, which must not be sliced
    return (
        one for item in inputs for one in (files_in(item) if isinstance(item, str | os.PathLike) else [item])
    )


def examples_of(inputs: Any, preprocessing: Preprocessing) -> Iterator[Any]:
    """Each file, image or array in the inputs, with batches taken apart."""
    rank, channels = len(preprocessing.shape), preprocessing.shape[-1]
    last_axes = (1, 3, 4) if preprocessing.takes_images else (1,)
    for item in items_of(inputs, rank) or [inputs]:
        shape: tuple[int, ...] = getattr(item, "shape", ())
        lacks_channels = channels == 1 and len(shape) == rank and shape[-1] not in last_axes
        yield from item if len(shape) > rank or lacks_channels else [item]


def in_chunks(function: Callable[[Any], Any], items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """The function's results for `size` items at a time, computed side by side."""
    with ThreadPoolExecutor(min(8, CORES)) as threads:  # Pillow decodes without the GIL
        for chunk in itertools.batched(items, size, strict=False):
            yield list(threads.map(function, chunk) if len(chunk) > 1 else map(function, chunk))


def size_for(batch_size: int | None, example: Any) -> int:
    """The batch size that was asked for, or else one that suits examples like this array or pytree."""
    if batch_size is None:
        values = sum(math.prod(part.shape) for part in jax.tree.leaves(example))
        photos = min(16, 2 * CORES) if jax.default_backend() == "cpu" else 16  # few stay in a CPU's cache
        return min(256, max(1, photos * _PHOTO // values))
    check_count("batch_size", batch_size)
    return batch_size


def prepare(preprocessing: Preprocessing, inputs: Any, fits: Fits) -> np.ndarray:
    """`preprocessing.prepare`, but an array that it will not resize keeps a size that the model takes."""
    try:
        return preprocessing.prepare(inputs)
    except ShapeError:
        shape, (*sides, channels) = getattr(inputs, "shape", ()), preprocessing.shape
        if channels == 1 and shape[-1:] != (1,):
            shape = (*shape, 1)
        if shape[-1:] != (channels,) or len(shape) - len(sides) not in (1, 2):
            raise
        own = shape[-len(sides) - 1 :]
        # Channels in the wrong place must not pass for a side.
        if sorted(own) == sorted(preprocessing.shape) and channels in own[:-1]:
            raise
        if not fits(other := dataclasses.replace(preprocessing, shape=own)):
            raise
    return other.prepare(inputs)


def prepared(preprocessing: Preprocessing, inputs: Any, size: int, fits: Fits) -> Iterator[Any]:
    """Batches of at most `size` prepared examples; at least one batch, though it may be empty."""
    if isinstance(preprocessing, SeveralInputs):
        yield from _side_by_side(preprocessing.parts, inputs, size)
        return
    items = items_of(inputs, len(preprocessing.shape))
    if items is None:
        for start in range(0, max(len(inputs), 1), size):
            yield prepare(preprocessing, inputs[start : start + size], fits)
        return
    chunks = in_chunks(lambda item: prepare(preprocessing, item, fits), items, size)
    for parts in itertools.chain([next(chunks, []) or [preprocessing.prepare([])]], chunks):
        for _, alike in itertools.groupby(parts, lambda part: (part.shape[1:], part.dtype)):
            first, *others = alike
            batch = np.concatenate([first, *others]) if others else first
            yield from np.split(batch, range(size, len(batch), size))  # an item may be a batch


def joined(batches: Iterable[Any]) -> Any:
    """One array, or one pytree of them, from the outputs for each batch."""

    def join(*parts: np.ndarray) -> np.ndarray:
        if len({part.shape[1:] for part in parts}) > 1:
            raise ShapeError("inputs of different sizes gave outputs of different sizes. Pass one at a time.")
        return np.concatenate(parts)

    return jax.tree.map(join, *batches)


def _side_by_side(parts: Any, inputs: Any, size: int) -> Iterator[Any]:
    """`prepared` for a pytree that holds a batch of each input, or for a list of pytrees, one per example."""
    if isinstance(inputs, list | Iterator):
        examples = [trees.matching(parts, example, "inputs") for example in inputs]
        given = [[example[index] for example in examples] for index in range(len(jax.tree.leaves(parts)))]
    else:
        given = trees.matching(parts, inputs, "inputs")
    pairs = zip(jax.tree.leaves(parts), given, strict=True)
    streams = [prepared(steps, part, size, lambda _: False) for steps, part in pairs]
    for batch in itertools.zip_longest(*streams, fillvalue=()):
        if len(set(map(len, batch))) > 1:
            raise ShapeError("each of the inputs needs the same number of examples. Make them as long.")
        yield trees.rebuilt(parts, batch)
