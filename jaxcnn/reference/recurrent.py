"""The long short-term memory, as a plain loop."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def lstm(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike,
    *,
    initial: tuple[Array, Array] | None = None,
    reverse: bool = False,
) -> tuple[Array, tuple[Array, Array]]:
    """At each step, three gates decide what the cell forgets, what it stores and what it shows."""
    x, bias = jnp.asarray(x), jnp.asarray(bias)
    batch, steps, _ = x.shape
    zeros = jnp.zeros((batch, len(bias) // 4), bias.dtype)
    hidden, cell = initial or (zeros, zeros)
    outputs = {}
    for t in reversed(range(steps)) if reverse else range(steps):
        gates = jnp.dot(x[:, t], kernel) + jnp.dot(hidden, recurrent_kernel) + bias[None]
        store, keep, candidate, show = jnp.split(gates, 4, axis=1)
        cell = _sigmoid(keep) * cell + _sigmoid(store) * jnp.tanh(candidate)
        hidden = outputs[t] = _sigmoid(show) * jnp.tanh(cell)
    return jnp.stack([outputs[t] for t in range(steps)], axis=1), (hidden, cell)


def _sigmoid(x: Array) -> Array:
    return (1 + jnp.tanh(x / 2)) / 2  # 1 / (1 + exp(-x)), without its overflow
