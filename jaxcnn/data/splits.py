"""Examples with their targets, in memory or in files, and the batches that they give."""

import abc
import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxcnn.cores import CORES
from jaxcnn.data.identities import of_arrays, of_files
from jaxcnn.data.masks import MaskFiles
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.trees import take
from jaxcnn.errors import JaxcnnError

Shard = tuple[int, int]  # (this host's index, the number of hosts)
_PREFETCH_BYTES = 32 * 2**20


class Split(abc.ABC):
    """Inputs, prepared but not normalised, and their targets: arrays, or pytrees of them. See `Task`.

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

    @abc.abstractmethod
    def joined(self, other: Self) -> Self:
        """These examples and then those of another split of the same data set."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that the inputs, and any masks that are streamed, take when decoded."""

    def target_chunks(self) -> Iterator[Any]:
        """All the targets, a few at a time, without reading an input."""
        chunks = (take(self.targets, slice(start, start + 64)) for start in range(0, len(self), 64))
        return (jax.tree.map(np.asarray, chunk) for chunk in chunks)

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
            digest.update((of_files(targets.paths) if isinstance(targets, MaskFiles) else targets).tobytes())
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
        return f"ArraySplit({jax.tree.map(lambda x: f'{x.dtype} {x.shape}', self.inputs)})"

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self.inputs))

    def joined(self, other: Self) -> Self:
        return type(self)(*_joined(*((s.inputs, s.targets, s.identities) for s in (self, other))))

    def gather(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return (take((self.inputs, self.targets), row) for row in indices)

    def _taken(self, indices: np.ndarray) -> Self:
        return type(self)(*take((self.inputs, self.targets, self.identities), indices))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FileSplit(Split):
    """A split whose files, masks too, are decoded for each batch. See `Preprocessing.read` for `draft`."""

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
        ahead = min(512, max(2 * indices.shape[1], _PREFETCH_BYTES * len(self) // max(self.nbytes, 1)))
        examples = in_parallel(self._read, indices.ravel(), ahead)
        for row in indices:
            inputs, targets = zip(*(next(examples) for _ in row), strict=True)
            yield np.stack(inputs), np.stack(targets)

    def in_memory(self) -> ArraySplit:
        """The same split, decoded once."""
        inputs = np.empty((len(self), *self.preprocessing.shape), self.preprocessing.dtype)
        targets = np.empty(self.targets.shape, self.targets.dtype)
        for index, example in enumerate(in_parallel(self._read, range(len(self)))):
            inputs[index], targets[index] = example
        return ArraySplit(inputs, targets, self.identities)

    @property
    def nbytes(self) -> int:
        arrays = self.preprocessing.example(len(self)), *[self.targets] * isinstance(self.targets, MaskFiles)
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    def joined(self, other: Self) -> Self:
        targets, identities = _joined(*((s.targets, s.identities) for s in (self, other)))
        paths, draft = [*self.paths, *other.paths], self.draft and other.draft
        return type(self)(paths, targets, self.preprocessing, draft, identities)

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.preprocessing.read(self.paths[index], draft=self.draft), np.asarray(self.targets[index])

    def _taken(self, indices: np.ndarray) -> Self:
        targets, identities = take((self.targets, self.identities), indices)
        paths = [self.paths[index] for index in indices]
        return dataclasses.replace(self, paths=paths, targets=targets, identities=identities)


def _joined(first: Any, second: Any) -> Any:
    def join(a: Any, b: Any) -> Any:
        if isinstance(a, MaskFiles):
            return dataclasses.replace(a, paths=np.concatenate([a.paths, b.paths]))
        return np.concatenate([a, b])

    return jax.tree.map(join, first, second)


def hold_out(split: Split, fraction: float, seed: int) -> np.ndarray:
    """A mask of examples drawn at random, the same fraction of each class. Every class keeps an example."""
    if not 0 <= fraction < 1:
        raise JaxcnnError(f"validation must be a fraction from 0 to below 1, got {fraction}.")
    targets = split.targets
    is_class = getattr(targets, "ndim", 0) == 1 and targets.dtype.kind == "i"
    groups = targets if is_class else np.zeros(len(split), int)
    random = np.random.RandomState(seed % 2**32)
    sizes = np.bincount(groups)
    shuffled = random.permutation(len(groups))
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    rank = np.empty(len(groups), int)
    rank[by_group] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Taking the lowest relative ranks deals the places out to the classes in proportion.
    spare = shuffled[rank[shuffled] < sizes[groups[shuffled]] - 1]
    queue = spare[np.argsort((rank[spare] + 0.5) / sizes[groups[spare]], kind="stable")]
    if fraction and not len(queue):
        raise JaxcnnError("no class has a second example to hold out for validation. Add examples.")
    mask = np.zeros(len(groups), bool)
    mask[queue[: max(round(fraction * len(groups)), int(fraction > 0))]] = True
    return mask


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
