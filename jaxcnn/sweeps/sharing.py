"""The data that a sweep's members share, and its folds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcnn.data import FileSplit, Split
from jaxcnn.errors import JaxcnnError
from jaxcnn.training import feeds, format_1
from jaxcnn.training.batches import is_arrays
from jaxcnn.training.devices import Layout
from jaxcnn.training.feeds import Feed
from jaxcnn.training.options import Options
from jaxcnn.training.problems import Problem, make_problem
from jaxcnn.training.trainers import with_own_loss


class SharedData:
    """The data, read once and settled against each group's model. `each` has every point's options."""

    def __init__(
        self,
        model: Any,
        data: Any,
        options: Options,
        folds: int | None,
        layout: Layout,
        each: Sequence[Options],
        is_of_format_1: bool,
    ) -> None:
        self._layout, self._is_of_format_1 = layout, is_of_format_1
        self._has_own_loss = any(own.loss is not None for own in each)  # then all learn the same targets
        if folds and options.validation is not None:
            raise JaxcnnError("the folds are the validation data. Leave out `validation` or `folds`.")
        self._given = data, 0 if folds and is_arrays(data) else options.validation, options.task
        self.problem = self._settled(model)
        self.folds, rows = [], []
        if dataset := self.problem.dataset:
            self._given = dataset, None, None
        if folds:
            if dataset is None:
                raise JaxcnnError("folds divide the examples. Pass a Dataset or arrays (x, y), not batches.")
            places = deal(train := _resident(dataset.train), folds)
            rows = [np.flatnonzero(places != fold).astype(np.int32) for fold in range(folds)]
            self.folds = [train.subset(places == fold) for fold in range(folds)]
        elif self.problem.validation is None:
            raise JaxcnnError("a sweep ranks by validation data, and there is none. Pass some, or folds=5.")
        self._validation = _resident(self.problem.validation)
        self.feed = Feed(train if folds else _resident(self.problem.train), layout, rows)

    def for_model(self, model: Any) -> tuple[Problem, Feed]:
        problem = self._settled(model)
        if problem.dataset is None:  # batches are prepared for each model
            return problem, Feed(problem.train, self._layout)
        return dataclasses.replace(problem, validation=self._validation), self.feed

    def _settled(self, model: Any) -> Problem:
        problem = make_problem(model, *self._given)
        problem = with_own_loss(problem, model) if self._has_own_loss else problem
        return format_1.as_begun(problem, model) if self._is_of_format_1 else problem


def _resident(split: Any) -> Any:
    """Files are decoded once if they fit on the device, for every cohort reads them in every epoch."""
    return split.in_memory() if isinstance(split, FileSplit) and split.nbytes <= feeds.DEVICE_BYTES else split


def deal(split: Split, folds: int) -> np.ndarray:
    """Each example's fold. Folds differ by at most one in their size, and in their share of each class."""
    if folds > len(split):
        raise JaxcnnError(f"{len(split)} examples cannot fill {folds} folds. Ask for fewer.")
    order, targets = np.random.RandomState(0).permutation(len(split)), split.targets
    if isinstance(targets, np.ndarray) and targets.ndim <= 2:
        # Neighbours in this order are alike: in their class, their set of labels or their value.
        order = order[np.lexsort(targets[order].reshape(len(order), -1).T[::-1])]
    places = np.empty(len(split), np.int32)
    places[order] = np.arange(len(split)) % folds
    return places
