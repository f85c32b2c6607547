"""The training step, and the loop, metrics and checkpoints around it."""

from jaxcnn.data.losses import binary_cross_entropy, cross_entropy, dice_loss, squared_error
from jaxcnn.training.evaluation import evaluate
from jaxcnn.training.fitting import Diverged, Run, fit
from jaxcnn.training.holdout import held_out, unseen
from jaxcnn.training.optimisers import kernels, make_optimizer, make_schedule, scale_by_path
from jaxcnn.training.options import Options
from jaxcnn.training.ranges import LogUniform, Uniform
from jaxcnn.training.scoring import Evaluation
from jaxcnn.training.step import Trainer, TrainState

__all__ = [
    "Diverged",
    "Evaluation",
    "LogUniform",
    "Options",
    "Run",
    "TrainState",
    "Trainer",
    "Uniform",
    "binary_cross_entropy",
    "cross_entropy",
    "dice_loss",
    "evaluate",
    "fit",
    "held_out",
    "kernels",
    "make_optimizer",
    "make_schedule",
    "scale_by_path",
    "squared_error",
    "unseen",
]
