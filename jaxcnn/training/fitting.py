"""`fit`: from a model and data to a trained model."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxcnn import nn
from jaxcnn.checks import check_count, check_range
from jaxcnn.data import Augmentation
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.training import identity, paths, reports
from jaxcnn.training.devices import Devices, gather, make_mesh
from jaxcnn.training.evaluation import Evaluation, Scorer, default_loss
from jaxcnn.training.feeds import Feed
from jaxcnn.training.folder import RunFolder
from jaxcnn.training.loop import Loop
from jaxcnn.training.losses import Loss
from jaxcnn.training.reports import Row
from jaxcnn.training.step import Trainer, TrainState, Weights
from jaxcnn.training.task import Task, make_task
from jaxcnn.training.trainers import Augment, make_trainer, metric_to_monitor


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What `fit` returns.

    Attributes:
        history: a row per epoch: `epoch`, `train_loss`, `val_loss`, `val_accuracy` and `seconds`.
        trained: the model, with the weights that it had after `epoch`.
        test: its scores on the test split, if the data has one and the run has ended.
    """

    history: list[Row] = dataclasses.field(repr=False)
    trained: Trained = dataclasses.field(repr=False)
    epoch: int
    test: Evaluation | None = None
    out: Path | None = None


def fit(
    model: nn.Layer | Trained,
    data: Any,
    optimizer: optax.GradientTransformation | Callable[[int], optax.GradientTransformation],
    *,
    epochs: int = 1,
    batch_size: int = 128,
    seed: int = 0,
    validation: Any = None,
    loss: Loss | None = None,
    label_smoothing: float = 0.0,
    augment: Augmentation | Augment | None = None,
    freeze: paths.Patterns = (),
    freeze_statistics: bool = False,
    average: float | None = None,
    dtype: DTypeLike = "float32",
    keep_best: bool = False,
    patience: int | None = None,
    monitor: str | None = None,
    callback: Callable[[Run], object] | None = None,
    devices: Devices = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_minutes: float = 5.0,
    tensorboard: bool = False,
    config: str | None = None,
    verbose: bool = True,
) -> Run:
    """Train a model from scratch, or a `Trained` one further. See `Trainer` for `freeze` to `dtype`.

    Args:
        data: a `Dataset`, arrays `(x, y)`, or a re-iterable of batches `(x, y)`, which sets its own size.
        optimizer: any of optax's, or a function from the number of steps in the run to one.
        validation: for arrays, the fraction to hold out (0.1) or a pair `(x, y)`; for batches, a pair or
            other batches.
        loss: by default cross-entropy for integer labels, and the squared error for float targets.
        augment: a function `(key, x, y) -> (x, y)` for training batches, before they are normalised.
        keep_best: return the weights of the epoch with the best `monitor`, not those of the last.
        patience: stop after this many epochs without a better `monitor`, and keep the best.
        monitor: "val_accuracy", the default where there are classes, or "val_loss".
        callback: called with the run so far after each epoch. Returning True ends the run.
        devices: the devices to spread each batch over, or their number. By default all.
        out: the folder for checkpoints, metrics, curves and the model. Without it nothing is written.
        resume: continue the run in `out`, or start it if there is none.
        checkpoint_minutes: the time between checkpoints within an epoch.
        config: text to keep as the run's `config.toml`.
    """
    for name, count in {"epochs": epochs, "batch_size": batch_size, "patience": patience}.items():
        if count is not None or name != "patience":
            check_count(name, count)
    check_range("seed", seed, 0, 2**32 - 1)
    check_range("checkpoint_minutes", checkpoint_minutes, 0, math.inf)
    if out is None and (resume or tensorboard):
        raise JaxcnnError("resume and tensorboard need the run's folder. Pass out=.")
    task, mesh = make_task(model, data, validation), make_mesh(devices)
    feed = Feed(task.train, mesh, batch_size, seed)
    trainer, start = make_trainer(
        model,
        optimizer,
        task,
        feed.steps and feed.steps * epochs,
        loss=loss,
        label_smoothing=label_smoothing,
        augment=augment,
        freeze=freeze,
        freeze_statistics=freeze_statistics,
        average=average,
        dtype=dtype,
    )
    scorer = Scorer(trainer.model, task.preprocessing, task.classes, loss or default_loss(task.classes), mesh)
    held_out = task.validation
    loop = Loop(
        trainer,
        _initial_state(trainer, task, seed, start, mesh),
        feed,
        None if held_out is None else lambda weights: scorer(weights, held_out, batch_size),
        metric_to_monitor(task, monitor) if keep_best or patience else None,
        None if out is None else RunFolder(out),
        60 * checkpoint_minutes,
    )

    def run_so_far(weights: Weights, epoch: int) -> Run:
        params, state = jax.device_put(weights)
        trained = Trained(trainer.model, params, state, task.classes, task.preprocessing)
        history = [dict(row) for row in loop.position.history]
        return Run(history, trained, epoch, out=loop.folder.path if loop.folder else None)

    bar = reports.progress_bar(verbose and jax.process_index() == 0)
    with loop.folder or contextlib.nullcontext():
        if loop.folder:
            settings: Row = {"epochs": epochs, "batch_size": batch_size, "seed": seed, "patience": patience}
            settings |= {"monitor": loop.monitor, "the starting weights": start and identity.digest_of(start)}
            run = identity.identify(trainer, loop.state, task.example, settings | task.fingerprint())
            loop.folder.claim(run, resume=resume, config=config, tensorboard=tensorboard)
            loop.restore()
        with loop.catching_signals(), bar:
            while (done := len(loop.position.history)) < min(
                epochs, loop.best_epoch() + (patience or epochs)
            ):
                reports.show_epoch(bar, f"epoch {done + 1}/{epochs}", feed.steps, loop.epoch)
                stop = callback and callback(run_so_far(loop.weights(), done + 1))
                if gather(isinstance(stop, bool | np.bool_ | Array) and bool(stop)).any():
                    break
        weights = loop.best or loop.weights()
        result = run_so_far(weights, loop.best_epoch())
        if loop.folder:
            loop.folder.finish(result.history, result.trained)
        if task.test is not None:
            test = scorer(weights, task.test, batch_size)
            bar.console.print(
                f"test, with the weights of epoch {result.epoch}  {reports.describe(test.scores)}"
            )
            if loop.folder:
                loop.folder.record_test({"epoch": result.epoch, **test.scores})
            result = dataclasses.replace(result, test=test)
    return result


def _initial_state(trainer: Trainer, task: Task, seed: int, start: Weights | None, mesh: Mesh) -> TrainState:
    def init(seed: Array, start: Weights | None) -> TrainState:
        return trainer.init(jax.random.key(seed), (2, *task.preprocessing.shape), start)

    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.jit(init, out_shardings=everywhere)(np.uint32(seed), jax.device_get(start))
