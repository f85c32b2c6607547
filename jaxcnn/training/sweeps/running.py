"""`sweep`: from a function that builds a member, and the settings to try, to a ranking."""

import collections
import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.data import ArraySplit
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.training import checkpoints, identity, reports
from jaxcnn.training.devices import Devices, make_mesh
from jaxcnn.training.evaluation import evaluate
from jaxcnn.training.feeds import DEVICE_BYTES
from jaxcnn.training.folder import RunFolder
from jaxcnn.training.sweeps.groups import Build, Recipe, grouped
from jaxcnn.training.sweeps.members import Member, Shelf, Trial, rank
from jaxcnn.training.sweeps.programs import Program, on_devices
from jaxcnn.training.sweeps.results import Sweep
from jaxcnn.training.sweeps.space import expand
from jaxcnn.training.task import Task, make_task
from jaxcnn.training.trainers import metric_to_monitor


def sweep(
    build: Build,
    data: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    random: Mapping[str, Any] | None = None,
    samples: int | None = None,
    seeds: int | Sequence[int] = 1,
    epochs: int = 1,
    batch_size: int = 128,
    halving: int | None = None,
    keep: int = 5,
    validation: Any = None,
    monitor: str | None = None,
    memory: int | None = None,
    devices: Devices = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    config: str | None = None,
    verbose: bool = True,
    **options: Any,
) -> Sweep:
    """Train a model for each of many settings, each just as `fit` would, and rank them by validation.

    Members whose settings change no shape are trained together, as one vmapped program.

    Args:
        build: from a dict of settings to `(model, optimizer)`, and optionally a dict of `fit`'s arguments.
        data: a `Dataset` or arrays `(x, y)`, of at most 2 GiB a split.
        grid: the values to try for each setting, in every combination.
        random: for each setting a `Uniform`, a `LogUniform` or a list to choose from; `samples` draws are
            each tried at every point of the grid.
        seeds: how many seeds to train each setting with, or which.
        halving: successive halving: only the best `1 / halving` of the settings go on to `halving` times
            as many epochs.
        keep: how many of the best settings keep their weights.
        memory: the bytes that the members in training may use on each device.
        out: the folder for the members, the results and the best model. With it, a sweep can `resume`.
        options: for every member, `fit`'s `loss`, `label_smoothing`, `augment`, `freeze`,
            `freeze_statistics`, `average` and `dtype`. These and `batch_size` may also be in the grid.
    """
    points, seeds = expand(grid or {}, random or {}, samples, seeds)
    for name, count in {"epochs": epochs, "keep": keep, "memory": 1 if memory is None else memory}.items():
        check_count(name, count)
    if halving is not None and (not isinstance(halving, int) or halving < 2):
        raise JaxcnnError(f"halving={halving!r} must be a whole number, 2 or more. Try 3.")
    if resume and out is None:
        raise JaxcnnError("resume needs the sweep's folder. Pass out=.")
    mesh, recipe = make_mesh(devices), Recipe(build, {"batch_size": batch_size, **options}, epochs)
    if mesh.is_multi_process:
        raise JaxcnnError("a sweep runs on one host. Give each host a part of the grid, and its own devices.")
    task = make_task(recipe.parts(points[0])[0], data, validation)
    if task.dataset is None:
        raise JaxcnnError("a sweep orders the examples itself. Pass a Dataset or arrays (x, y), not batches.")
    metric = metric_to_monitor(task, monitor)
    for point in points:  # a traced value cannot be checked
        recipe(point, task)
    trials = [
        [Member(len(seeds) * i + j, point, seed) for j, seed in enumerate(seeds)]
        for i, point in enumerate(points)
    ]
    members = [member for trial in trials for member in trial]
    groups = list(grouped(recipe, lambda model: make_task(model, task.dataset), members))
    if unread := sorted(points[0].keys() - recipe.read):
        raise JaxcnnError(f"build never reads {unread}, so its values would train alike. Use it or drop it.")
    arrays = on_devices(mesh, [_in_memory(task.train), _in_memory(task.validation)])
    programs = [Program(group, mesh, arrays) for group in groups]

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(
            RunFolder(out or stack.enter_context(tempfile.TemporaryDirectory()), "sweep")
        )
        if out is not None:
            settings = {"the grid": identity.digest_of(repr(points)), "seeds": seeds, "epochs": epochs}
            settings |= {"halving": halving, "keep": keep, "monitor": metric}
            folder.claim(_identify(programs, task, settings), resume=resume, config=config, tensorboard=False)
        contest = _Contest(programs, Shelf(folder.path / "members"), metric, keep, memory, out is not None)
        bar = stack.enter_context(reports.progress_bar(verbose))
        bar.console.print(f"{len(members)} members in {len(groups)} group{'s' * (len(groups) > 1)}")
        folder.write(lambda: contest.run(trials, list(_rungs(len(trials), epochs, halving)), bar))

        trials.sort(key=lambda trial: rank(trial, metric))
        trials = [sorted(trial, key=lambda member: rank([member], metric)) for trial in trials]
        winners = [trial for trial in trials[:keep] if rank(trial, metric)[0] == -epochs]
        models = [contest.trained(member) for trial in winners for member in trial]
        test = None
        if models and task.test is not None:
            loss = recipe(winners[0][0].settings, task).loss
            test = evaluate(models[0], task.test, batch_size=batch_size, loss=loss, devices=devices)
        result = Sweep(trials, metric, models, test, None if out is None else folder.path)
        if out is not None:
            folder.write(lambda: result.save(folder.path))
    return result


