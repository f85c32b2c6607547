"""Random programs, in which any value may have several readers, against the function itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax

from jaxcnn import ops
from tests.compiler.common import check
from tests.ops.oracle import normal

CHANNELS, SIDE = 4, 4


class Layout:
    """Steps on `(2, 4, 4, 4)` arrays. All sides are equal, so that a mixed-up axis gives a wrong value."""

    def __init__(self, letters):
        self.letters = letters
        self.batch, self.channels, *self.space = map(letters.index, "NCHW")

    def vector(self, w, x):
        return lax.broadcast_in_dim(
            w[0, 0, 0], [n if a == self.channels else 1 for a, n in enumerate(x.shape)], [self.channels]
        )

    def conv(self, x, w, groups=1):
        return lax.conv_general_dilated(
            x, w / 3, (1, 1), "SAME", None, None, (self.letters, "HWIO", self.letters), groups
        )

    def pool(self, x, initial, operation, stride):
        window, strides = ([n if a in self.space else 1 for a in range(4)] for n in (2, stride))
        return lax.reduce_window(x, initial, operation, window, strides, "SAME")

    def repeated(self, x):
        return x.repeat(2, self.space[0]).repeat(2, self.space[1])

    def norm(self, x, *axes):
        centred = x - x.mean(axes, keepdims=True)
        return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 0.1)

    def ours(self, function, x):
        order = self.batch, *self.space, self.channels
        return function(x.transpose(order)).transpose(np.argsort(order))


STEPS = {
    "conv": lambda s, x, y, w: s.conv(x, w),
    "expand": lambda s, x, y, w: s.conv(x, w[:1, :1]),
    "depthwise": lambda s, x, y, w: s.conv(x, w[:, :, :1], CHANNELS),
    "joined": lambda s, x, y, w: s.conv(
        jnp.concatenate([x, y], s.channels), w[:2].reshape(1, 3, -1, CHANNELS)
    ),
    "dense": lambda s, x, y, w: s.ours(lambda x: x @ w[0, 0] / 2, x),
    "bias": lambda s, x, y, w: x + s.vector(w, x),
    "scale": lambda s, x, y, w: s.vector(w, x) * x,
    "negate": lambda s, x, y, w: (s.vector(w, x) - x) / 2,
    "gate": lambda s, x, y, w: x * jax.nn.sigmoid(y.mean(s.space, keepdims=True)),
    "add": lambda s, x, y, w: x + y,
    "multiply": lambda s, x, y, w: x * jnp.tanh(y),
    "batch norm": lambda s, x, y, w: s.norm(x, s.batch, *s.space),
    "instance norm": lambda s, x, y, w: s.norm(x, *s.space),
    "layer norm": lambda s, x, y, w: s.norm(x, s.channels),
    "our batch norm": lambda s, x, y, w: s.ours(lambda x: ops.batch_norm(x, *w[0, 0, :2], eps=0.1), x),
    "our group norm": lambda s, x, y, w: s.ours(
        lambda x: ops.group_norm(x, *w[0, 0, :2], groups=2, eps=0.1), x
    ),
    "our stored norm": lambda s, x, y, w: s.ours(
        lambda x: ops.batch_norm(x, *w[0, 0, :3], 1 + w[0, 0, 3] ** 2), x
    ),
    "relu": lambda s, x, y, w: jax.nn.relu(x),
    "leaky": lambda s, x, y, w: jax.nn.leaky_relu(x, 0.1),
    "gelu": lambda s, x, y, w: jax.nn.gelu(x),
    "softplus": lambda s, x, y, w: jax.nn.softplus(x),
    "stop": lambda s, x, y, w: x + lax.stop_gradient(y),
    "max pool": lambda s, x, y, w: s.pool(x, -np.inf, lax.max, 1),
    "down and up": lambda s, x, y, w: s.repeated(s.pool(x, 0.0, lax.add, 2) / 4),
    "swap": lambda s, x, y, w: x.swapaxes(s.channels, s.space[0]),
    "shuffle": lambda s, x, y, w: x.reshape(2, -1, 2, 2).swapaxes(2, 3).reshape(x.shape),
    "flip": lambda s, x, y, w: jnp.flip(x, s.space[1]),
}
COMMON = ["conv", "bias", "relu", "batch norm", "add"]
BACK = st.sampled_from([1, 1, 1, 1, 2, 3])  # mostly a chain, which is what fuses
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(COMMON * 3 + list(STEPS)), BACK, st.integers(1, 4)), min_size=6, max_size=10
)


@pytest.mark.thorough
@settings(max_examples=2 * settings.default.max_examples, phases=[Phase.generate])  # shrinking takes minutes
@given(st.sampled_from(["NHWC", "NCHW", "HCWN"]), PROGRAMS, st.integers(2, 6))
def test_values_and_each_gradient(letters, program, also):
    layout = Layout(letters)

    def function(x, weights):
        values = [layout.conv(x, weights[-1])]
        for (name, first, second), w in zip(program, weights, strict=False):
            values.append(
                STEPS[name](layout, values[-min(first, len(values))], values[-min(second, len(values))], w)
            )
        return values[-1], values[-also].sum(layout.space) + 1  # a norm's sum alone has no scale

    shape = [2 if letter == "N" else SIDE for letter in letters]
    x, *weights = normal(shape, *[(3, 3, CHANNELS, CHANNELS)] * (len(program) + 1))
    check(function, x, weights, tolerance=5e-5)
