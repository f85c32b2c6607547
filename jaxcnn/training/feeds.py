"""Bringing batches to the devices, several at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxcnn.data import ArraySplit, Split
from jaxcnn.training import devices
from jaxcnn.training.task import Batches, HostBatch

DEVICE_BYTES = 2**31  # a larger split is streamed
CHUNK_BYTES = 2**26  # of streamed batches
CHUNK_STEPS = 256


class Chunk(NamedTuple):
    """The batches of one call: batch `i`, for `i < steps`, is `array[rows[i]]` of each array."""

    arrays: Any
    rows: np.ndarray  # padded, so that every chunk has one shape
    steps: int
    batch_size: int


class Feed:
    """The training data of each epoch, in an order that depends on the seed and the epoch alone."""

    def __init__(self, source: Split | Batches, mesh: Mesh, batch_size: int, seed: int) -> None:
        self.source, self.mesh, self.seed = source, mesh, seed
        self.batch_size = batch_size
        self.steps: int | None  # in an epoch, if known
        if isinstance(source, Batches):
            self.steps = len(source.source) if isinstance(source.source, Sized) else None
        else:
            if not mesh.is_multi_process:  # hosts need equal shares, so there a small split repeats
                self.batch_size = min(batch_size, len(source))
            self.steps = source.steps(self.batch_size)

    def chunks(self, epoch: int, start: int, steps: Callable[[], int]) -> Iterator[Chunk]:
        """An epoch from batch `start` on, in chunks of at most `steps()` batches."""
        source, size, seed = self.source, self.batch_size, self.seed
        if isinstance(source, Batches):
            for holder in source.source, getattr(source.source, "sampler", None):
                if set_epoch := getattr(holder, "set_epoch", None):  # as PyTorch's DistributedSampler asks
                    set_epoch(epoch)
            return self._streamed(itertools.islice(source, start, None), steps)
        if isinstance(source, ArraySplit) and source.inputs.nbytes <= DEVICE_BYTES:
            return self._resident(source.order(size, seed=seed, epoch=epoch)[start:], steps)
        return self._streamed(source.batches(size, seed=seed, epoch=epoch, start=start, shard=shard()), steps)

    @functools.cached_property
    def _arrays(self) -> Any:
        assert isinstance(self.source, ArraySplit)
        return devices.replicate(self.mesh, (self.source.inputs, self.source.targets))

    def _resident(self, order: np.ndarray, steps: Callable[[], int]) -> Iterator[Chunk]:
        while len(order):
            rows, order = np.split(order, [min(steps(), CHUNK_STEPS)])
            yield Chunk(self._arrays, padded(rows, CHUNK_STEPS), len(rows), self.batch_size)

    def _streamed(self, batches: Iterator[HostBatch], steps: Callable[[], int]) -> Iterator[Chunk]:
        for _, alike in itertools.groupby(batches, lambda batch: [(a.shape, a.dtype) for a in batch]):
            for first in alike:
                limit = min(max(CHUNK_BYTES // sum(array.nbytes for array in first), 1), CHUNK_STEPS)
                taken = [first, *itertools.islice(alike, min(steps(), limit) - 1)]  # noqa: B031
                stacked = [padded(np.stack(arrays), limit) for arrays in zip(*taken, strict=True)]
                arrays = devices.distribute(self.mesh, tuple(stacked), axis=1)
                yield Chunk(arrays, np.arange(limit, dtype=np.int32), len(taken), arrays[0].shape[1])


def shard() -> tuple[int, int]:
    """This host's index, and the number of hosts."""
    return jax.process_index(), jax.process_count()


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """The array with rows of zeros up to this length."""
    result = np.zeros((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result
