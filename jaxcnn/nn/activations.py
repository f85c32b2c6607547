"""Activations."""

import dataclasses
from typing import TypeGuard

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.nn.combinators import Sequential
from jaxcnn.nn.layer import BuiltIn, Layer, Tree
from jaxcnn.ops.fusion import Chain


@dataclasses.dataclass(frozen=True)
class _Fused(BuiltIn):
    """An activation that the layer before it applies on the way."""

    name = "identity"

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        return x.activate(self.name), state


@dataclasses.dataclass(frozen=True)
class Identity(BuiltIn):
    """The input, unchanged: a stand-in for a layer that is left out."""

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        return x, state


class ReLU(_Fused):
    """`max(x, 0)`."""

    name = "relu"


class ReLU6(_Fused):
    """`min(max(x, 0), 6)`."""

    name = "relu6"


class SiLU(_Fused):
    """`x * sigmoid(x)`, also called swish."""

    name = "silu"


class HardSwish(_Fused):
    """`x * relu6(x + 3) / 6`."""

    name = "hard_swish"


class GELU(_Fused):
    """`x * P(N(0, 1) < x)`, in its exact form."""

    name = "gelu"


@dataclasses.dataclass(frozen=True)
class LeakyReLU(BuiltIn):
    """`x` where it is positive, `slope * x` elsewhere."""

    slope: float = 0.01

    def compute(self, params: Tree, x: Array) -> Array:
        return jnp.where(x > 0, x, (self.slope * x).astype(jnp.result_type(x, float)))


@dataclasses.dataclass(frozen=True)
class ELU(BuiltIn):
    """`x` where it is positive, `exp(x) - 1` elsewhere."""

    def compute(self, params: Tree, x: Array) -> Array:
        return jax.nn.elu(x)


@dataclasses.dataclass(frozen=True)
class Sigmoid(BuiltIn):
    """`1 / (1 + exp(-x))`."""

    def compute(self, params: Tree, x: Array) -> Array:
        return jax.nn.sigmoid(x)


@dataclasses.dataclass(frozen=True)
class HardSigmoid(BuiltIn):
    """`relu6(x + 3) / 6`."""

    def compute(self, params: Tree, x: Array) -> Array:
        return jax.nn.hard_sigmoid(x)


@dataclasses.dataclass(frozen=True)
class Tanh(BuiltIn):
    """The hyperbolic tangent."""

    def compute(self, params: Tree, x: Array) -> Array:
        return jnp.tanh(x)


@dataclasses.dataclass(frozen=True)
class Softmax(BuiltIn):
    """Probabilities along the last axis. Leave it out of a model to train: the losses take logits."""

    def compute(self, params: Tree, x: Array) -> Array:
        return jax.nn.softmax(x)


def gives_probabilities(model: Layer) -> TypeGuard[Sequential]:
    """Whether a model ends in a `Softmax`."""
    return isinstance(model, Sequential) and isinstance(model[-1], Softmax)
