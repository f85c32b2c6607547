"""A functional CNN toolkit on JAX and optax."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcnn import nn, ops
from jaxcnn.compiler import accelerate, explain
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.ops.primitive import backend

if TYPE_CHECKING:
    from jaxcnn import analysis, data, models, reference, sweeps, training
    from jaxcnn.analysis import summary
    from jaxcnn.models import load, pretrained
    from jaxcnn.sweeps import sweep
    from jaxcnn.training import evaluate, fit

__all__ = [
    "JaxcnnError",
    "ShapeError",
    "accelerate",
    "analysis",
    "backend",
    "data",
    "evaluate",
    "explain",
    "fit",
    "load",
    "models",
    "nn",
    "ops",
    "pretrained",
    "reference",
    "summary",
    "sweep",
    "sweeps",
    "training",
]

_HOMES = {"load": "models", "pretrained": "models", "summary": "analysis"}
_HOMES |= {"evaluate": "training", "fit": "training", "sweep": "sweeps"}


def __getattr__(name: str) -> Any:
    # The upper layers load on first use, which keeps `import jaxcnn` quick.
    if name not in __all__:
        raise AttributeError(f"module 'jaxcnn' has no attribute {name!r}")
    module = importlib.import_module(f"jaxcnn.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
