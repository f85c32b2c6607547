"""Layers that read a sequence step by step."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn import ops
from jaxcnn.checks import check_count
from jaxcnn.nn.initialisers import initialise
from jaxcnn.nn.layer import Example, Layer, Tree, require, single
from jaxcnn.ops.operands import floating


@dataclasses.dataclass(frozen=True)
class LSTM(Layer):
    """`(batch, time, channels)` to the last output, `(batch, features)`; see `ops.lstm`.

    With `return_sequences` it gives every step's output, `(batch, time, features)`.
    """

    features: int
    _: dataclasses.KW_ONLY
    return_sequences: bool = False
    reverse: bool = False

    def __post_init__(self) -> None:
        check_count("features", self.features)

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        first, second = jax.random.split(key)
        gates = 4 * self.features
        return {
            "kernel": initialise("glorot_uniform", first, (single(x).shape[-1], gates)),
            "recurrent_kernel": initialise("orthogonal", second, (self.features, gates)),
            # The forget gate starts open, so that early steps get a gradient.
            "bias": jnp.repeat(jnp.array([0, 1, 0, 0], jnp.float32), self.features),
        }, {}

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        (x,) = floating(single(x))
        weights = [jnp.asarray(w, x.dtype) for w in require(params, "kernel", "recurrent_kernel", "bias")]
        outputs, (last, _) = ops.lstm(x, *weights, reverse=self.reverse)
        return outputs if self.return_sequences else last.astype(x.dtype), state
