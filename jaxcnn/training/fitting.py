"""`fit`: from a model and data to a trained model."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxcnn import nn
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.training import checkpoints, format_1, identity, reports
from jaxcnn.training.checkpoints import Arrays
from jaxcnn.training.devices import Layout, gather, make_mesh
from jaxcnn.training.evaluation import evaluate
from jaxcnn.training.feeds import Feed, Stream
from jaxcnn.training.folder import RunFolder
from jaxcnn.training.loop import Learner, Loop, Progress
from jaxcnn.training.metrics import Metrics, Row
from jaxcnn.training.options import RUN_SCOPES, Options, takes_options
from jaxcnn.training.problems import Problem, make_problem
from jaxcnn.training.programs import Program
from jaxcnn.training.scoring import Evaluation
from jaxcnn.training.signals import Signals
from jaxcnn.training.trainers import make_plan, with_own_loss


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What `fit` returns.

    Attributes:
        history: a row per epoch: `epoch`, `train_loss`, `val_loss`, `val_` and each metric, and `seconds`.
        trained: the model, with the weights that it had after `epoch`.
        test: its scores on the test split, if the data has one that can be read and the run has ended.
    """

    history: list[Row] = dataclasses.field(repr=False)
    trained: Trained = dataclasses.field(repr=False)
    epoch: int
    test: Evaluation | None = None
    out: Path | None = None


class Diverged(JaxcnnError):
    """The loss or the weights stopped being finite. `run` has the best epoch before that, if any."""

    run: Run | None = None


@takes_options(*RUN_SCOPES)
def fit(
    model: nn.Layer | Trained,
    data: Any,
    optimizer: optax.GradientTransformation | Callable[[int], optax.GradientTransformation],
    **options: Any,
) -> Run:
    """Train a model from scratch, or a `Trained` one further.

    Args:
        data: a `Dataset`, arrays `(x, y)`, or a re-iterable of batches `(x, y)`, which sets its own size.
        optimizer: any of optax's, or a function from the number of steps in the run to one.
        options: the fields of `training.Options`, which describes them.
    """
    chosen = Options.given(options, *RUN_SCOPES)
    folder = None if chosen.out is None else RunFolder(chosen.out)
    problem = make_problem(model, data, chosen.validation, chosen.task)
    problem = problem if chosen.loss is None else with_own_loss(problem, model)
    if inherited := folder and folder.inherited():
        problem, chosen = format_1.as_begun(problem, model), format_1.with_monitor(inherited, chosen)
    chosen = dataclasses.replace(
        chosen, keep_best=bool(chosen.keep_best or chosen.patience or chosen.monitor)
    )
    if chosen.keep_best and problem.validation is None:
        raise JaxcnnError("the best weights are chosen by validation data, and there is none. Pass some.")
    with folder or contextlib.nullcontext():
        return _Fitting(model, optimizer, problem, chosen, folder).run()


