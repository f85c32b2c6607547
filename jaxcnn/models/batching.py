"""From whatever a user passes to `predict`, to prepared batches."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxcnn.cores import CORES
from jaxcnn.data import Preprocessing, list_images
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import local_path

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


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
    listed = isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], list | int | float)
    if not listed and not isinstance(inputs, Iterator):
        if getattr(inputs, "ndim", 0) > rank:
            return None
        inputs = [inputs]  # perhaps one example, which must not be sliced
    return (
        one for item in inputs for one in (files_in(item) if isinstance(item, str | os.PathLike) else [item])
    )


def in_chunks(function: Callable[[Any], Any], items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """The function's results for `size` items at a time, computed side by side."""
    with ThreadPoolExecutor(min(8, CORES)) as threads:  # Pillow decodes without the GIL
        while chunk := list(itertools.islice(items, size)):
            yield list(threads.map(function, chunk))


def prepared(preprocessing: Preprocessing, inputs: Any, size: int) -> Iterator[np.ndarray]:
    """Batches of at most `size` prepared examples; at least one batch, though it may be empty."""
    items = items_of(inputs, len(preprocessing.shape))
    if items is None:
        for start in range(0, max(len(inputs), 1), size):
            yield preprocessing.prepare(inputs[start : start + size])
        return
    chunks = in_chunks(preprocessing.prepare, items, size)
    for parts in itertools.chain([next(chunks, None) or [preprocessing.prepare([])]], chunks):
        batch = np.concatenate(parts)
        yield from np.split(batch, range(size, len(batch), size))  # an item may be a batch
