"""A network with every kind of layer, in each library's own spelling, fuses as it does in `nn`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxcnn
from benchmarks import libraries
from jaxcnn import nn
from jaxcnn.models.families.unet import Skip
from tests.compiler.common import assert_gradients_close, steps
from tests.ops.oracle import assert_close, normal, quick_jit, with_gradients

KEY = jax.random.key(0)
X = jnp.asarray(*normal((3, 8, 16, 3)))
BODY = nn.Conv(4, 1, use_bias=False), nn.BatchNorm(), nn.ReLU6(), nn.Conv(4, 3, groups=4), nn.BatchNorm()
MODEL = nn.Sequential(
    *(nn.Conv(4, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Residual(nn.Sequential(*BODY)), nn.ReLU()),
    Skip(
        nn.Sequential(nn.Conv(4, 1, stride=2), nn.GroupNorm(2), nn.SiLU(), nn.ConvTranspose(4, 2, stride=2))
    ),
    *(
        nn.Conv(6, 1),
        nn.LayerNorm(),
        nn.Upsample(),
        nn.Conv(5, 3),
        nn.GELU(),
        nn.GlobalAvgPool(),
        nn.Dense(3),
    ),
)


def check_library(name):
    init, apply = libraries.translate(name, MODEL, X)
    params, state = init(KEY) if name == "Keras" else quick_jit(init)(KEY)
    ours = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), jax.eval_shape(MODEL.init, KEY, X))
    for train in False, True:
        passes, on_xla = steps(apply, params, state, X, KEY, train)
        assert on_xla == ["reduce_sum"]  # the global pool
        assert len(passes) == len(steps(functools.partial(MODEL.apply, train=train), *ours, X)[0])
    check_results(apply, params, state, X, precise=name != "Keras")


def check_results(apply, params, state, x, tolerance=1e-4, precise=False):
    """Against the library on XLA, in float64 if it can, since in float32 XLA rounds more than the kernels."""
    leaves, structure = jax.tree.flatten(params)
    noise = normal(*(leaf.shape for leaf in leaves))  # so that no bias is zero, and no scale zero or one
    params = jax.tree.unflatten(structure, [leaf + 0.02 * n for leaf, n in zip(leaves, noise, strict=True)])

    def results(apply):
        def run(params, state, x):
            _, gradients = with_gradients(lambda params: apply(params, state, x, KEY, True)[0])(params)
            return apply(params, state, x, KEY, True), apply(params, state, x, KEY, False)[0], gradients

        return quick_jit(run)

    def widened(leaf):
        return np.float64(leaf) if leaf.dtype == np.float32 else int(leaf)

    args = params, state, x
    got = results(jaxcnn.accelerate(apply))(*args)
    with jax.enable_x64(precise):
        expected = jax.device_get(results(apply)(*(jax.tree.map(widened, args) if precise else args)))
    assert_close(got[:2], expected[:2], tolerance)
    assert_gradients_close(got[2], expected[2], tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Flax", "Equinox"])
def test_library(name):
    check_library(name)


@pytest.mark.thorough
def test_flax_in_bfloat16_needs_no_conversion_between_its_layers():
    def network(module, x):
        x = linen.Conv(8, (3, 3), dtype=x.dtype)(x)
        x = linen.Conv(8, (3, 3), dtype=x.dtype)(linen.relu(linen.BatchNorm(False, dtype=x.dtype)(x)))
        return linen.LayerNorm(dtype=x.dtype)(x)

    model, x = (
        type("Network", (linen.Module,), {"__call__": linen.compact(network)})(),
        X.astype(jnp.bfloat16),
    )
    variables = quick_jit(model.init)(KEY, x)

    def apply(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])

    passes, on_xla = steps(apply, variables, x)
    assert (len(passes), on_xla) == (3, [])
    assert_close(quick_jit(jaxcnn.accelerate(apply))(variables, x), quick_jit(apply)(variables, X), 2**-5)
