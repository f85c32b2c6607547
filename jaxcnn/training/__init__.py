"""The training step, and the loop, evaluation and checkpoints around it."""

from jaxcnn.training.evaluation import Evaluation, evaluate
from jaxcnn.training.fitting import Run, fit
from jaxcnn.training.loop import Diverged
from jaxcnn.training.losses import cross_entropy, squared_error
from jaxcnn.training.optimisers import kernels, make_optimizer, make_schedule, scale_by_path
from jaxcnn.training.step import Trainer, TrainState
from jaxcnn.training.sweeps import LogUniform, Sweep, Uniform, sweep

__all__ = [
    "Diverged",
    "Evaluation",
    "LogUniform",
    "Run",
    "Sweep",
    "TrainState",
    "Trainer",
    "Uniform",
    "cross_entropy",
    "evaluate",
    "fit",
    "kernels",
    "make_optimizer",
    "make_schedule",
    "scale_by_path",
    "squared_error",
    "sweep",
]
