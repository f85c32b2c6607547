"""A user's own batches: a list, a Grain pipeline, a PyTorch loader."""

import copy
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Self

import jax
import numpy as np

from jaxcnn.data import Preprocessing, Task, encode_batch, trees
from jaxcnn.errors import JaxcnnError
from jaxcnn.training.step import Batch

_LARGEST_NORMALISED = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """A re-iterable of batches, made into prepared NumPy arrays and checked as they come."""

    source: Iterable[Any]
    preprocessing: Preprocessing
    task: Task

    def __post_init__(self) -> None:
        _check_iterable(self.source)

    def __iter__(self) -> Iterator[Batch]:
        for x, y in map(as_pair, self.source):
            if self.task.kind == "classification" and getattr(y, "shape", ())[1:] == (self.task.outputs,):
                y = y.astype(np.float32)  # one-hot rows stay rows, as a user's loss expects them
            if trees.count(x):
                yield self.preprocessing.prepare(x), encode_batch(self.task, y)

    @property
    def steps(self) -> int | None:
        """The number of batches, if the source tells it."""
        return len(self.source) if isinstance(self.source, Sized) else None

    def of_epoch(self, epoch: int) -> Self:
        """The batches of an epoch, for sources that shuffle only when told which one it is."""
        for holder in self.source, getattr(self.source, "sampler", None):
            if set_epoch := getattr(holder, "set_epoch", None):  # as PyTorch's DistributedSampler asks
                set_epoch(epoch)
        return dataclasses.replace(self, source=_grain_epoch(self.source, epoch))


def first_batch(batches: Any) -> Batch:
    """The first of a user's batches, as arrays."""
    _check_iterable(batches)
    if (first := next(iter(batches), None)) is None:
        raise JaxcnnError("the data gives no batch. Is it smaller than a batch that must be full?")
    return as_pair(first)


def as_pair(batch: Any) -> Batch:
    """The inputs and the targets of a batch, each an array or a tree of them."""
    if isinstance(batch, Mapping) and {"image", "label"} <= batch.keys():
        batch = batch["image"], batch["label"]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise JaxcnnError('a batch must be a pair (x, y), or a dict with "image" and "label". Make it one.')
    pair = x, y = tuple(trees.plain(part, np.asarray) for part in batch)
    is_batch = len({array.shape[:1] for array in jax.tree.leaves(pair)}) == 1 and getattr(x, "ndim", 2) > 1
    if not is_batch or any(array.dtype.kind in "OSU" for array in jax.tree.leaves(y)):
        inputs, targets = jax.tree.map(lambda array: f"{array.dtype} {array.shape}", pair)
        raise JaxcnnError(
            f"a batch needs a numeric target for each input, got inputs {inputs} and targets {targets}. "
            "Batch the examples, and number the classes."
        )
    return x, y


def is_arrays(data: Any) -> bool:
    """Whether this is a pair `(x, y)` of all the examples, and not two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if not trees.is_tree(data[0]):
        return hasattr(data[0], "shape")
    is_like_batch = (
        {"image", "label"} <= data[0].keys() if isinstance(data[0], Mapping) else len(data[0]) == 2
    )
    if not is_like_batch or not isinstance(data[1], type(data[0])):
        return True
    first, second = ([np.shape(array)[1:] for array in jax.tree.leaves(part)] for part in data)
    return first != second and isinstance(data, tuple)  # two batches would have examples of one shape


def for_floats(trained: Preprocessing, x: Any) -> Preprocessing:
    """A model's preprocessing, letting a loader's floats through if they can only be normalised already."""
    if trained.dtype != "uint8" or trees.is_tree(x) or x.dtype.kind != "f" or not x.size:
        return trained
    if (x.min() >= 0 and any(trained.mean)) or abs(x).max() > _LARGEST_NORMALISED:
        return trained
    has_channels = x.ndim == len(trained.shape) + 1 and x.shape[-1] == trained.shape[-1]
    shape = x.shape[1:] if has_channels else trained.shape
    return dataclasses.replace(trained, shape=shape, normalised_floats=True)


def _grain_epoch(source: Any, epoch: int) -> Any:
    """Grain shuffles and augments by the index, and numbers later epochs' elements on from the first's."""
    grain = sys.modules.get("grain")
    if grain and isinstance(source, grain.IterDataset):
        source = copy.copy(source)
        source._parents = tuple(_grain_epoch(parent, epoch) for parent in source.parents)  # it has no setter
    elif grain and isinstance(source, grain.MapDataset) and len(source) < sys.maxsize:
        source = source.repeat()[epoch * len(source) : (epoch + 1) * len(source)]
    return source


def _check_iterable(batches: Any) -> None:
    if isinstance(batches, Iterator):
        raise JaxcnnError("an iterator or generator runs dry after one epoch. Pass a list, or a data loader.")
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise JaxcnnError(
            f"{batches!r} is not data. Pass what jaxcnn.data.load returns, arrays (x, y), or batches."
        )
