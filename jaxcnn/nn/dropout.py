"""Layers that are random in training."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.checks import check_range, is_off
from jaxcnn.errors import JaxcnnError
from jaxcnn.nn.layer import Layer, Tree
from jaxcnn.window import Shape


@dataclasses.dataclass(frozen=True)
class Dropout(Layer):
    """In training, zero each value with probability `rate` and scale the rest to keep the mean."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        check_range("rate", self.rate, 0, 1)

    def mask_shape(self, shape: Shape) -> Shape:
        """The shape of the independent draws."""
        return shape

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        if not train or is_off(self.rate):
            return x, state
        if key is None:
            raise JaxcnnError(f"{type(self).__name__} is random in training. Pass key=jax.random.key(...).")
        arrays, structure = jax.tree.flatten(x)
        keys = [key] if len(arrays) == 1 else list(jax.random.split(key, len(arrays)))
        return jax.tree.unflatten(structure, map(self._drop, arrays, keys, strict=True)), state

    def _drop(self, x: Array, key: Array) -> Array:
        keep = 1 - jnp.asarray(self.rate, jnp.float32)
        scaled = (x / jnp.where(keep > 0, keep, 1)).astype(jnp.result_type(x, float))
        return jnp.where(_uniform(key, self.mask_shape(x.shape)) < keep, scaled, 0)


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
