"""Hyperparameter sweeps: what to try, which members share a program, halving, and the results."""

from jaxcnn.sweeps.members import Member
from jaxcnn.sweeps.results import Ensemble, Sweep
from jaxcnn.sweeps.running import sweep
from jaxcnn.training import LogUniform, Uniform

__all__ = ["Ensemble", "LogUniform", "Member", "Sweep", "Uniform", "sweep"]
