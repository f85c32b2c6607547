"""Bringing batches to the devices, several at a time."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcnn.data import ArraySplit, Split
from jaxcnn.data.trees import count, padded
from jaxcnn.training.batches import Batches
from jaxcnn.training.devices import Layout

DEVICE_BYTES = 2**31  # a larger split is streamed
CHUNK_BYTES = 2**26  # of streamed batches
CHUNK_STEPS = 256


class Chunk(NamedTuple):
    """The batches of one call: a member's batch `i`, for `i < steps`, is `array[rows[i]]` of each array."""

    arrays: Any
    rows: np.ndarray  # each member's own, padded so that every chunk has one shape
    steps: int
    batch_size: int


class Stream(NamedTuple):
    """What decides a member's batches."""

    seed: int
    fold: int | None = None


class Feed:
    """The training data of each epoch, in an order that depends on the stream and the epoch alone.

    Args:
        folds: for each fold, the indices of the examples that it trains on.
    """

    def __init__(self, source: Split | Batches, layout: Layout, folds: Sequence[np.ndarray] = ()) -> None:
        self.source, self.layout = source, layout
        # A fold is a split of indices, so that its order is the one that `fit` would give its examples.
        self._parts: Sequence[Any] = [ArraySplit(rows, rows, rows) for rows in folds] or [source]

    def steps(self, batch_size: int) -> int | None:
        """The steps in an epoch, if they are known. Folds all take as many as the smallest."""
        if isinstance(self.source, Batches):
            return self.source.steps
        return min(part.steps(self._fitting(batch_size)) for part in self._parts)

    def chunks(
        self, members: Sequence[Stream], batch_size: int, epoch: int, start: int, steps: Callable[[], int]
    ) -> Generator[Chunk]:
        """An epoch from batch `start` on, in chunks of at most `steps()` batches for each member."""
        source = self.source
        if isinstance(source, Batches):
            batches = itertools.islice(source.of_epoch(epoch), start, None)
            yield from self._streamed(zip(batches), [0] * len(members), steps)
            return
        is_resident = isinstance(source, ArraySplit) and source.nbytes <= DEVICE_BYTES
        shard = (0, 1) if is_resident else self.layout.shard
        orders = {s: self._order(s, batch_size, epoch, shard)[start:] for s in dict.fromkeys(members)}
        if is_resident:
            yield from self._resident([orders[stream] for stream in members], steps)
        else:
            places = [list(orders).index(stream) for stream in members]
            yield from self._streamed(zip(*map(source.gather, orders.values()), strict=True), places, steps)

    def _fitting(self, batch_size: int) -> int:
        """A split smaller than a batch is one batch. But hosts need equal shares, so there it repeats."""
        return batch_size if self.layout.shard[1] > 1 else min(batch_size, *map(len, self._parts))

    def _order(self, stream: Stream, size: int, epoch: int, shard: tuple[int, int]) -> Any:
        part = self._parts[stream.fold or 0]
        order = part.order(self._fitting(size), seed=stream.seed, epoch=epoch, shard=shard)[
            : self.steps(size)
        ]
        return order if stream.fold is None else part.targets[order]

    @functools.cached_property
    def _arrays(self) -> Any:
        assert isinstance(self.source, ArraySplit)
        return self.layout.share((self.source.inputs, self.source.targets))

    def _resident(self, orders: Sequence[np.ndarray], steps: Callable[[], int]) -> Iterator[Chunk]:
        (total, batch_size), done = orders[0].shape, 0
        while taken := min(steps(), CHUNK_STEPS, total - done):
            rows = [padded(order[done : done + taken], CHUNK_STEPS) for order in orders]
            yield Chunk(self._arrays, self.layout.stack(rows), taken, batch_size)
            done += taken

    def _streamed(
        self, batches: Iterator[Any], places: list[int], steps: Callable[[], int]
    ) -> Iterator[Chunk]:
        """`batches` gives a batch of each stream for each step, and `places` each member's stream."""
        for _, alike in itertools.groupby(
            batches, lambda step: [(a.shape, a.dtype) for a in jax.tree.leaves(step)]
        ):
            for first in alike:
                limit = min(
                    max(CHUNK_BYTES // sum(array.nbytes for array in jax.tree.leaves(first)), 1), CHUNK_STEPS
                )
                taken = [first, *itertools.islice(alike, min(steps(), limit) - 1)]  # noqa: B031
                stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *itertools.chain(*taken))
                arrays = self.layout.distribute(padded(stacked, limit * len(first)), axis=1)
                rows = [np.arange(place, limit * len(first), len(first), dtype=np.int32) for place in places]
                yield Chunk(arrays, self.layout.stack(rows), len(taken), count(first) * self.layout.shard[1])
