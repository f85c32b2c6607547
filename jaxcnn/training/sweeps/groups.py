"""Sorting members into groups that share one compiled program.

A number can be traced, and so vmapped, unless it decides a shape or a branch. Trying is the way to know.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.training.step import Trainer, TrainState, Weights
from jaxcnn.training.sweeps.members import Member
from jaxcnn.training.sweeps.space import Settings
from jaxcnn.training.task import Task
from jaxcnn.training.trainers import make_trainer

Build = Callable[[Any], tuple[Any, ...]]
FIT_OPTIONS = (
    *("batch_size", "loss", "label_smoothing", "augment"),
    *("freeze", "freeze_statistics", "average", "dtype"),
)


class Built(NamedTuple):
    """What `fit` would make of one member's settings."""

    trainer: Trainer
    start: Weights | None
    batch_size: int
    loss: Any


class _Watched(collections.UserDict[str, Any]):
    """Settings that note which of them are read."""

    def __init__(self, settings: Settings, read: set[str]) -> None:
        self.data, self.read = dict(settings), read

    def __getitem__(self, name: str) -> Any:
        if name not in self.data:
            raise unknown("setting", name, self.data)
        self.read.add(name)
        return self.data[name]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.data else default


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What all members share. `options` are the arguments of `fit` that hold unless a member has its own."""

    build: Build
    options: Mapping[str, Any]
    epochs: int
    read: set[str] = dataclasses.field(default_factory=set)  # the settings that anything has asked for

    def parts(self, settings: Settings) -> tuple[Any, Any, dict[str, Any]]:
        """The model, the optimiser and the arguments of `fit` for these settings."""
        built = self.build(watched := _Watched(settings, self.read))
        if not isinstance(built, tuple) or len(built) not in (2, 3):
            raise JaxcnnError("build must return (model, optimizer), and may add a dict of fit's arguments.")
        own = {name: watched[name] for name in FIT_OPTIONS if name in settings}
        options = {**self.options, **own, **(built[2] if len(built) == 3 else {})}
        for name in options.keys() - FIT_OPTIONS:
            raise unknown("option for a sweep's members", name, FIT_OPTIONS)
        return built[0], built[1], options

    def __call__(self, settings: Settings, task: Task) -> Built:
        model, optimizer, options = self.parts(settings)
        check_count("batch_size", options["batch_size"])
        batch_size = min(options.pop("batch_size"), len(task.train))  # type: ignore[arg-type]
        steps = self.epochs * task.train.steps(batch_size)  # type: ignore[union-attr]
        return Built(*make_trainer(model, optimizer, task, steps, **options), batch_size, options.get("loss"))


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Members that differ only in their seeds and in the `traced` settings."""

    recipe: Recipe
    task: Task
    members: Sequence[Member]
    traced: Sequence[str]

    def values(self, members: Sequence[Member]) -> dict[str, np.ndarray]:
        """Each traced setting, with an entry per member."""
        return {
            name: np.array([m.settings[name] for m in members], np.int32 if self._whole(name) else np.float32)
            for name in self.traced
        }

    def built(self, values: Mapping[str, Any]) -> Built:
        """The member with these values of the traced settings; with none, the first member."""
        return self.recipe({**self.members[0].settings, **values}, self.task)

    def init(self, values: Mapping[str, Any], seed: Array, start: Weights | None) -> TrainState:
        """One member's first state, as `fit` makes it."""
        shape = (2, *self.task.preprocessing.shape)
        return self.built(values).trainer.init(jax.random.key(seed), shape, start)

    def trace(self, whole_step: bool) -> None:
        """Raise whatever building a member, and then training it, would raise."""

        def run(values: Mapping[str, Any], batch: Any) -> None:
            built = self.built(values)
            if whole_step:
                built.trainer.step(self.init(values, jax.numpy.uint32(0), built.start), batch)

        batch = [jax.ShapeDtypeStruct((2, *array.shape[1:]), array.dtype) for array in self.task.example]
        jax.eval_shape(
            run, {name: values[0] for name, values in self.values(self.members[:1]).items()}, batch
        )

    def _whole(self, name: str) -> bool:
        return all(isinstance(member.settings[name], int) for member in self.members)


def grouped(
    recipe: Recipe, task_for: Callable[[Any], Task], members: Sequence[Member], fixed: Sequence[str] = ()
) -> Iterator[Group]:
    """The members in as few groups as their settings allow. The `fixed` ones are known to be untraceable."""
    alike = collections.defaultdict(list)
    for member in members:
        items = member.settings.items()
        alike[repr([item for item in items if item[0] in fixed or not _is_number(item[1])])].append(member)
    for some in alike.values():
        first = some[0].settings
        varying = [name for name in first if any(repr(m.settings[name]) != repr(first[name]) for m in some)]
        group = Group(recipe, task_for(recipe.parts(first)[0]), some, varying)
        if untraceable := _untraceable(group):
            yield from grouped(recipe, task_for, some, [*fixed, *untraceable])
        else:
            yield group


def _untraceable(group: Group) -> Sequence[str]:
    def fails(traced: Sequence[str], whole_step: bool) -> bool:
        try:
            dataclasses.replace(group, traced=traced).trace(whole_step)
        except Exception:  # a tracer can break a user's code in any way
            if not traced:
                raise
            return True
        return False

    for whole_step in (False, True):  # most fail at once, in `build`
        if fails(group.traced, whole_step):
            return [name for name in group.traced if fails([name], whole_step)] or group.traced
    return []


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**24)  # exact in float32
