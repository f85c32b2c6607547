"""`accelerate` never changes meaning: around transforms, inside them, and with what it does not know."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxcnn
from jaxcnn import accelerate
from tests.compiler.common import calls, check, steps
from tests.ops.oracle import assert_close, in_float64, normal, quick_jit, with_gradients
from tests.ops.test_transforms import mesh

X, KERNEL = normal((2, 3, 4, 3), (2, 2, 3, 3))


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def block(x, kernel):
    y = conv(x, kernel) + kernel[:1, :1, :1]
    return jnp.tanh((y - y.mean((0, 1, 2), keepdims=True)) / (y.std((0, 1, 2), keepdims=True) + 1))


@jax.custom_vjp
def guided(x):
    return jax.nn.relu(x)


guided.defvjp(lambda x: (guided(x), x), lambda x, g: (jnp.where((x > 0) & (g > 0), g, 0),))


@jax.custom_jvp
def relu(x):
    """JAX's own name and value, with a straight-through derivative."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda g, y, x: g)


@jax.custom_vjp
def reversed_block(x, kernel):
    return block(x, kernel)


reversed_block.defvjp(lambda *args: jax.vjp(block, *args), lambda pull_back, g: pull_back(-g))


@jax.custom_jvp
def doubled_block(x, kernel):
    return block(x, kernel)


doubled_block.defjvp(lambda args, tangents: jax.jvp(block, args, tuple(2 * t for t in tangents)))

INSIDE = {
    "jit": lambda x, k: jax.jit(block)(x, k) + 1,
    "scan": lambda x, k: lax.scan(lambda x, k: (block(x, k), x.sum()), x, jnp.stack([k, -k])),
    "cond": lambda x, k: lax.cond(x.sum() > 0, block, lambda x, k: block(-x, k), x, k),
    "checkpoint": lambda x, k: jax.checkpoint(lambda x: jax.jit(lambda x: block(x, k) * X)(x))(x),
    "shard_map": lambda x, k: jax.shard_map(
        block, mesh=mesh(), in_specs=(P("batch"), P()), out_specs=P("batch")
    )(x, k),
    "custom_vjp": reversed_block,
    "custom_jvp": doubled_block,
    "guided": lambda x, k: conv(guided(conv(x, k)), k),
    "straight through": lambda x, k: conv(relu(conv(x, k)), k),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", INSIDE)
def test_it_looks_inside_and_keeps_custom_derivatives(name):
    found = calls(with_gradients(accelerate(INSIDE[name])), X, KERNEL)
    assert found["convolve"]
    assert not found["convolution"]
    check(INSIDE[name], X, KERNEL)


def test_it_looks_inside_while():
    def function(x, kernel):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, block(c[1], kernel)), (0, x))

    assert steps(function, X, KERNEL) == (["2×2 convolution, moments", "norm, tanh"], [])
    assert_close(quick_jit(accelerate(function))(X, KERNEL), in_float64(function, X, KERNEL))


def synchronised(x, kernel):
    y = conv(x, kernel)
    mean, square = (lax.pmean(z.mean((0, 1, 2), keepdims=True), "batch") for z in (y, y * y))
    return jax.nn.relu((y - mean) * lax.rsqrt(square - mean**2 + 1e-3))


OUTSIDE = {
    "jvp": lambda f: lambda *args: jax.jvp(f(block), args, args),
    "second derivative": lambda f: with_gradients(lambda *args: with_gradients(f(block))(*args)[1]),
    "vmap": lambda f: with_gradients(lambda x, k: jax.vmap(f(block), (None, 0))(x, jnp.stack([k, k / 2]))),
    "named vmap": lambda f: with_gradients(
        lambda x, k: jax.vmap(f(synchronised), (0, None), axis_name="batch")(x[:, None], k)
    ),
    "shard_map": lambda f: with_gradients(
        jax.shard_map(f(synchronised), mesh=mesh(), in_specs=(P("batch"), P()), out_specs=P("batch"))
    ),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f(block))),
    "transpose": lambda f: lambda x, k: jax.linear_transpose(f(lambda x: conv(2 * conv(x, k), k) + x), x)(x),
    "twice": lambda f: f(with_gradients(f(f(block)))),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_transforms_work_outside_it(name):
    expected = in_float64(quick_jit(OUTSIDE[name](lambda f: f)), X, KERNEL)
    assert_close(quick_jit(OUTSIDE[name](accelerate))(X, KERNEL), expected, 5e-5)


def test_it_exports_with_a_free_batch_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 4, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(accelerate(block)))(x, KERNEL)
    assert_close(exported.call(X, KERNEL), in_float64(block, X, KERNEL))


def test_what_is_no_array_passes_through_both_ways():
    @accelerate
    def function(x, train, *, mutable):
        """Its own words."""
        return {
            "y": conv(x, KERNEL) if train and "stats" in mutable else x,
            "mutable": mutable,
            "one": jnp.ones(()),
        }

    result = function(X, True, mutable=["stats"])
    assert_close(result["y"], conv(X, KERNEL))
    assert result["mutable"] == ["stats"]
    assert isinstance(result["one"], jax.Array)
    assert function.__doc__ == "Its own words."


def test_effects_keep_their_order_and_random_numbers_their_values():
    seen = []

    def function(x, key):
        y = conv(x, KERNEL)
        for name, value in ("before", y), ("after", y := jax.nn.relu(y + 1)):
            jax.debug.callback(
                lambda low, name=name: seen.append((name, bool(low < 0))), value.min(), ordered=True
            )
        return y * jax.random.bernoulli(key, 0.5, y.shape)

    got = jax.block_until_ready(quick_jit(accelerate(function))(X, jax.random.key(0)))
    jax.effects_barrier()
    assert seen == [("before", True), ("after", False)]
    assert_close(got, quick_jit(function)(X, jax.random.key(0)))


def test_an_eager_call_of_a_jit_compiles_once():
    function = accelerate(jax.jit(block))
    first, second = (jax.make_jaxpr(function)(X, KERNEL).eqns for _ in range(2))
    assert [step.primitive.name for step in first] == ["jit"]
    assert first[0].params["jaxpr"] is second[0].params["jaxpr"]
    assert "jaxcnn" in str(first[0])


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert jax.eval_shape(jax.grad(lambda x: accelerate(block)(x, KERNEL).sum()), X).shape == X.shape


def test_a_mutable_array_is_read_and_written_in_order():
    def function(x):
        total = jax.new_ref(conv(x, KERNEL))
        before = total[...]
        total[...] = jax.nn.relu(conv(before, KERNEL))
        return before, total[...]

    assert_close(quick_jit(accelerate(function))(X), quick_jit(function)(X))


def test_an_empty_batch():
    assert quick_jit(accelerate(lambda x: jax.nn.relu(conv(x, KERNEL))))(X[:0]).shape == (0, 3, 4, 3)


def test_the_xla_backend_runs_no_kernel():
    with jaxcnn.backend("xla"):
        assert calls(accelerate(block), X, KERNEL).keys() == {"convolution"}
        check(block, X, KERNEL)


def test_where_the_default_device_is_no_cpu_the_program_is_the_functions_own():
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        assert str(jax.make_jaxpr(accelerate(block))(X, KERNEL)) == str(jax.make_jaxpr(block)(X, KERNEL))
