"""What every reader gives: examples by split, with their labels as the user holds them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcnn.errors import JaxcnnError


class Source(NamedTuple):
    """Data as it was read.

    Attributes:
        parts: `(inputs, labels)` by split. Files, masks among them, are an object array of their paths.
        names: of the label indices, or of the labels' columns.
        kind: the task, if the reader knows it.
        levels: the value in the masks of each of `names`, if the source states it.
        found: every value that the mask files hold, and a file that holds it.
    """

    parts: dict[str, tuple[Any, Any]]
    names: Sequence[str] | None = None
    skipped: tuple[str, ...] = ()
    kind: str | None = None
    levels: Sequence[int] | None = None
    found: dict[int, str] | None = None


class Example(NamedTuple):
    """A file, the split that it belongs to, and its label as it was found."""

    file: str
    split: str
    label: Any


def collect(examples: Sequence[Example], labels: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The `parts` of a source, from its examples and their labels in one array."""
    files, splits = np.array([e.file for e in examples], object), np.array([e.split for e in examples])
    return {name: (files[splits == name], labels[splits == name]) for name in dict.fromkeys(splits.tolist())}


def are_files(inputs: Any) -> bool:
    """Whether a source's inputs are paths."""
    return isinstance(inputs, np.ndarray) and inputs.dtype == object


def check_finite(what: str, array: np.ndarray) -> None:
    """Refuse NaN and infinity, naming the first example that holds one."""
    finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    if not finite.all():
        raise JaxcnnError(f"the {what} hold NaN or infinity at index {finite.argmin()}. Fill in or drop it.")
