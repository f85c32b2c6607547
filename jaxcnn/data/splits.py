"""Examples with their targets, in memory or in files, and the batches that they give."""

import abc
import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxcnn.cores import CORES
from jaxcnn.data.identities import of_arrays, of_files
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.errors import JaxcnnError

Shard = tuple[int, int]  # (this host's index, the number of hosts)
_PREFETCH_BYTES = 32 * 2**20


class Split(abc.ABC):
    """Inputs, prepared but not normalised, and their targets: int32 labels or float32 values.

    `batch_size` is always that of the global batch. Host `i` of `shard=(i, n)` gets the i-th of n equal runs
    of each batch, and reads no other example.

    Attributes:
        identities: a uint64 for each example, from its file or from its bytes before any preprocessing.
    """

    targets: Any
    identities: np.ndarray

    def __len__(self) -> int:
        return len(self.identities)

    def subset(self, chosen: Any) -> Self:
        """The examples at these indices, or where this mask is True."""
        return self._taken(np.arange(len(self))[chosen])

    @abc.abstractmethod
    def _taken(self, indices: np.ndarray) -> Self: ...

    def steps(self, batch_size: int) -> int:
        """The training steps in an epoch. Examples that fill no batch sit out, others in each epoch."""
        return max(1, len(self) // batch_size)

    def order(self, batch_size: int, *, seed: int, epoch: int, shard: Shard = (0, 1)) -> np.ndarray:
        """The indices of an epoch's training batches, `(steps, batch)`. A split below one batch repeats."""
        # Unlike default_rng, RandomState gives the same numbers in every NumPy release.
        shuffled = np.random.RandomState([seed % 2**32, epoch]).permutation(len(self)).astype(np.int32)
        share = _share(batch_size, shard)
        return np.resize(shuffled, (self.steps(batch_size), batch_size))[:, share]

    def evaluation_order(self, batch_size: int, *, shard: Shard = (0, 1)) -> tuple[np.ndarray, np.ndarray]:
        """Indices that cover the split in order, `(steps, batch)`, and a mask that is False on padding."""
        share = _share(batch_size, shard)
        padded = np.arange(len(self) + -len(self) % batch_size, dtype=np.int32)
        indices = padded.reshape(-1, batch_size)[:, share]
        return np.minimum(indices, len(self) - 1), indices < len(self)

    def batches(
        self, batch_size: int, *, seed: int, epoch: int, start: int = 0, shard: Shard = (0, 1)
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The `(inputs, targets)` of `order`, from step `start` on."""
        return self.gather(self.order(batch_size, seed=seed, epoch=epoch, shard=shard)[start:])

    def evaluation_batches(
        self, batch_size: int, *, shard: Shard = (0, 1)
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The `(inputs, targets, mask)` of `evaluation_order`: each example is unmasked exactly once."""
        indices, masks = self.evaluation_order(batch_size, shard=shard)
        return ((*batch, mask) for batch, mask in zip(self.gather(indices), masks, strict=True))

    @abc.abstractmethod
    def gather(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`(inputs, targets)` for each row of `indices`."""

    def fingerprint(self) -> str:
        """A short text that changes when the examples, their order or their targets do."""
        digest = hashlib.sha256(self.identities.tobytes())
        for targets in jax.tree.leaves(self.targets):
            digest.update(targets.tobytes())
        return f"{len(self)} examples, {digest.hexdigest()[:16]}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ArraySplit(Split):
    """A split held in memory."""

    inputs: Any
    targets: Any
    identities: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.identities is None:
            object.__setattr__(self, "identities", of_arrays(self.inputs))

    def __repr__(self) -> str:
        return f"ArraySplit({self.inputs.dtype} {self.inputs.shape})"

    def gather(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return (take((self.inputs, self.targets), row) for row in indices)

    def _taken(self, indices: np.ndarray) -> Self:
        return type(self)(*take((self.inputs, self.targets, self.identities), indices))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FileSplit(Split):
    """A split whose image files are decoded as batches are needed. See `Preprocessing.read` for `draft`."""

    paths: Sequence[str]
    targets: Any
    preprocessing: Preprocessing
    draft: bool = False
    identities: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.identities is None:
            object.__setattr__(self, "identities", of_files(self.paths))

    def __repr__(self) -> str:
        return f"FileSplit({len(self)} files)"

    def gather(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        ahead = min(512, max(2 * indices.shape[1], _PREFETCH_BYTES // np.prod(self.preprocessing.shape)))
        examples = in_parallel(self._read, indices.ravel(), int(ahead))
        for row in indices:
            yield np.stack([next(examples) for _ in row]), self.targets[row]

    def in_memory(self) -> ArraySplit:
        """The same split, decoded once."""
        inputs = np.empty((len(self), *self.preprocessing.shape), self.preprocessing.dtype)
        for index, example in enumerate(in_parallel(self._read, range(len(self)))):
            inputs[index] = example
        return ArraySplit(inputs, self.targets, self.identities)

    def _read(self, index: int) -> np.ndarray:
        return self.preprocessing.read(self.paths[index], draft=self.draft)

    def _taken(self, indices: np.ndarray) -> Self:
        targets, identities = take((self.targets, self.identities), indices)
        paths = [self.paths[index] for index in indices]
        return dataclasses.replace(self, paths=paths, targets=targets, identities=identities)


def take(arrays: Any, rows: Any) -> Any:
    """The same rows of each array in a pytree."""
    return jax.tree.map(lambda array: array[rows], arrays)


def in_parallel(function: Callable[[Any], Any], items: Any, ahead: int = 64) -> Iterator[Any]:
    """`map` on Grain's threads, in order, `ahead` items in advance. Pillow decodes without the GIL."""
    import grain

    options = grain.ReadOptions(num_threads=min(CORES, 16, ahead), prefetch_buffer_size=ahead)
    results = grain.MapDataset.source(items).map(function).to_iter_dataset(options, allow_nones=True)
    with contextlib.closing(iter(results)) as iterator:
        yield from iterator


def _share(batch_size: int, shard: Shard) -> slice:
    index, count = shard
    if batch_size < 1 or batch_size % count:
        raise JaxcnnError(f"batch_size must be a positive multiple of the {count} host(s), got {batch_size}.")
    return slice(index * batch_size // count, (index + 1) * batch_size // count)
