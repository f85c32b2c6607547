"""A data set, and how one is put together from arrays or files."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcnn.data import identities, labels
from jaxcnn.data.inference import infer_from_arrays, infer_from_files, with_statistics
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.splits import ArraySplit, FileSplit, Split
from jaxcnn.errors import JaxcnnError

MEMORY_LIMIT = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Splits to train on, to choose by and to score once, and what is needed to read a model's output.

    Attributes:
        validation: empty only if `validation=0` was asked for.
        classes: the name of each label, or None for regression.
        skipped: a line for each image left out: for want of a label, or by `skip_bad`.
    """

    train: Split
    validation: Split
    test: Split | None
    classes: tuple[str, ...] | None
    preprocessing: Preprocessing
    skipped: tuple[str, ...] = ()

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A short text for each part, so that comparing two fingerprints names what changed."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        digest = hashlib.sha256(json.dumps(self.classes).encode()).hexdigest()[:16]
        return {
            **{name: split.fingerprint() if split else "none" for name, split in splits.items()},
            "classes": f"{len(self.classes)} classes, {digest}" if self.classes else "none",
            "preprocessing": json.dumps(self.preprocessing.to_dict()),
        }


class Source(NamedTuple):
    """Data as it was read: `(inputs, labels)` by split. Files are an object array of their paths."""

    parts: dict[str, tuple[np.ndarray, np.ndarray]]
    names: Sequence[str] | None = None  # of the label indices
    skipped: tuple[str, ...] = ()


def from_arrays(
    x: Any,
    y: Any,
    *,
    validation: float | tuple[Any, Any] = 0.1,
    test: tuple[Any, Any] | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    seed: int = 0,
) -> Dataset:
    """A data set from inputs `x`, `(examples, *spatial, channels)`, and their labels `y`.

    Integers and strings in `y` are classes, per example or per pixel; floats are values to regress on.
    `validation` is the fraction of `x` to hold out or, like `test`, a pair `(x, y)`. `classes` names the
    labels. `preprocessing` is a pretrained model's own; by default it is measured on the training split.

    >>> data = from_arrays(np.zeros((20, 8, 8), np.uint8), ["cat", "dog"] * 10)
    >>> data.train, data.validation, data.classes
    (ArraySplit(uint8 (18, 8, 8, 1)), ArraySplit(uint8 (2, 8, 8, 1)), ('cat', 'dog'))
    """
    pairs = {"train": (x, y), "validation": validation, "test": test}
    parts = {name: _as_arrays(name, *pair) for name, pair in pairs.items() if isinstance(pair, tuple | list)}
    fraction = 0 if isinstance(validation, tuple | list) else validation
    return assemble(
        Source(parts), validation=fraction, seed=seed, classes=classes, preprocessing=preprocessing
    )


def _as_arrays(name: str, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        x, y = np.asarray(x), np.asarray(y)
    except ValueError:
        raise JaxcnnError(f"the {name} examples differ in shape. Resize or pad them to one.") from None
    return (x.astype(np.float32) if x.dtype == object else x), y


def assemble(
    source: Source,
    *,
    validation: float,
    seed: int,
    classes: Sequence[str] | None,
    preprocessing: Preprocessing | None,
    size: int | tuple[int, int] | None = None,
    memory_limit: int = MEMORY_LIMIT,
) -> Dataset:
    """Encode the labels, hold out validation data, and settle the preprocessing from what is left."""
    if "train" not in source.parts:
        raise JaxcnnError(f"there is no training data, only {' and '.join(source.parts)} data.")
    _check(source)
    inputs = {name: x for name, (x, _) in source.parts.items()}
    from_files = inputs["train"].dtype == object
    steps = preprocessing or (infer_from_files if from_files else infer_from_arrays)(inputs["train"], size)
    given = {name: labels.tidy(y, steps.shape) for name, (_, y) in source.parts.items()}
    targets, classes = labels.encode(given, source.names, classes)
    if from_files and classes and len(classes) < 2:
        raise JaxcnnError(f"all the training images have the label {classes[0]!r}. Add a second class.")
    if "validation" not in inputs:
        held = labels.hold_out(targets["train"], validation, seed)
        for arrays in (inputs, targets):
            arrays["train"], arrays["validation"] = arrays["train"][~held], arrays["train"][held]
    splits = {name: _split(name, inputs[name], targets[name], steps) for name in inputs}
    if (
        sum(map(len, splits.values())) * math.prod(steps.shape) * np.dtype(steps.dtype).itemsize
        <= memory_limit
    ):
        splits = {name: s.in_memory() if isinstance(s, FileSplit) else s for name, s in splits.items()}
    steps = preprocessing or with_statistics(steps, splits["train"])
    return Dataset(splits["train"], splits["validation"], splits.get("test"), classes, steps, source.skipped)


def pick(
    source: Source, wanted: Iterable[str], preprocessing: Preprocessing, classes: Sequence[str] | None
) -> Split:
    """The first of the wanted splits that the source has, as a trained model takes it."""
    _check(source)
    name = next(name for name in wanted if name in source.parts)
    x, y = source.parts[name]
    y = labels.tidy(y, preprocessing.shape)
    if classes is None:
        if y.dtype.kind == "U" or source.names:
            raise JaxcnnError("the data is labelled with classes, but the model has none. Pass classes=.")
        y = y.astype(np.float32)
    targets, _ = labels.encode({name: y}, source.names, classes)
    return _split("evaluation", x, targets[name], preprocessing)


def _check(source: Source) -> None:
    for name, (x, y) in source.parts.items():
        if x.dtype != object and (x.ndim < 2 or x.dtype.kind not in "biufV"):
            raise JaxcnnError(f"the {name} inputs must be a batch of numbers, got {x.dtype} {x.shape}.")
        if x.shape[:1] != y.shape[:1] or not x.size:
            raise JaxcnnError(
                f"the {name} data needs a label for each of one or more inputs, "
                f"got inputs {x.shape} and labels {y.shape}."
            )
        if x.dtype.kind == "f":
            labels.check_finite(f"{name} inputs", x)


def _split(name: str, x: np.ndarray, targets: np.ndarray, preprocessing: Preprocessing) -> Split:
    if x.dtype == object:
        return FileSplit(x.tolist(), targets, preprocessing, draft=name == "train")
    inputs = preprocessing.prepare(x)
    if len(inputs) != len(x):
        raise JaxcnnError(f"inputs of shape {x.shape} are no batch of examples of {preprocessing.shape}.")
    if targets.ndim > 2 and targets.shape[1:3] == x.shape[1:3] != inputs.shape[1:3]:
        raise JaxcnnError("per-pixel targets are not resized. Resize the images and targets yourself.")
    return ArraySplit(inputs, targets, identities.of_arrays(x))
