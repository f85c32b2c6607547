"""A network with every kind of layer, in each library's own spelling, fuses as it does in `nn`."""

import functools

import jax
import jax.numpy as jnp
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
    check_results(apply, params, state, X)


def check_results(apply, params, state, x, tolerance=1e-4):
    """Against the library on XLA in float32, whose own rounding the tolerance must allow for."""
    leaves, structure = jax.tree.flatten(params)
    noise = normal(*(leaf.shape for leaf in leaves))  # so that no bias is zero, and no scale zero or one
    params = jax.tree.unflatten(structure, [leaf + 0.02 * n for leaf, n in zip(leaves, noise, strict=True)])

    def results(apply):
        def run(params):
            _, gradients = with_gradients(lambda params: apply(params, state, x, KEY, True)[0])(params)
            return apply(params, state, x, KEY, True), apply(params, state, x, KEY, False)[0], gradients

        return quick_jit(run)(params)

    got, expected = results(jaxcnn.accelerate(apply)), results(apply)
    assert_close(got[:2], expected[:2], tolerance)
    assert_gradients_close(got[2], expected[2], tolerance)


@pytest.mark.parametrize("name", ["Flax", "Equinox"])
def test_library(name):
    check_library(name)


def test_flax_in_bfloat16_needs_no_conversion_between_its_layers():
    def network(module, x):
        x = linen.Conv(8, (3, 3), dtype=x.dtype)(x)
        x = linen.Conv(8, (3, 3), dtype=x.dtype)(linen.relu(linen.BatchNorm(False, dtype=x.dtype)(x)))
        return linen.LayerNorm(dtype=x.dtype)(x)

    model, x = type("Network", (linen.Module,), {"__call__": linen.compact(network)})(), X.astype(jnp.bfloat16)
    variables = quick_jit(model.init)(KEY, x)

    def apply(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])[0]

    assert steps(apply, variables, x) == steps(apply, variables, X)
    assert_close(quick_jit(jaxcnn.accelerate(apply))(variables, x), quick_jit(apply)(variables, X), 2**-5)
