import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcnn import JaxcnnError, ops, reference
from tests.ops.oracle import assert_agree, assert_close, normal
from tests.ops.strategies import batches, channel_counts, geometries, images, per_axis

each_rank = pytest.mark.parametrize("rank", [1, 2, pytest.param(3, marks=pytest.mark.thorough)])
each_library = pytest.mark.parametrize("lib", [ops, reference])
fewer = settings(max_examples=settings().max_examples // 3)


def row(*values):
    return np.float32(values).reshape(1, -1, 1)


def value_and_gradient(function, x):
    both = jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))
    return [array.ravel().tolist() for array in both(x)]


@each_rank
@settings(max_examples=settings().max_examples * 2 // 3)
@given(data=st.data(), ceil_mode=st.booleans(), count_include_pad=st.booleans(), ties=st.booleans())
def test_pools_match_reference(rank, data, ceil_mode, count_include_pad, ties):
    sizes, window, options = data.draw(geometries(rank))
    options |= {"ceil_mode": ceil_mode}
    (x,) = normal((data.draw(batches), *sizes, data.draw(channel_counts)))

    def pool(lib, a, b):
        mean = lib.avg_pool(b, window, count_include_pad=count_include_pad, **options)
        return lib.max_pool(a, window, **options), mean

    assert_agree(pool, x.round() if ties else x, x)


@pytest.mark.thorough
@each_rank
@fewer
@given(data=st.data())
def test_adaptive_pools_match_reference(rank, data):
    (x,), size = normal(data.draw(images(rank))), data.draw(per_axis(rank, 1, 5))

    def pool(lib, a, b):
        maxima = lib.adaptive_max_pool(a, size), lib.global_max_pool(a)
        return *maxima, lib.adaptive_avg_pool(b, size), lib.global_avg_pool(b)

    assert_agree(pool, x.round(), x)


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_the_pyramid_has_one_length_for_every_size(mode):
    def pool(lib, x):
        return lib.spatial_pyramid_pool(x, (1, (2, 3)), mode=mode)

    assert_agree(pool, *normal((2, 7, 5, 3)))
    for shape in (2, 1, 1, 3), (2, 40, 31, 3):
        assert jax.eval_shape(lambda x: pool(ops, x), *normal(shape)).shape == (2, 21)


@each_library
@pytest.mark.parametrize(
    "pool",
    [
        lambda lib, x: lib.max_pool(x, 2),
        lambda lib, x: lib.adaptive_max_pool(x, 1),
        lambda lib, x: lib.global_max_pool(x),
    ],
)
def test_nan_wins_and_a_tie_goes_to_the_first_in_reading_order(lib, pool):
    x = np.float32([[1, 5, 5, 5], [9, 1, np.nan, 2], [-np.inf] * 4]).reshape(3, 2, 2, 1)
    value, gradient = value_and_gradient(lambda x: pool(lib, x), x)
    np.testing.assert_array_equal(value, [5, np.nan, -np.inf])
    assert gradient == [0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0]


def test_nan_stays_in_its_own_window():
    x = row(1, np.nan, 3, 4, 5, 6, 7)
    for y in ops.avg_pool(x, 2), ops.max_pool(x, 2), ops.adaptive_avg_pool(x, 3), ops.adaptive_max_pool(x, 3):
        assert np.isnan(y).ravel().tolist() == [True, False, False]


@each_library
def test_padding_never_wins(lib):
    results = value_and_gradient(lambda x: lib.max_pool(x, 2, padding=1), row(-np.inf, -2, -3, -4))
    assert results == [[-np.inf, -2, -4], [1, 1, 0, 1]]


@each_library
def test_the_gradient_of_a_dilated_max_pool(lib):
    results = value_and_gradient(lambda x: lib.max_pool(x, 2, stride=1, dilation=2), row(1, 7, 3, 2, 0))
    assert results == [[3, 7, 3], [0, 1, 2, 0, 0]]


@each_library
@pytest.mark.parametrize(("count_include_pad", "divisors"), [(False, (2, 3, 1)), (True, (3, 3, 2))])
def test_the_divisor_never_counts_the_overhang(lib, count_include_pad, divisors):
    def pool(x):
        return lib.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=count_include_pad)

    a, b, c = 1 / np.array(divisors)
    value, gradient = value_and_gradient(pool, row(1, 2, 3, 4))
    assert value == pytest.approx([3 * a, 9 * b, 4 * c])
    assert gradient == pytest.approx([a, a + b, b, b + c])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, bool])
def test_max_pools_keep_whole_numbers_and_masks(dtype):
    x = row(0, 0, 0, 200).astype(dtype)
    for y in ops.max_pool(x, 2), ops.adaptive_max_pool(x, 2):
        np.testing.assert_array_equal(y, row(0, 200).astype(dtype), strict=True)


def test_bfloat16_means_are_summed_in_float32():
    x = jnp.ones((1, 40, 40, 1), jnp.bfloat16)  # in bfloat16, 256 + 1 is 256
    for y in ops.avg_pool(x, 40), ops.adaptive_avg_pool(x, 1), ops.global_avg_pool(x):
        assert (y.dtype, y.item()) == (jnp.bfloat16, 1)


@each_rank
@fewer
@given(data=st.data(), pad_mode=st.sampled_from(["reflect", "zeros", "edge"]), align_corners=st.booleans())
def test_resampling_matches_reference(rank, data, pad_mode, align_corners):
    (x,), size = normal(data.draw(images(rank))), data.draw(per_axis(rank, 1, 9))
    window, step = data.draw(per_axis(rank, 1, 4)), data.draw(per_axis(rank, 1, 3))

    def resample(lib, x):
        return (
            lib.blur_pool(x, window, stride=step, pad_mode=pad_mode),
            lib.upsample(x, step),
            lib.upsample(x, size=size),
            lib.upsample(x, size=size, method="linear", align_corners=align_corners),
        )

    assert_agree(resample, x)


def test_upsampling_matches_jax_image():
    (x,) = normal((2, 3, 4, 2))
    for method in "nearest", "linear":
        got = jax.jit(lambda x, method=method: ops.upsample(x, (2, 3), method=method))(x)
        assert_close(got, jax.image.resize(x, (2, 6, 12, 2), method))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.max_pool(x, 5), r"needs at least \(5, 5\)"),
        (lambda x: ops.avg_pool(x, (2, 2, 2)), "has 3 entries but needs 2"),
        (lambda x: ops.global_avg_pool(x[0, 0]), "1, 2 or 3 spatial axes"),
        (lambda x: ops.global_max_pool(x[:, :0]), "at least one cell"),
        (lambda x: ops.adaptive_avg_pool(x, 0), "size=0"),
        (lambda x: ops.spatial_pyramid_pool(x, ()), "levels="),
        (lambda x: ops.spatial_pyramid_pool(x, mode="mean"), "max, avg"),
        (lambda x: ops.upsample(x, 1.5), "factor=1.5"),
        (lambda x: ops.upsample(x, method="bilinear"), "Did you mean 'linear'"),
    ],
)
def test_the_mistake_is_named(call, message):
    with pytest.raises(JaxcnnError, match=message):
        call(np.ones((1, 4, 4, 2)))
