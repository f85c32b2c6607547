"""Hyperparameter sweeps: many members, trained as one vmapped program."""

from jaxcnn.training.sweeps.members import Member
from jaxcnn.training.sweeps.results import Ensemble, Sweep
from jaxcnn.training.sweeps.running import sweep
from jaxcnn.training.sweeps.space import LogUniform, Uniform

__all__ = ["Ensemble", "LogUniform", "Member", "Sweep", "Uniform", "sweep"]
