"""Sorting members into groups that share one compiled program.

A number can be traced, and so vmapped, unless it decides a shape or a branch. Trying is the way to know.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.sweeps.members import Member
from jaxcnn.sweeps.space import Settings, key
from jaxcnn.training.feeds import Feed
from jaxcnn.training.options import MEMBER_OPTIONS, Options
from jaxcnn.training.problems import Problem
from jaxcnn.training.trainers import Plan, make_plan

Build = Callable[[Any], tuple[Any, ...]]


class _Watched(collections.UserDict[str, Any]):
    """Settings that note which of them are read."""

    def __init__(self, settings: Settings, read: set[str]) -> None:
        self.data, self.read = dict(settings), read

    def __getitem__(self, name: str) -> Any:
        if name not in self.data:
            raise unknown("setting", name, self.data)
        self.read.add(name)
        return self.data[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.data else default


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What all members share. `options` hold unless a member has its own."""

    build: Build
    options: Options
    read: set[str] = dataclasses.field(default_factory=set)  # the settings that anything has asked for

    def parts(self, settings: Settings) -> tuple[Any, Any, Options]:
        """The model, the optimiser and the options for these settings."""
        built = self.build(watched := _Watched(settings, self.read))
        if not isinstance(built, tuple) or len(built) not in (2, 3):
            raise JaxcnnError("build must return (model, optimizer), and may add a dict of fit's arguments.")
        own = {name: watched[name] for name in MEMBER_OPTIONS if name in settings}
        own |= built[2] if len(built) == 3 else {}
        for name in own.keys() - MEMBER_OPTIONS:
            raise unknown("option for a sweep's members", name, MEMBER_OPTIONS)
        return built[0], built[1], dataclasses.replace(self.options, **own)


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Members that differ only in their seeds, their folds and the `traced` settings."""

    recipe: Recipe
    problem: Problem
    feed: Feed
    members: Sequence[Member]
    traced: Sequence[str]

    def values(self, member: Member) -> dict[str, np.ndarray]:
        """A member's value of each traced setting."""
        return {name: np.array(member.settings[name], dtype) for name, dtype in self._dtypes.items()}

    def plan(self, values: Mapping[str, Any]) -> Plan:
        """What `fit` would make of the first member's settings, with these values in place of its own."""
        model, optimizer, options = self.recipe.parts({**self.members[0].settings, **values})
        return make_plan(model, optimizer, self.problem, self.feed, options)

    def trace(self, whole_step: bool) -> None:
        """Raise whatever building a member, and then training it, would raise."""

        def run(values: Mapping[str, Any], batch: Any) -> None:
            trainer, start, _ = self.plan(values)
            if whole_step:
                trainer.step(trainer.init(jax.random.key(0), self.problem.model_inputs, start), batch)

        jax.eval_shape(run, self.values(self.members[0]), self.problem.example_batch)

    @functools.cached_property
    def _dtypes(self) -> dict[str, type]:
        whole = {name: all(isinstance(m.settings[name], int) for m in self.members) for name in self.traced}
        return {name: np.int32 if whole[name] else np.float32 for name in self.traced}


def grouped(
    recipe: Recipe,
    data_for: Callable[[Any], tuple[Problem, Feed]],
    members: Sequence[Member],
    fixed: Sequence[str] = (),
) -> Iterator[Group]:
    """The members in as few groups as their settings allow. The `fixed` ones are known to be untraceable."""
    alike = collections.defaultdict(list)
    for member in members:
        items = member.settings.items()
        alike[key([item for item in items if item[0] in fixed or not _is_number(item[1])])].append(member)
    for some in alike.values():
        first = some[0].settings
        varying = [name for name in first if any(key(m.settings[name]) != key(first[name]) for m in some)]
        group = Group(recipe, *data_for(recipe.parts(first)[0]), some, varying)
        if untraceable := _untraceable(group):
            yield from grouped(recipe, data_for, some, [*fixed, *untraceable])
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
