"""How weights start."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import variance_scaling

from jaxcnn.errors import unknown
from jaxcnn.ops import filters
from jaxcnn.window import Shape

Initialiser = Callable[[Array, Shape], Array]


def _fixed(name: str) -> Initialiser:
    return lambda key, shape: jnp.asarray(filters.kernel(name, shape))


INITIALISERS: dict[str, Initialiser] = {
    "he_normal": variance_scaling(2.0, "fan_in", "normal"),
    "he_uniform": variance_scaling(2.0, "fan_in", "uniform"),
    "lecun_normal": variance_scaling(1.0, "fan_in", "normal"),
    "lecun_uniform": variance_scaling(1.0, "fan_in", "uniform"),
    "glorot_uniform": variance_scaling(1.0, "fan_avg", "uniform"),
    "orthogonal": jax.nn.initializers.orthogonal(),
    "zeros": jax.nn.initializers.zeros,
    **{name: _fixed(name) for name in filters.NAMES},
}


def initialiser(choice: str | Initialiser) -> Initialiser:
    """A function `(key, shape) -> array`, from itself or its name."""
    if callable(choice):
        return choice
    if choice not in INITIALISERS:
        raise unknown("initialiser", choice, INITIALISERS)
    return INITIALISERS[choice]


def initialise(choice: str | Initialiser, key: Array, shape: Shape) -> Array:
    """Float32 weights."""
    return jnp.asarray(initialiser(choice)(key, shape), jnp.float32)
