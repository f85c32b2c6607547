"""Going on with a run or a sweep of format 1."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxcnn.data import format_1
from jaxcnn.training import identity
from jaxcnn.training.checkpoints import Arrays, under
from jaxcnn.training.metrics import Monitor
from jaxcnn.training.options import Options
from jaxcnn.training.problems import AS_THEY_ARE, Problem


def as_begun(problem: Problem, model: Any) -> Problem:
    """The problem as format 1 saw it: float targets were values to regress on, in the user's units."""
    if getattr(problem.example[1], "dtype", None) != "float32" or getattr(model, "classes", None):
        return problem
    return problem.with_task(problem.task.unscaled() if problem.task.kind == "regression" else AS_THEY_ARE)


def with_monitor(settings: Mapping[str, str], options: Options) -> Options:
    """The options with format 1's monitor: its default was another, and it did not imply `keep_best`."""
    if settings["monitor"] != "None":
        return dataclasses.replace(options, monitor=options.monitor or settings["monitor"])
    return options if options.keep_best or options.patience else dataclasses.replace(options, monitor=None)


def comparable(stored: dict[str, Any], run: dict[str, Any], problem: Problem) -> tuple[Any, Any]:
    """A stored identity and a new one, in the same terms. Only the optimiser still traces as it did."""
    digests = {
        versions: {name: digest for name, digest in each.items() if name.endswith("the optimizer")}
        for versions, each in stored["digests"].items()
    }
    if problem.dataset is not None:
        run = identity.with_data(run, format_1.fingerprint(problem.dataset))
    return stored | {"digests": digests}, run


def checkpoint(arrays: Arrays, progress: dict[str, Any], monitor: Monitor | None) -> tuple[Arrays, Any]:
    """A checkpoint with what format 1 lacked. A later one is unchanged."""
    if "best_epoch" in progress:
        return arrays, progress
    history = progress["history"]
    best = monitor.best(history)["epoch"] if history and monitor and under("best.", arrays) else None
    for index, part in enumerate(["params", "state"]):  # where a schedule-free optimiser now keeps its own
        start = under(f"train.{part}.", arrays)
        arrays = {f"train.average.{index}.{name}": array for name, array in start.items()} | arrays
    return arrays, progress | {"best_epoch": best or len(history)}
