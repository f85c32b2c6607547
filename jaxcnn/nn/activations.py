"""Activations."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.nn.layer import Weightless

_relu, _relu6 = jax.jit(jax.nn.relu), jax.jit(jax.nn.relu6)  # traced and recognised once for each shape


@dataclasses.dataclass(frozen=True)
class Identity(Weightless):
    """The input, unchanged: a stand-in for a layer that is left out."""

    def __call__(self, x: Array) -> Array:
        return x


@dataclasses.dataclass(frozen=True)
class ReLU(Weightless):
    """`max(x, 0)`."""

    def __call__(self, x: Array) -> Array:
        return _relu(x)


@dataclasses.dataclass(frozen=True)
class ReLU6(Weightless):
    """`min(max(x, 0), 6)`."""

    def __call__(self, x: Array) -> Array:
        return _relu6(x)


@dataclasses.dataclass(frozen=True)
class SiLU(Weightless):
    """`x * sigmoid(x)`, also called swish."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.silu(x)


@dataclasses.dataclass(frozen=True)
class HardSwish(Weightless):
    """`x * relu6(x + 3) / 6`."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.hard_swish(x)


@dataclasses.dataclass(frozen=True)
class GELU(Weightless):
    """`x * P(N(0, 1) < x)`, in its exact form."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)


@dataclasses.dataclass(frozen=True)
class LeakyReLU(Weightless):
    """`x` where it is positive, `slope * x` elsewhere."""

    slope: float = 0.01

    def __call__(self, x: Array) -> Array:
        return jnp.where(x > 0, x, (self.slope * x).astype(jnp.result_type(x, float)))


@dataclasses.dataclass(frozen=True)
class ELU(Weightless):
    """`x` where it is positive, `exp(x) - 1` elsewhere."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.elu(x)


@dataclasses.dataclass(frozen=True)
class Sigmoid(Weightless):
    """`1 / (1 + exp(-x))`."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)


@dataclasses.dataclass(frozen=True)
class HardSigmoid(Weightless):
    """`relu6(x + 3) / 6`."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.hard_sigmoid(x)


@dataclasses.dataclass(frozen=True)
class Tanh(Weightless):
    """The hyperbolic tangent."""

    def __call__(self, x: Array) -> Array:
        return jnp.tanh(x)


@dataclasses.dataclass(frozen=True)
class Softmax(Weightless):
    """Probabilities along the last axis. Leave it out of a model to train: the losses take logits."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.softmax(x)