class _Fitting:
    """One model in the loop, with its folder and its reports."""

    def __init__(
        self, model: Any, optimizer: Any, problem: Problem, options: Options, folder: RunFolder | None
    ) -> None:
        self.problem, self.options, self.folder = problem, options, folder
        layout = Layout(make_mesh(options.devices))
        feed, metrics = (
            Feed(problem.train, layout),
            Metrics.chosen(problem.task, options.metrics, options.monitor),
        )
        self.plan = plan = make_plan(model, optimizer, problem, feed, options)
        self.program = Program(lambda values: plan, problem, layout, metrics, options.loss)
        self.learner = Learner({}, Stream(options.seed), problem.validation, Progress())
        # The best weights are held even if the last are wanted: a diverged run is left with them.
        monitor = (
            None if problem.validation is None else metrics.monitor(options.monitor, options.monitor_mode)
        )
        signals, save = Signals(catch=folder is not None), self._save if folder else None
        self.loop = Loop(self.program, feed, [self.learner], monitor, signals, save, options.batch_size)
        self.bar = reports.progress_bar(options.verbose and jax.process_index() == 0)
        self._written_epoch: int | None = None

    def run(self) -> Run:
        self._start()
        reports.say(self.bar, self.problem.describe())
        with self.loop.signals, self.bar:
            while self.learner.progress.is_due(self.options.epochs) and not self._epoch():
                pass
        result = self._run_so_far(*self._result())
        if folder := self.folder:
            self._write_model(*self._result())
            folder.write(lambda: folder.plot(result.history))
        return dataclasses.replace(result, test=self._test(result))

    def _start(self) -> None:
        if not (folder := self.folder):
            return self.loop.start()
        monitor = self.loop.monitor if self.options.keep_best else None
        settings = self.options.binding("shared", "run") | {"monitor": monitor and monitor.name}
        folder.claim(identity.identify(settings, {"": self.program}), self.problem, self.options)
        folder.check_shared(number := checkpoints.latest(folder.path / "checkpoints"))
        if not number:
            self.loop.start()
        else:
            arrays, progress = format_1.checkpoint(*checkpoints.restore(folder.path / "checkpoints"), monitor)
            self.learner.progress = Progress(**progress)
            self.loop.start([arrays])
            self._write_model(*self._result())
        folder.record(self.learner.progress.history)

    def _epoch(self) -> bool:
        """Train and report an epoch. Returns whether the callback ends the run."""
        progress, callback = self.learner.progress, self.options.callback
        title = f"epoch {len(progress.history) + 1}/{self.options.epochs}"
        steps = self.loop.feed.steps(self.options.batch_size)
        line = self.bar.add_task(title, total=steps, completed=progress.batches)
        self.loop.epoch(lambda done: self.bar.update(line, advance=done))
        self.bar.remove_task(line)
        if progress.failure:
            raise self._diverged()
        reports.say(self.bar, f"{title}  {reports.describe(progress.history[-1])}")
        stop = callback and callback(self._run_so_far(self.loop.weights()[0], len(progress.history)))
        return bool(gather(isinstance(stop, bool | np.bool_ | jax.Array) and bool(stop)).any())

    def _result(self) -> tuple[Arrays, int]:
        """The weights that the run would end with now, and their epoch."""
        progress = self.learner.progress
        if self.options.keep_best and progress.history:
            return self.loop.best[0], progress.best_epoch
        return self.loop.weights()[0], len(progress.history)

    def _run_so_far(self, weights: Arrays, epoch: int) -> Run:
        history = [dict(row) for row in self.learner.progress.history]
        out = self.folder.path if self.folder else None
        return Run(history, self.program.trained(weights, self.plan), epoch, out=out)

    def _save(self, loop: Loop) -> None:
        progress, folder = self.learner.progress, self.folder
        if progress.failure or folder is None:
            return
        self._write_model(*self._result())  # first, so that no checkpoint is ever without one
        (arrays,) = loop.arrays()
        folder.write(
            lambda: checkpoints.save(folder.path / "checkpoints", arrays, dataclasses.asdict(progress))
        )
        folder.record(progress.history)

    def _write_model(self, weights: Arrays, epoch: int) -> None:
        """Bring `model/` up to an epoch's end; or, in the first, to where it has come."""
        if (folder := self.folder) and (epoch == 0 or epoch != self._written_epoch):
            trained = self.program.trained(weights, self.plan)
            folder.write(lambda: trained.save(folder.path / "model"))
            self._written_epoch = epoch

    def _diverged(self) -> Diverged:
        progress, folder = self.learner.progress, self.folder
        advice = "with a lower learning rate or clipped gradients, after looking for NaN in the data"
        if not progress.history:
            return Diverged(
                f"{progress.failure}. Start again{' in a new folder' if folder else ''}, {advice}."
            )
        place, how = "this error's run.trained", "fit(error.run.trained, ...)"
        if folder:
            self._write_model(self.loop.best[0], progress.best_epoch)
            folder.write(lambda: folder.plot(progress.history))
            place = str(folder.path / "model")
            how = (
                f"--set model.pretrained={folder.path}, or fit(jaxcnn.load({place!r}), ...), in a new folder"
            )
        error = Diverged(
            f"{progress.failure}. The model of epoch {progress.best_epoch} is kept in {place}. "
            f"Start a new run from it, {advice}: {how}."
        )
        error.run = self._run_so_far(self.loop.best[0], progress.best_epoch)
        return error

    def _test(self, run: Run) -> Evaluation | None:
        test = score_on_test(run.trained, self.problem, self.options, self.options.loss)
        if test is not None:
            reports.say(
                self.bar, f"test, with the weights of epoch {run.epoch}  {reports.describe(test.scores)}"
            )
            if self.folder:
                self.folder.record_test({"epoch": run.epoch, **test.scores})
        return test


def score_on_test(trained: Trained, problem: Problem, options: Options, loss: Any) -> Evaluation | None:
    """The scores on any test split. A file there that cannot be read must not cost the model."""
    if problem.test is None:
        return None
    metrics = Metrics.chosen(problem.task, options.metrics, options.monitor)
    settings: Any = {"batch_size": options.batch_size, "loss": loss, "devices": options.devices}
    try:
        return evaluate(trained, problem.test, metrics=[*metrics.names, metrics.own], **settings)
    except (JaxcnnError, OSError) as error:
        if jax.process_count() > 1:  # the other hosts wait for this one, and the model is in its folder
            raise
        logging.getLogger("jaxcnn").warning(
            "The model is trained, but has no test score: %s Then score it with jaxcnn.evaluate.", error
        )
        return None
