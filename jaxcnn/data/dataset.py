"""A data set, and how one is put together from arrays or files."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.data import identities, inference, labels, resizing, trees
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.source import Source, are_files, check_finite
from jaxcnn.data.splits import ArraySplit, FileSplit, Split, hold_out
from jaxcnn.data.task import Task
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import some

MEMORY_LIMIT = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Splits to train on, to choose by and to score once, and what is needed to read a model's output.

    Attributes:
        validation: empty only if `validation=0` was asked for.
        skipped: a line for each file left out: for want of a label, as a copy, or by `skip_bad`.
    """

    train: Split
    validation: Split
    test: Split | None
    task: Task
    preprocessing: Preprocessing
    skipped: tuple[str, ...] = ()

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each label, or None for regression."""
        return self.task.classes

    def describe(self) -> str:
        """How the data was read, in two lines."""
        counts = (
            f"{len(self.train):,} training, {len(self.validation):,} validation and {len(self.test or ()):,}"
        )
        left_out = f"; {len(self.skipped):,} left out" if self.skipped else ""
        return f"{counts} test examples: {self.preprocessing.describe()}{left_out}\n{self.task.describe()}"

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A short text for each part, so that comparing two fingerprints names what changed."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        digest = hashlib.sha256(json.dumps(self.classes).encode()).hexdigest()[:16]
        task = {name: value for name, value in self.task.to_dict().items() if name != "names"}
        return {
            **{name: split.fingerprint() if split else "none" for name, split in splits.items()},
            "classes": f"{len(self.classes)} classes, {digest}" if self.classes else "none",
            "task": json.dumps(task),
            "preprocessing": json.dumps(self.preprocessing.to_dict()),
        }


def from_arrays(
    x: Any,
    y: Any,
    *,
    validation: float | tuple[Any, Any] = 0.1,
    test: tuple[Any, Any] | None = None,
    task: Any = None,
    classes: Any = None,
    ignore: Any = None,
    channels: str | None = None,
    preprocessing: Preprocessing | None = None,
    seed: int = 0,
) -> Dataset:
    """A data set from inputs `x`, `(examples, *spatial, channels)`, and their labels `y`.

    Integers and strings in `y` are classes, per example or per pixel; rows of 0 and 1 are several labels;
    floats are values to regress on. `validation` is the fraction of `x` to hold out or, like `test`, a pair
    `(x, y)`. `classes` names the labels, or the values. See `load` for the other options.

    `x` and `y` may be dicts or tuples of arrays. `task`, `classes` and `ignore` are then dicts by head.

    >>> data = from_arrays(np.zeros((20, 8, 8), np.uint8), ["cat", "dog"] * 10)
    >>> data.train, data.validation, data.classes
    (ArraySplit(uint8 (18, 8, 8, 1)), ArraySplit(uint8 (2, 8, 8, 1)), ('cat', 'dog'))
    """
    pairs = {"train": (x, y), "validation": validation, "test": test}
    parts = {name: _as_arrays(name, *pair) for name, pair in pairs.items() if isinstance(pair, tuple | list)}
    return assemble(
        Source(parts),
        validation=0 if isinstance(validation, tuple | list) else validation,
        seed=seed,
        task=task,
        classes=classes,
        ignore=ignore,
        channels=channels,
        preprocessing=preprocessing,
    )


def held_out(data: Dataset | tuple[Any, Any], preprocessing: Preprocessing, task: Task) -> Split:
    """What to score a model on, with its labels: a data set's test or else validation split, or `(x, y)`."""
    if not isinstance(data, Dataset):
        return pick(Source({"test": _as_arrays("test", *data)}), ["test"], preprocessing, task)
    split: Any = data.test or data.validation
    return dataclasses.replace(split, targets=labels.relabel(split.targets, data.task, task))


def _as_arrays(name: str, x: Any, y: Any) -> tuple[Any, Any]:
    try:
        x, y = trees.plain(x, np.asarray), trees.plain(y, np.asarray)
    except JaxcnnError:
        raise
    except ValueError:
        raise JaxcnnError(f"the {name} examples differ in shape. Resize or pad them to one.") from None
    return jax.tree.map(lambda part: part.astype(np.float64) if part.dtype == object else part, x), y


def assemble(
    source: Source,
    *,
    validation: float,
    seed: int,
    task: Any,
    classes: Any,
    ignore: Any,
    channels: str | None,
    preprocessing: Preprocessing | None,
    size: inference.Size = None,
    memory_limit: int = MEMORY_LIMIT,
) -> Dataset:
    """Settle the task, hold out validation data, and measure the scales on what is left."""
    if "train" not in source.parts:
        raise JaxcnnError(f"there is no training data, only {' and '.join(source.parts)} data.")
    source = _checked(source._replace(parts={"train": source.parts["train"], **source.parts}))
    x, y = source.parts["train"]
    steps = inference.infer(x, y, preprocessing, size, channels)
    sides = _sides(steps, x)
    settled = labels.settle(source, sides, task, classes, ignore)
    if are_files(x) and settled.kind == "classification" and settled.outputs < 2:
        raise JaxcnnError(f"all the training images have the label {settled.names[0]!r}. Add a second class.")
    steps, splits = _splits(source, settled, steps, sides)
    if "validation" not in splits:
        whole = splits["train"]
        held = hold_out(whole, validation, seed)
        splits["train"], splits["validation"] = whole.subset(~held), whole.subset(held)
    skipped = source.skipped
    if are_files(x):
        skipped += _settle_files(splits, memory_limit)
    if not isinstance(task, Task):
        settled = settled.scaled_to(splits["train"].targets)
    if preprocessing is None:
        steps = inference.with_statistics(steps, splits["train"])
    return Dataset(splits["train"], splits["validation"], splits.get("test"), settled, steps, skipped)


