import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcnn
from jaxcnn import JaxcnnError, ops, reference
from jaxcnn.ops.moments import moments_in_float64
from tests.ops.oracle import BACKENDS, assert_agree, assert_close, in_float64, normal, with_gradients
from tests.ops.strategies import batches, channel_counts


def norms(lib, x, scale, bias):
    return {
        "batch": lib.batch_norm(x, scale, bias),
        "group": lib.group_norm(x, scale, bias, groups=2),
        "layer": lib.layer_norm(x, scale, bias),
    }


@settings(max_examples=settings().max_examples // 2)
@given(batch=batches, sizes=st.lists(st.integers(2, 5), max_size=3), channels=channel_counts)
def test_batch_norm_matches_reference(batch, sizes, channels):
    shape = (batch if sizes else 4) + 1, *sizes, channels
    x, scale, bias, mean, root = normal(shape, *[channels] * 4)

    def normalise(lib, own, stored, plain):
        return lib.batch_norm(*own), lib.batch_norm(*stored, eps=0.1), lib.moments(plain)

    assert_agree(normalise, (x, scale, bias), (x, scale, bias, mean, root**2), x)


@settings(max_examples=settings().max_examples // 2)
@given(
    batch=batches,
    sizes=st.lists(st.integers(1, 5), max_size=3),
    groups=st.integers(1, 3),
    width=st.integers(3, 7),
    size=st.integers(1, 6),
)
def test_per_example_norms_match_reference(batch, sizes, groups, width, size):
    args = normal((batch, *sizes, groups * width), *[groups * width] * 2)

    def normalise(lib, a, b, c):
        damped = lib.local_response_norm(c, size, alpha=0.7, beta=0.6, k=2.0)
        return lib.group_norm(*a, groups=groups, eps=0.01), lib.layer_norm(*b, eps=0.01), damped

    assert_agree(normalise, args, args, args[0])


def test_group_norm_of_vectors():
    assert_agree(lambda lib, *args: lib.group_norm(*args, groups=2), *normal((3, 10), 10, 10))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mean_of_ten_thousand_leaves_the_spread_right(backend):
    x, scale, bias = normal((16, 12, 12, 8), 8, 8)
    x += 1e4
    with jaxcnn.backend(backend):
        mean, variance = ops.moments(x)
        got = jax.jit(lambda *args: norms(ops, *args))(x, scale, bias)
        gradients = jax.jit(with_gradients(ops.batch_norm))(x, scale, bias)[1]
    assert_close((mean, variance), (x.mean((0, 1, 2), float), x.var((0, 1, 2), float)))
    expected = in_float64(jax.jit(lambda *args: norms(reference, *args)), x, scale, bias)
    assert_close(gradients, in_float64(jax.jit(with_gradients(reference.batch_norm)), x, scale, bias)[1])
    assert_close(got, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_constant_has_no_variance(backend):
    with jaxcnn.backend(backend):
        variance = ops.moments(np.full((999, 3), 10000.1, np.float32))[1]
    assert 0 <= variance.min() <= variance.max() < 1e-10


@pytest.mark.parametrize("backend", BACKENDS)
def test_bfloat16_has_float32_statistics(backend):
    x, scale, bias = normal((8, 12, 12, 8), 8, 8)
    x = (4 * x + 100).astype(jnp.bfloat16)
    with jaxcnn.backend(backend):
        statistics, got = jax.jit(lambda *args: (ops.moments(x), norms(ops, *args)))(x, scale, bias)
    assert {s.dtype.name for s in statistics} == {"float32"}
    assert_close(statistics, in_float64(jax.jit(reference.moments), x))
    assert {y.dtype.name for y in got.values()} == {"bfloat16"}
    assert_close(got, in_float64(jax.jit(lambda *args: norms(reference, *args)), x, scale, bias), 2**-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, v: ops.batch_norm(x, v, v, mean=v), "both mean and variance"),
        (lambda x, v: ops.batch_norm(np.moveaxis(x, -1, 1), v, v), "channels-first"),
        (lambda x, v: ops.layer_norm(x, v[:2], v), "scale needs"),
        (lambda x, v: ops.group_norm(x, v, v, groups=4), "multiple of groups=4"),
        (lambda x, v: ops.local_response_norm(x, 0), "size=0"),
    ],
)
def test_the_mistake_is_named(call, message):
    with pytest.raises(JaxcnnError, match=message):
        call(np.ones((2, 4, 4, 6)), np.ones(6))


@pytest.mark.parametrize(
    "norm",
    [
        ops.moments,
        ops.local_response_norm,
        lambda x: ops.batch_norm(x, *[jnp.ones(2)] * 2),
        lambda x: ops.batch_norm(x, *[jnp.ones(2)] * 4),
        lambda x: ops.group_norm(x, *[jnp.ones(2)] * 2, groups=1),
        lambda x: ops.layer_norm(x, *[jnp.ones(2)] * 2),
    ],
)
def test_complex_input_is_refused(norm):
    with pytest.raises(ValueError, match=r"complex64.*real and imaginary parts"):
        norm(np.full((2, 3, 2), 1j, np.complex64))


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2)])
def test_a_gpus_way_to_the_moments_holds_at_a_mean_of_10_000(axes):
    x = np.float32(1e4) + normal((6, 9, 20, 3))[0]
    mean, offset, variance = jax.jit(lambda x: moments_in_float64(x, axes))(x)
    np.testing.assert_allclose(
        np.float64(mean) + np.float64(offset), x.mean(axes, np.float64), rtol=0, atol=2e-5
    )
    assert_close(variance, x.var(axes, np.float64))