def _rungs(trials: int, epochs: int, halving: int | None) -> Iterator[tuple[int, int]]:
    """How many settings train, and up to which epoch."""
    stops = [epochs]
    while halving and stops[0] > 1 and halving ** len(stops) <= trials:
        stops.insert(0, math.ceil(stops[0] / halving))
    return ((math.ceil(trials / (halving or 1) ** rung), stop) for rung, stop in enumerate(stops))


@dataclasses.dataclass
class _Contest:
    """Trains the members. Their states wait on the shelf, so memory does not grow with their number."""

    programs: Sequence[Program]
    shelf: Shelf
    metric: str
    keep: int
    memory: int | None
    resumable: bool

    def run(self, trials: Sequence[Trial], rungs: Sequence[tuple[int, int]], bar: Any) -> None:
        for trial in trials:
            for member in trial:
                self.shelf.recall(member)
        for (_, stop), survivors in zip(rungs, [count for count, _ in rungs[1:]] + [self.keep], strict=True):
            trials = self._rung(trials, stop, survivors, bar)

    def trained(self, member: Member) -> Trained:
        program = next(program for program in self.programs if member in program.group.members)
        task, state = program.group.task, checkpoints.unflatten(self.shelf.arrays(member), program.shapes)
        trainer = program.group.recipe(member.settings, task).trainer
        params, model_state = jax.device_put(trainer.weights(state))
        return Trained(trainer.model, params, model_state, task.classes, task.preprocessing)

    def _rung(self, trials: Sequence[Trial], stop: int, survivors: int, bar: Any) -> list[Trial]:
        """Train the trials up to epoch `stop`, and return the best. The others' arrays go as they lose."""

        def is_due(member: Member) -> bool:
            return not member.diverged and len(member.history) < stop

        def settle() -> None:
            leaders.extend(trial for trial in waiting if not any(map(is_due, trial)))
            waiting[:] = (trial for trial in waiting if any(map(is_due, trial)))
            leaders.sort(key=lambda trial: (rank(trial, self.metric, stop), trial[0].number))
            for member in (member for trial in leaders[survivors:] for member in trial):
                self.shelf.drop_arrays(member)
            del leaders[survivors:]

        due = {member for trial in trials for member in trial if is_due(member)}
        progress = bar.add_task(f"to epoch {stop}", total=sum(stop - len(member.history) for member in due))
        leaders: list[Trial] = []
        waiting = list(trials)
        for program in self.programs:
            by_epoch = collections.defaultdict(list)
            for member in filter(due.__contains__, program.group.members):
                by_epoch[len(member.history)].append(member)
            for done, members in by_epoch.items():
                size = program.chunk_size(len(members), self.memory)
                for start in range(0, len(members), size):
                    chunk = members[start : start + size]
                    self._train(program, chunk, size, done, stop, lambda n: bar.advance(progress, n))
                    settle()
        settle()
        bar.remove_task(progress)
        return [trial for trial in leaders if rank(trial, self.metric, stop)[0] == -stop]

    def _train(
        self, program: Program, members: list[Member], size: int, done: int, stop: int, show: Any
    ) -> None:
        stored = [self.shelf.arrays(member) for member in members] if done else []
        epochs = program.epochs(members, stored, size, lambda share: show(share * len(members)))
        for epoch, state_of in zip(range(done + 1, stop + 1), epochs, strict=False):
            for index, member in enumerate(members):
                if self.resumable or epoch == stop or member.diverged:
                    self.shelf.put(member, {} if member.diverged else state_of(index))


def _in_memory(split: Any) -> ArraySplit:
    size = len(split) * next(split.gather(np.zeros((1, 1), int)))[0].nbytes
    if size > DEVICE_BYTES:
        raise JaxcnnError(
            f"a sweep keeps its data on the device, up to {DEVICE_BYTES >> 30} GiB a split, but this is "
            f"{size / 2**30:.1f} GiB. Sweep on a part of it, or at a smaller image size."
        )
    return split if isinstance(split, ArraySplit) else split.in_memory()


def _identify(programs: Sequence[Program], task: Task, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The sweep's settings, and the identity of the run that each group's first member makes."""
    whole: dict[str, Any] = {"settings": {}, "digests": collections.defaultdict(dict)}
    for program in programs:
        built, prefix = program.first, f"for member {program.group.members[0].number}, "
        own = {
            "batch_size": built.batch_size,
            "the starting weights": built.start and identity.digest_of(built.start),
        }
        run = identity.identify(built.trainer, program.shapes, task.example, own)
        whole["settings"] |= {prefix + name: value for name, value in run["settings"].items()}
        for versions, digests in run["digests"].items():
            whole["digests"][versions] |= {prefix + name: value for name, value in digests.items()}
    whole["settings"] |= {name: str(value) for name, value in {**settings, **task.fingerprint()}.items()}
    return whole