def pick(
    source: Source, wanted: Iterable[str], preprocessing: Preprocessing, task: Task | Sequence[str] | None
) -> Split:
    """The first of the wanted splits that the source has, as a model with this task or classes takes it."""
    name = next(name for name in wanted if name in source.parts)
    source = _checked(source._replace(parts={name: source.parts[name]}))
    sides = _sides(preprocessing, source.parts[name][0])
    if not isinstance(task, Task):
        task = Task("regression") if task is None else labels.settle(source, sides, classes=task)
    return _splits(source, task, preprocessing, sides)[1][name]


def _checked(source: Source) -> Source:
    """The source with its labels as numbers or names, unless its inputs are unusable."""
    if source.found is None:
        parts = {name: (x, trees.plain(y, labels.as_array)) for name, (x, y) in source.parts.items()}
        source = source._replace(parts=parts)
    for name, (inputs, targets) in source.parts.items():
        for x in jax.tree.leaves(inputs):
            least = 1 if trees.is_tree(inputs) else 2
            if not are_files(x) and (x.ndim < least or x.dtype.kind not in "biufV"):
                raise JaxcnnError(f"the {name} inputs must be a batch of numbers, got {x.dtype} {x.shape}.")
            for y in jax.tree.leaves(targets):
                if x.shape[:1] != y.shape[:1] or not x.size:
                    raise JaxcnnError(
                        f"the {name} data needs a label for each of one or more inputs, "
                        f"got inputs {x.shape} and labels {y.shape}."
                    )
            if x.dtype.kind == "f":
                check_finite(f"{name} inputs", x)
    return source


def _sides(preprocessing: Preprocessing, x: Any) -> list[tuple[int, ...]]:
    """The spatial shapes of the inputs: as prepared, and then as given."""
    prepared = [example.shape[1:-1] for example in jax.tree.leaves(preprocessing.example())]
    return prepared + [
        given.shape[1 : len(own) + 1] for own, given in zip(prepared, jax.tree.leaves(x), strict=False)
    ]


def _splits(
    source: Source, task: Task, steps: Preprocessing, sides: labels.Sides
) -> tuple[Preprocessing, dict[str, Split]]:
    if any(head.kind == "segmentation" for _, head in task.parts()):
        steps = steps.uncropped()
    splits: dict[str, Split] = {}
    for name, targets in labels.encode(source, task, sides).items():
        x = source.parts[name][0]
        if are_files(x):
            splits[name] = FileSplit(x.tolist(), targets, steps)
            continue
        inputs = steps.prepare(x)
        for given, prepared in zip(jax.tree.leaves(x), jax.tree.leaves(inputs), strict=True):
            if len(prepared) != len(given):
                raise JaxcnnError(f"inputs of shape {given.shape} are no batch of {steps.describe()}.")
            if given.shape[1:3] != prepared.shape[1:3] and given.ndim > 2:
                targets = jax.tree.map(functools.partial(_resized, given, prepared), targets)
        splits[name] = ArraySplit(inputs, targets, identities.of_arrays(x))
    return steps, splits


def _resized(given: np.ndarray, prepared: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if targets.shape[1:3] != given.shape[1:3]:
        return targets
    if targets.dtype.kind == "f":
        raise JaxcnnError("per-pixel values are not resized. Resize the images and targets yourself.")
    return resizing.nearest(targets, prepared.shape[:3])


def _settle_files(splits: dict[str, Any], memory_limit: int) -> tuple[str, ...]:
    """Take copies of training files out of the other splits, and list them. Decode what fits in memory."""
    train = splits["train"] = dataclasses.replace(splits["train"], draft=True)
    copies: list[str] = []
    originals = dict(zip(train.identities.tolist(), train.paths, strict=True))
    for name in [name for name in splits if name != "train"]:
        split = splits[name]
        is_copy = np.isin(split.identities, train.identities)
        twins = split.subset(is_copy)
        found = [
            f"{path} is a copy of {originals[i]}"
            for path, i in zip(twins.paths, twins.identities.tolist(), strict=True)
        ]
        if found and is_copy.all():
            raise JaxcnnError(f"every {name} file is also a training file: {some(found)}. Remove the copies.")
        if found:
            logging.getLogger("jaxcnn").warning(
                "Left out of the %s data %d: %s", name, len(found), some(found)
            )
        splits[name], copies = split.subset(~is_copy), copies + found
    if sum(split.nbytes for split in splits.values()) <= memory_limit:
        splits.update({name: split.in_memory() for name, split in splits.items()})
    return tuple(copies)
