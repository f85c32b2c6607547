"""`sweep`: from a function that builds a member, and the settings to try, to a ranking."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxcnn.checks import check_count
from jaxcnn.data.losses import Loss
from jaxcnn.errors import JaxcnnError
from jaxcnn.sweeps import space
from jaxcnn.sweeps.contest import Contest, rungs
from jaxcnn.sweeps.groups import Build, Group, Recipe, grouped
from jaxcnn.sweeps.members import Member, Ranking
from jaxcnn.sweeps.results import Sweep
from jaxcnn.sweeps.sharing import SharedData
from jaxcnn.sweeps.shelf import Shelf
from jaxcnn.training import format_1, identity, losses, reports
from jaxcnn.training.devices import Layout, make_mesh
from jaxcnn.training.fitting import score_on_test
from jaxcnn.training.folder import RunFolder
from jaxcnn.training.metrics import Metrics
from jaxcnn.training.options import SWEEP_SCOPES, Options, takes_options
from jaxcnn.training.programs import Program
from jaxcnn.training.signals import Signals
from jaxcnn.training.trainers import has_default_loss, make_plan


@takes_options(*SWEEP_SCOPES)
def sweep(
    build: Build,
    data: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    random: Mapping[str, Any] | None = None,
    samples: int | None = None,
    seeds: int | Sequence[int] = 1,
    folds: int | None = None,
    halving: int | None = None,
    keep: int = 5,
    memory: int | None = None,
    **options: Any,
) -> Sweep:
    """Train a model for each of many settings, each just as `fit` would, and rank them by validation.

    Members whose settings change no shape are trained together, as one vmapped program.

    Args:
        build: from a dict of settings to `(model, optimizer)`, and optionally a dict of `fit`'s arguments.
        data: as for `fit`.
        grid: the values to try for each setting, in every combination.
        random: for each setting a `Uniform`, a `LogUniform` or a list to choose from; `samples` draws are
            each tried at every point of the grid.
        seeds: how many seeds to train each setting with, or which.
        folds: cross-validate: divide the training examples into this many stratified folds, and train each
            setting once without each fold, to be validated on it.
        halving: successive halving: only the best `1 / halving` of the settings go on to `halving` times
            as many epochs.
        keep: how many of the best settings keep their weights.
        memory: the bytes that the members in training may use on each device.
        options: `fit`'s, for every member, but for `seed`, `callback` and `tensorboard`. Those in
            `MEMBER_OPTIONS` may also be settings. `loss` is also what validation scores all members by.
    """
    shared = Options.given(options, *SWEEP_SCOPES)
    check_count("keep", keep)
    check_count("memory", 1 if memory is None else memory)
    for name, count in {"halving": halving, "folds": folds}.items():
        if count is not None and (not isinstance(count, int) or count < 2):
            raise JaxcnnError(f"{name}={count!r} must be a whole number, 2 or more. Try 3.")
    points, seeds = space.expand(grid or {}, random or {}, samples, seeds, folds)
    folder = None if shared.out is None else RunFolder(shared.out, "sweep")
    if inherited := folder and folder.inherited():
        shared = format_1.with_monitor(inherited, shared)
    shared = dataclasses.replace(shared, keep_best=bool(shared.keep_best or shared.patience))
    recipe, layout = Recipe(build, shared), Layout(make_mesh(shared.devices), has_members=True)
    if halving and folder is None and layout.mesh.is_multi_process:
        raise JaxcnnError("between rungs, members wait in a folder that every host must see. Pass out=.")
    each = [recipe.parts(point)[2] for point in points]
    source = SharedData(recipe.parts(points[0])[0], data, shared, folds, layout, each, bool(inherited))
    for point in points:  # a traced value cannot be checked
        model, optimizer, own = recipe.parts(point)
        make_plan(model, optimizer, source.problem, source.feed, own)

    numbers, kinds = itertools.count(), list(itertools.product(seeds, range(folds) if folds else [None]))
    trials = [[Member(next(numbers), point, *kind) for kind in kinds] for point in points]
    members = [member for trial in trials for member in trial]
    groups = list(grouped(recipe, source.for_model, members))
    if unread := sorted(points[0].keys() - recipe.read):
        raise JaxcnnError(f"build never reads {unread}, so its values would train alike. Use it or drop it.")
    loss, note = _yardstick(shared.loss, [own.loss for own in each], groups[0])
    programs = {group: _program(group, layout, loss) for group in groups}
    monitor = programs[groups[0]].score.metrics.monitor(shared.monitor, shared.monitor_mode)
    ranking = Ranking(monitor, shared.keep_best, shared.epochs)

    with folder or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        if folder:
            settings = shared.binding("shared") | {"monitor": monitor.name, "the grid": space.digest(points)}
            settings |= {"seeds": seeds, "folds": folds, "halving": halving, "keep": keep}
            settings |= {"the loss to rank by": getattr(loss, "__name__", "yours") if loss else None}
            named = {f"for member {group.members[0].number}, ": each for group, each in programs.items()}
            if inherited and " at 0x" in repr(points):  # format 1 hashed the addresses of functions
                del settings["the grid"]
            folder.claim(identity.identify(settings, named), source.problem, shared)
            shelf = Shelf(folder.path / "members", folder.write)
            shelf.recall(members)
            folder.check_shared(shelf.cohorts)
        else:
            shelf = Shelf(Path(stack.enter_context(tempfile.TemporaryDirectory())), lambda action: action())
        bar = reports.progress_bar(shared.verbose and jax.process_index() == 0)
        counts = f"{len(members)} members in {len(groups)} group{'s' * (len(groups) > 1)}"
        counts += f", on {folds} folds of the training examples" * bool(folds)
        reports.say(bar, f"{source.problem.describe()}\n{counts}{note}")
        sizes, signals = {own.batch_size for own in each}, Signals(catch=folder is not None)
        size = sizes.pop() if len(sizes) == 1 else shared.batch_size  # a loss may depend on it
        contest = Contest(programs, source.folds, shelf, ranking, signals, size, memory, bool(folder), bar)
        with signals, bar:
            contest.run(trials, list(rungs(len(trials), shared.epochs, halving)), keep)

        trials.sort(key=ranking.key)
        trials = [sorted(trial, key=lambda member: ranking.key([member])) for trial in trials]
        kept = [m for trial in trials[:keep] if ranking.reached(trial, shared.epochs) for m in trial]
        result = Sweep(trials, ranking, contest.trained(kept), None, folder.path if folder else None)
        if folder:
            folder.write(lambda: result.save(folder.path))
        if kept and (test := score_on_test(result.best, source.problem, shared, loss)):
            if folder:
                folder.record_test(test.scores)
            return dataclasses.replace(result, test=test)
    return result


def _program(group: Group, layout: Layout, loss: Loss | None) -> Program:
    options = group.recipe.options
    metrics = Metrics.chosen(group.problem.task, options.metrics, options.monitor)
    return Program(group.plan, group.problem, layout, metrics, loss)


def _yardstick(given: Loss | None, own: Sequence[Loss | None], group: Group) -> tuple[Loss | None, str]:
    """The one loss that validation scores every member by, and a note if the members' own differ."""
    if given is not None or all(loss is own[0] for loss in own):
        return given or own[0], ""
    outputs, targets = group.problem.outputs, group.problem.example_batch[1]

    def code(loss: Loss | None) -> object:
        try:  # `build` may make the same function anew for each member
            return loss and identity.code_of(losses.aligned(loss), outputs, targets)
        except Exception:  # it is for another group's outputs
            return object()

    if all(code(loss) == first for first in [code(own[0])] for loss in own[1:]):
        return own[0], ""
    loss, name = (None, "the task's") if has_default_loss(group.problem) else (own[0], "the first one's")
    return loss, f". Their losses differ, so val_loss is {name} for all; pass loss= for another"
