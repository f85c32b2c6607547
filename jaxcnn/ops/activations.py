"""The activations that a kernel can apply on the way."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """One of `FUNCTIONS`, or "leaky_relu" with its `slope`.

    Spellings of a rectifier differ in the derivative at its kinks, which black pixels hit exactly: it is 0
    for `jax.nn.relu` and a half for `jnp.maximum(x, 0)`. So `at_zero` and `at_six` say what it is.
    """

    name: str = "identity"
    slope: float = 0.0
    at_zero: float = 0.0
    at_six: float = 0.0

    def __call__(self, x: Array) -> Array:
        y = jnp.where(x > 0, x, self.slope * x) if self.name == "leaky_relu" else FUNCTIONS[self.name](x)
        for kink, derivative in (0, self.at_zero), (6, self.at_six):
            if derivative:
                y = jnp.where(x == kink, kink + derivative * (x - kink), y)
        return y

    @property
    def commutes_with_max(self) -> bool:
        """Whether pooling first gives the same maxima and the same gradient."""
        if self.name in ("relu", "relu6"):  # or a cell at a kink could tie with one that has no gradient
            return not (self.at_zero or self.at_six)
        return self.name in ("identity", "sigmoid", "tanh") or self.slope > 0


IDENTITY = Activation()
