"""The long short-term memory."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.errors import ShapeError
from jaxcnn.ops.operands import check_channels, floating, precise

Memory = tuple[Array, Array]


def lstm(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike,
    *,
    initial: Memory | None = None,
    reverse: bool = False,
) -> tuple[Array, Memory]:
    """Run an LSTM along a sequence. Return every step's `h`, and the last `(h, c)`.

        i, f, g, o = split(x[t] @ kernel + h @ recurrent_kernel + bias)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    Hochreiter and Schmidhuber, "Long Short-Term Memory", 1997. The gates are in PyTorch's order.

    Args:
        x: `(batch, time, in)`.
        kernel: `(in, 4 * features)`.
        recurrent_kernel: `(features, 4 * features)`.
        bias: `(4 * features,)`.
        initial: `(h, c)`, each `(batch, features)`; zeros by default. Both are kept in float32 or better.
        reverse: read from the last step to the first. The outputs stay in the order of `x`.
    """
    x, kernel, recurrent, bias = floating(x, kernel, recurrent_kernel, bias)
    features = bias.size // 4
    _check_shapes(x, kernel, recurrent, bias, initial)
    inputs = precise(x @ kernel) + bias[None, None]

    def step(memory: Memory, gates: Array) -> tuple[Memory, Array]:
        h, c = memory
        i, f, g, o = jnp.split(gates + h.astype(x.dtype) @ recurrent, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h.astype(x.dtype)

    # Made like what a step returns, so that it is laid out over devices alike.
    zeros = jnp.zeros_like(inputs[..., :features].sum(1) + recurrent[:1, :features])
    h, c = (zeros + jnp.asarray(value, zeros.dtype) for value in initial or (0, 0))
    memory, outputs = lax.scan(step, (h, c), inputs.swapaxes(0, 1), reverse=reverse)
    return outputs.swapaxes(0, 1), memory


def _check_shapes(x: Array, kernel: Array, recurrent: Array, bias: Array, initial: Memory | None) -> None:
    if x.ndim != 3:
        raise ShapeError(f"got shape {x.shape} but needs (batch, time, channels).")
    features = bias.size // 4
    shapes = kernel.shape, recurrent.shape, bias.shape
    if shapes != ((*kernel.shape[:1], 4 * features), (features, 4 * features), (4 * features,)):
        raise ShapeError(
            f"got weights of shapes {shapes} but needs (in, 4 * features), (features, 4 * features) "
            "and (4 * features,)."
        )
    check_channels(x.shape, kernel.shape[0])
    if initial is not None and (got := [*map(jnp.shape, initial)]) != [(x.shape[0], features)] * 2:
        raise ShapeError(f"got initial shapes {got} but needs (h, c), each {(x.shape[0], features)}.")
