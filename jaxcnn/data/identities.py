"""A number for each example that comes from its source, and not from how it is decoded or resized."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxcnn.data.images import reading

_PIECES, _PIECE_BYTES = 8, 4096


def of_arrays(inputs: Any) -> np.ndarray:
    """The identity of each example in an array, or in a pytree of arrays: a hash of its bytes."""
    examples = zip(*map(np.asarray, jax.tree.leaves(inputs)), strict=True)
    return _hashed(b"".join(part.tobytes() for part in example) for example in examples)


def of_files(paths: Iterable[str | os.PathLike[str]]) -> np.ndarray:
    """The identity of each file. Unlike a name or a date, it survives a copy or a move."""
    return _hashed(map(_excerpt, paths))


def _excerpt(path: str | os.PathLike[str]) -> bytes:
    """All of a small file. Of a large one, its size and evenly spaced pieces."""
    with reading(path), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _PIECES * _PIECE_BYTES:
            return file.readall()
        pieces = [b"%d" % size]
        for index in range(_PIECES):
            file.seek((size - _PIECE_BYTES) * index // (_PIECES - 1))
            pieces.append(file.read(_PIECE_BYTES))
        return b"".join(pieces)


def _hashed(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<u8")
