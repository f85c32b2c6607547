"""Layers that are random in training."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.checks import check_range, is_off
from jaxcnn.errors import JaxcnnError
from jaxcnn.nn.layer import BuiltIn, Tree
from jaxcnn.ops.fusion import Chain
from jaxcnn.window import Shape


@dataclasses.dataclass(frozen=True)
class Dropout(BuiltIn):
    """In training, zero each value with probability `rate` and scale the rest to keep the mean."""

    rate: float = 0.5
    random = True

    def __post_init__(self) -> None:
        check_range("rate", self.rate, 0, 1)

    def mask_shape(self, shape: Shape) -> Shape:
        """The shape of the independent draws."""
        return shape

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        if not train or is_off(self.rate):
            return x, state
        if key is None:
            raise JaxcnnError(f"{type(self).__name__} is random in training. Pass key=jax.random.key(...).")
        value = x.value()
        keep = 1 - jnp.asarray(self.rate, jnp.float32)
        kept = _uniform(key, self.mask_shape(value.shape)) < keep
        scaled = (value / jnp.where(keep > 0, keep, 1)).astype(jnp.result_type(value, float))
        return Chain(jnp.where(kept, scaled, 0)), state


@dataclasses.dataclass(frozen=True)
class StochasticDepth(Dropout):
    """`Dropout` of whole examples. At the end of a residual body it skips the block. Huang et al., 2016."""

    rate: float = 0.1

    def mask_shape(self, shape: Shape) -> Shape:
        return shape[0], *[1] * (len(shape) - 1)


def _uniform(key: Array, shape: Shape) -> Array:
    """Draws from [0, 1), as a keyed hash of each cell's index.

    On the CPU `jax.random` makes a dozen passes over memory; XLA fuses this into the one that uses it.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits ^= word
        for shift, odd in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):  # MurmurHash3's finaliser
            bits = (bits ^ bits >> shift) * jnp.uint32(odd)
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
