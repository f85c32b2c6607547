"""A functional CNN toolkit on JAX and optax."""

from jaxcnn import nn, ops
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.ops.primitive import backend

__all__ = ["JaxcnnError", "ShapeError", "backend", "nn", "ops"]
