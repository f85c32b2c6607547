"""A compiled function that closes over its weights folds and packs them once, and means the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn
from jaxcnn import nn
from tests.compiler.common import calls
from tests.ops.oracle import assert_close

MODEL = nn.Sequential(
    nn.Conv(4, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Conv(32, 1), nn.Conv(32, 3), nn.BatchNorm(),
    nn.ReLU(), nn.DepthwiseConv(3), nn.Conv(16, 3, groups=4), nn.ConvTranspose(8, 2, stride=2),
    nn.GlobalAvgPool(), nn.Dense(3),
)  # fmt: skip
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 24, 24, 3), np.float32)


@pytest.fixture(scope="module")
def weights():
    with jax.default_device(jax.devices("cpu")[0]):
        shapes = jax.eval_shape(MODEL.init, jax.random.key(0), X)
        yield jax.tree.map(lambda t: np.float32(RANDOM.normal(t.ndim == 1, 0.2, t.shape)), shapes)


def forward(weights, x):
    return MODEL.apply(*weights, x)[0]


@pytest.mark.parametrize(("dtype", "last_digit"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2**-7)])
def test_no_weight_is_touched_in_a_call(weights, dtype, last_digit):
    x = X.astype(dtype)
    frozen = jax.jit(lambda x: forward(weights, x))
    assert "pack_ahead" not in calls(frozen, x)
    assert "rsqrt" not in frozen.lower(x).as_text()
    assert "rsqrt" in jax.jit(forward).lower(weights, x).as_text()
    assert_close(np.float32(frozen(x)), np.float32(jax.jit(forward)(weights, x)), last_digit)


def test_transforms_and_other_platforms_get_the_op_itself(weights):
    def gradients(weights, x):
        return jax.vmap(jax.grad(lambda x: forward(weights, x).sum()))(x[:, None])

    assert_close(jax.jit(lambda x: gradients(weights, x))(X), jax.jit(gradients)(weights, X))
    traced = jax.jit(lambda x: forward(weights, x)).trace(X)
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_programs_for_other_sizes_share_the_packed_weights():
    kernel = RANDOM.standard_normal((5, 5, 8, 16), np.float32)
    convolve = jaxcnn.accelerate(lambda x: jaxcnn.ops.conv(x, kernel))
    with jax.default_device(jax.devices("cpu")[0]):
        first, second = (jax.make_jaxpr(convolve)(np.ones((1, n, n, 8), "f")).consts for n in (20, 30))
    assert first[-1].shape != kernel.shape
    assert first[-1] is second[-1]
