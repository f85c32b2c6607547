"""Neighbouring layers run fused. In any order they must equal the reference, applied a step at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn
from jaxcnn import nn, reference
from tests.compiler.common import assert_gradients_close
from tests.ops.oracle import BACKENDS, assert_close, in_float64, normal, quick_jit, with_gradients

(X,) = normal((2, 4, 5, 3))
CONV, NORM, POOL = nn.Conv(3, 3), nn.BatchNorm(), nn.MaxPool(2, stride=1, padding="same")
ACTIVATIONS = {
    nn.ReLU(): lambda x: jnp.where(x > 0, x, 0),
    nn.ReLU6(): lambda x: jnp.where(x > 0, jnp.minimum(x, 6), 0),
    nn.SiLU(): lambda x: x / (1 + jnp.exp(-x)),
    nn.HardSwish(): lambda x: x * jnp.clip(x + 3, 0, 6) / 6,
    nn.GELU(): lambda x: x * jax.scipy.stats.norm.cdf(x),
    nn.LeakyReLU(0.2): lambda x: jnp.maximum(x, 0.2 * x),
    nn.Sigmoid(): lambda x: 1 / (1 + jnp.exp(-x)),
    nn.Tanh(): lambda x: jnp.sinh(x) / jnp.cosh(x),
    nn.Identity(): lambda x: x,
}


def step_by_step(layer, params, state, x, train):
    if not isinstance(layer, nn.Sequential | nn.Residual):
        return one_step(layer, params, state, x, train)
    y, shortcut, new_state = x, x, {}
    for name, child in layer.children.items():
        arrays = params.get(name, {}), state.get(name, {})
        if name == "shortcut":
            shortcut, new_state[name] = step_by_step(child, *arrays, x, train)
        else:
            y, new_state[name] = step_by_step(child, *arrays, y, train)
    return y + shortcut if isinstance(layer, nn.Residual) else y, {k: v for k, v in new_state.items() if v}


@jax.jit(static_argnums=(0, 4))
def one_step(layer, params, state, x, train):
    match layer:
        case nn.Conv():
            y = reference.conv(x, params["kernel"], stride=layer.stride, groups=layer.groups)
            return y + jnp.broadcast_to(params.get("bias", 0), y.shape), {}
        case nn.BatchNorm() if train and not layer.frozen:
            rows = x.reshape(-1, x.shape[-1])
            batch = {"mean": rows.mean(0), "variance": rows.var(0, ddof=1)}
            running = {k: 0.9 * state[k] + 0.1 * batch[k] for k in batch}
            return reference.batch_norm(x, **params, eps=layer.eps), running
        case nn.BatchNorm():
            return reference.batch_norm(x, **params, **state), state
        case nn.GroupNorm():
            return reference.group_norm(x, **params, groups=layer.groups), {}
        case nn.MaxPool():
            return reference.max_pool(x, **vars(layer)), {}
        case nn.LayerScale():
            return x * params["scale"][None, None, None], {}
    return ACTIVATIONS[layer](x), {}


def check(model, train, compiled=quick_jit, backends=BACKENDS, x=X):
    # Random everywhere, so that biases matter and some scales are negative.
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), x))
    params, state = jax.tree.unflatten(tree, normal(*[s.shape for s in shapes], seed=4))
    state = jax.tree.map(np.abs, state)

    def results(apply):
        def run(params, state, x):
            y, gradients = with_gradients(lambda params, x: apply(params, state, x)[0])(params, x)
            # Without a gradient, a convolution joins the fusion too.
            return y, gradients, apply(params, state, x)

        return compiled(run)

    expected = in_float64(results(lambda *args: step_by_step(model, *args, train)), params, state, x)
    for name in backends:
        with jaxcnn.backend(name):
            got = results(jaxcnn.accelerate(lambda *args: model.apply(*args, train=train)))(params, state, x)
        assert_close(got[::2], expected[::2], label=f"{name}\n{model}")
        assert_gradients_close(got[1], expected[1])


@pytest.mark.thorough
@pytest.mark.parametrize("train", [False, True])
def test_every_order(train):
    for order in itertools.permutations([CONV, NORM, nn.ReLU(), POOL, nn.Residual]):
        layers = []
        for step in order:
            layers = [nn.Residual(nn.Sequential(*layers))] if step is nn.Residual else [*layers, step]
        # Run eagerly, the orders share their compiled steps.
        check(nn.Sequential(*layers), train, compiled=lambda f: f, backends=["kernels"])


@pytest.mark.thorough
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation(activation):
    block = nn.Residual(nn.Sequential(CONV, NORM))
    check(nn.Sequential(CONV, activation, block, activation, NORM, activation, POOL), train=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "layers",
    [
        [CONV, NORM, nn.ReLU(), CONV, NORM, nn.GELU(), nn.Conv(3, 3, groups=3), nn.ReLU6(), CONV, POOL],
        [NORM, nn.Conv(20, 3, stride=2), nn.BatchNorm(frozen=True), nn.Conv(4, 1), nn.Conv(4, 2, groups=2)],
        [nn.Residual(nn.Sequential(CONV, nn.GroupNorm(1))), nn.ReLU(), nn.Conv(6, 3), nn.GroupNorm(2), POOL],
        # With a tiny eps the second norm would undo the first, whose gradients would be rounding errors.
        [CONV, NORM, nn.BatchNorm(eps=0.5), nn.ReLU6(), nn.SiLU()],
        [CONV, nn.BatchNorm(frozen=True), nn.ReLU(), nn.MaxPool(3, stride=2, padding=1, ceil_mode=True)],
        [CONV, NORM, nn.MaxPool(2, dilation=2, padding=1)],
        [nn.Residual(nn.Sequential(CONV, nn.LayerScale())), nn.LayerScale()],
        [nn.Residual(nn.Residual(nn.Conv(3, 3, groups=3, use_bias=False))), nn.ReLU()],
        [nn.Residual(nn.Conv(17, 3, stride=2), nn.Sequential(nn.Conv(17, 1, stride=2), NORM)), nn.ReLU()],
    ],
)
def test_repeated_and_unusual_steps(layers):
    check(nn.Sequential(*layers), train=True)


@pytest.mark.parametrize("end", [[NORM, nn.SiLU()], [POOL]])
def test_an_expansion_joins_the_depthwise_convolution_after_it(end):
    body = nn.Conv(6, 1), NORM, nn.ReLU6(), nn.Conv(6, 3, groups=6), *end, nn.Conv(3, 1)
    check(nn.Residual(nn.Sequential(*body)), train=False, x=normal((2, 3, 14, 3))[0])


def test_training_stores_no_activation_between_two_convolutions():
    model = nn.Sequential(CONV, NORM, nn.ReLU(), nn.Conv(8, 3, stride=2))
    params, state = model.init(jax.random.key(0), X)
    _, pull_back = jax.vjp(lambda params: model.apply(params, state, X, train=True)[0], params)
    stored = {id(array) for array in jax.tree.leaves(pull_back) if array.shape == X.shape}
    assert len(stored) == 2  # the input, and the first convolution's output


def test_bfloat16_is_stored_on_the_cpu_and_kept_for_accelerators():
    model, x = nn.Sequential(CONV, NORM, nn.ReLU(), CONV), X.astype(jnp.bfloat16)
    params, state = model.init(jax.random.key(0), X)
    apply = jax.jit(lambda x: model.apply(params, state, x, train=True)[0])
    exact = apply(x.astype(np.float32))
    assert 0 < np.linalg.norm(apply(x).astype(np.float32) - exact) < 2**-7 * np.linalg.norm(exact)
    _, pull_back = jax.vjp(lambda params: model.apply(params, state, x, train=True)[0], params)
    assert {array.dtype.name for array in jax.tree.leaves(pull_back) if array.shape == X.shape} == {
        "bfloat16"
    }
    lines = apply.trace(x).lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert {line.rsplit("x", 1)[1] for line in lines if "stablehlo.convolution" in line} == {"bf16>"}
