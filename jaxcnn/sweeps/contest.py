"""Which members train when: cohorts that fit in memory, in the rungs of successive halving."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxcnn.data import Split
from jaxcnn.models import Trained
from jaxcnn.sweeps.groups import Group
from jaxcnn.sweeps.members import Member, Ranking, Trial
from jaxcnn.sweeps.shelf import Shelf
from jaxcnn.training import checkpoints
from jaxcnn.training.checkpoints import Arrays, under
from jaxcnn.training.feeds import Stream
from jaxcnn.training.loop import Learner, Loop
from jaxcnn.training.programs import Program
from jaxcnn.training.signals import Signals

CPU_MEMORY = 2**26  # more members at once would only push each other out of the cache
UNKNOWN_MEMORY = 2**31  # for an accelerator that does not tell its own


def rungs(trials: int, epochs: int, halving: int | None) -> Iterator[tuple[int, int]]:
    """How many settings train, and up to which epoch."""
    stops = [epochs]
    while halving and stops[0] > 1 and halving ** len(stops) <= trials:
        stops.insert(0, math.ceil(stops[0] / halving))
    return ((math.ceil(trials / (halving or 1) ** rung), stop) for rung, stop in enumerate(stops))


@dataclasses.dataclass
class Contest:
    """Trains the members. Their states wait on the shelf, so memory does not grow with their number.

    Attributes:
        folds: the validation data of each fold.
        resumable: keep checkpoints. Otherwise only members that may train again are written.
    """

    programs: Mapping[Group, Program]
    folds: Sequence[Split]
    shelf: Shelf
    ranking: Ranking
    signals: Signals
    validation_batch_size: int
    memory: int | None
    resumable: bool
    bar: Any

    def run(self, trials: Sequence[Trial], rungs: Sequence[tuple[int, int]], keep: int) -> None:
        """Train the trials through the rungs, and keep the weights of the best `keep`."""
        self._finished: dict[Member, Arrays] = {}
        for (_, stop), survivors in zip(rungs, [count for count, _ in rungs[1:]] + [keep], strict=True):
            trials = self._rung(trials, stop, survivors)

    def trained(self, members: Sequence[Member]) -> list[Trained]:
        """The models of members that were kept."""
        shelved = [member for member in members if member not in self._finished]
        stored, models = dict(zip(shelved, self.shelf.get(shelved), strict=True)), []
        for member in members:
            group, program = next(pair for pair in self.programs.items() if member in pair[0].members)
            if member in self._finished:
                weights = self._finished[member]
            elif not (weights := under("best.", stored[member])):
                state = checkpoints.unflatten(under("train.", stored[member]), program.shapes)
                weights = checkpoints.flatten(program.weights(state))
            models.append(program.trained(weights, group.plan(member.settings)))
        return models

    def _rung(self, trials: Sequence[Trial], stop: int, survivors: int) -> list[Trial]:
        """Train the trials up to epoch `stop`, and return the best. The others' arrays go as they lose."""

        def is_due(member: Member) -> bool:
            return member.progress.is_due(stop)

        def settle() -> None:
            leaders.extend(trial for trial in waiting if not any(map(is_due, trial)))
            waiting[:] = (trial for trial in waiting if any(map(is_due, trial)))
            leaders.sort(key=lambda trial: (self.ranking.key(trial, stop), trial[0].number))
            losers = [member for trial in leaders[survivors:] for member in trial]
            self.shelf.release(losers)
            for member in losers:
                self._finished.pop(member, None)
            del leaders[survivors:]

        due = {member for trial in trials for member in trial if is_due(member)}
        line = self.bar.add_task(f"to epoch {stop}", total=sum(stop - len(member.history) for member in due))
        leaders: list[Trial] = []
        waiting = list(trials)
        for group, program in self.programs.items():
            by_position = collections.defaultdict(list)
            for member in filter(due.__contains__, group.members):
                by_position[len(member.history), member.progress.batches].append(member)
            for members in by_position.values():
                size = cohort_size(program, len(members), self.memory)
                for start in range(0, len(members), size):
                    cohort = members[start : start + size]
                    self._train(group, cohort, size, stop, lambda done: self.bar.update(line, advance=done))
                    settle()
        settle()
        self.bar.remove_task(line)
        return [trial for trial in leaders if self.ranking.reached(trial, stop)]

    def _train(
        self, group: Group, members: Sequence[Member], size: int, stop: int, show: Callable[[float], object]
    ) -> None:
        def save(loop: Loop) -> None:
            self.shelf.put(cohort, members, loop.arrays())

        def learner(member: Member) -> Learner:
            validation = group.problem.validation if member.fold is None else self.folds[member.fold]
            return Learner(
                group.values(member), Stream(member.seed, member.fold), validation, member.progress
            )

        program, cohort, first = self.programs[group], self.shelf.new_cohort(), members[0].progress
        loop = Loop(
            program,
            group.feed,
            list(map(learner, members)),
            self.ranking.monitor if self.ranking.keep_best else None,
            self.signals,
            save if self.resumable else None,
            self.validation_batch_size,
            size,
        )
        loop.start(self.shelf.get(members) if first.history or first.batches else ())
        steps = group.feed.steps(program.first.options.batch_size) or math.inf
        while any(member.progress.is_due(stop) for member in members):
            loop.epoch(lambda done: show(len(members) * done / steps))
            show(len(members) * (steps == math.inf))
        if stop == self.ranking.epochs:  # as copies, for each is a view of the whole cohort's
            self._finished |= zip(members, map(checkpoints.flatten, loop.best), strict=True)
        elif not self.resumable:
            save(loop)


def cohort_size(program: Program, count: int, memory: int | None) -> int:
    """The size of the fewest equal cohorts that fit in `memory` bytes on each device."""
    mesh = program.layout.mesh
    if memory is None:
        device = mesh.local_devices[0]
        limit = (device.memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY)
        memory = CPU_MEMORY if device.platform == "cpu" else limit // 2
    cohorts = math.ceil(count / (mesh.size * max(memory // _member_bytes(program), 1)))
    return math.ceil(count / cohorts / mesh.size) * mesh.size


def _member_bytes(program: Program) -> int:
    """About what a step needs: the state, its update, and what the backward pass keeps."""
    model, state = program.first.trainer.model, program.shapes

    def kept(params: Any, model_state: Any, x: Any, key: jax.Array) -> Any:
        return jax.vjp(lambda p: model.apply(p, model_state, x, train=True, key=key)[0], params)[1]

    size = program.first.options.batch_size
    x = jax.tree.map(lambda part: part.update(shape=(size, *part.shape[1:])), program.problem.model_inputs)
    activations = jax.eval_shape(kept, state.params, state.state, x, state.key)
    return 2 * sum(4 * leaf.size for leaf in jax.tree.leaves((state, activations)))
