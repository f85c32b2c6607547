"""No value reaches an output whose window does not hold it, and cost follows the work."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxcnn.kernels.conv import choose, plan, regions
from jaxcnn.kernels.conv.records import WINOGRAD
from jaxcnn.kernels.conv.work import INPUT, KERNEL, OUTPUT, Problem
from jaxcnn.kernels.rows.epilogue import Steps
from jaxcnn.window import Window
from tests.kernels.oracle import channel_counts, convolutions, many, normal, preferring, windows
from tests.kernels.test_guard_zones import check_convolution

NETCDF_FILL = 9.969e36
DTYPES = st.sampled_from([np.float32, jnp.bfloat16])


def spoiled(x, value, seed):
    """A few cells, and a block of whole pixels, set to this value."""
    x, random = x.copy(), np.random.default_rng(seed)
    x.flat[random.integers(x.size, size=3)] = value
    x[*(slice(start := random.integers(n), start + 4) for n in x.shape[:-1])] = value
    return x


def assert_each_close(actual, expected, terms):
    """Each output beside its own terms: so zero where they are all zero, and as infinite as they are."""
    precision, actual = 2**-8 if actual.dtype == jnp.bfloat16 else 1e-4, np.float64(actual)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert (np.abs(actual[finite] - expected[finite]) <= precision * terms[finite]).all()


def check_windows(between_guards, window, groups, inputs, outputs, value, dtype, least=0):
    x = spoiled(normal(2, *window.input, groups * inputs), value, 0).astype(dtype)
    dy = spoiled(normal(2, *window.output, groups * outputs), value, 1).astype(dtype)
    w = normal(*window.size, inputs, groups * outputs)
    w = ((w + least * np.sign(w)) / 64).astype(dtype)
    w.flat[0] = -0.0  # a real weight, which must spread a NaN
    expected = convolutions(x, w, dy, window, groups)
    terms = convolutions(np.abs(x), np.abs(w), np.abs(dy), window, groups)
    with between_guards() as kernels:
        assert_each_close(kernels.conv_forward(x, w, window, groups)[0], expected[0], terms[0])
        assert_each_close(kernels.conv_input_grad(dy, w, window, groups)[0], expected[1], terms[1])


@many
@given(windows(), st.integers(1, 4), *[st.integers(1, 9)] * 2, st.sampled_from([np.nan, np.inf]), DTYPES)
@example(Window.over((100,), 3, 1, "causal", 1), 1, 1, 1, np.nan, np.float32)
def test_few_channels_and_narrow_groups(between_guards, window, groups, inputs, outputs, value, dtype):
    check_windows(between_guards, window, groups, inputs, outputs, value, dtype)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e6, NETCDF_FILL, 0.0])
@given(
    st.lists(st.integers(5, 12), min_size=2, max_size=3),
    st.sampled_from([3, 3, 4, 5]),
    st.integers(0, 2),
    st.sampled_from([(1, 8, 8), (1, 70, 20), (1, 16, 130), (4, 4, 4)]),
    DTYPES,
)
@example([5, 5], 5, 0, (1, 8, 8), np.float32)  # an outlier meets a weight that is nearly zero
def test_winograd(between_guards, value, size, side, padding, channels, dtype):
    with preferring(WINOGRAD):
        check_windows(between_guards, Window.over(size, side, 1, padding, 1), *channels, value, dtype)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e6, 0.0])
@given(st.integers(20, 90), st.integers(3, 12), st.sampled_from(["causal", "same", "valid"]))
def test_winograd_on_a_signal(between_guards, value, length, side, padding):
    """Two outliers can fill a patch's two blocks and pass for ordinary, so no weight here is nearly zero."""
    window = Window.over([length], side, 1, padding, 1)
    with preferring(WINOGRAD):
        check_windows(between_guards, window, 1, 12, 9, value, np.float32, least=0.1)


@given(
    st.lists(st.integers(6, 20), min_size=1, max_size=3), channel_counts, st.sampled_from([1e8, NETCDF_FILL])
)
def test_no_data_under_a_masked_loss_stays_out_of_the_kernels_gradient(between_guards, size, channels, value):
    size, side = (size, 3) if len(size) > 1 else ([10 * size[0]], 9)
    window, w = Window.over(size, side, 1, "same", 1), np.ones((*[side] * len(size), channels, 5))
    x, dy = spoiled(normal(2, *size, channels), value, 0), normal(2, *size, 5)
    dy[convolutions(x == np.float32(value), w, dy, window, 1)[0] > 0] = 0
    expected = convolutions(x, w, dy, window, 1)[2]
    with preferring(WINOGRAD), between_guards() as kernels:
        actual = kernels.conv_kernel_grad(x, dy, window, 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 3), st.integers(1, 40)), min_size=1, max_size=3),
    st.sampled_from([(1, 1, 1), (1, 3, 20), (20, 1, 1), (1, 40, 8)]),
)
def test_wide_dilations(between_guards, axes, channels):
    size, stride, dilation = zip(*axes, strict=True)
    check_convolution(between_guards, Window.over(size, 3, stride, "same", dilation), 2, *channels)


@given(st.lists(st.tuples(*[st.integers(4, 12)] * 2, st.integers(0, 14)), min_size=1, max_size=2))
def test_regions_without_the_taps_in_the_padding(between_guards, axes):
    size, dilation, padding = zip(*axes, strict=True)
    padding = [(low, max(2 * d - low, 0)) for d, low in zip(dilation, padding, strict=True)]
    window = Window.over(size, 3, 1, padding, dilation)
    with mock.patch.object(regions, "LEAST_SAVING", 1e-9):
        assert len(regions.cut(window, 1)) > 0
        check_convolution(between_guards, window, 2, 2, 3, 10)


@pytest.mark.parametrize("solve_for", [OUTPUT, INPUT, KERNEL])
def test_scratch_memory_does_not_follow_a_dilations_span(solve_for):
    def scratch(dilation):
        window = Window.over((20, 20, 20), 3, 1, "same", dilation)
        work = choose.cheapest(Problem(solve_for, window, 1, 1, 16, 16, False))
        planner = (
            plan.kernel_grad(work, Steps())
            if solve_for == KERNEL
            else plan.convolution(work, Steps(), Steps())
        )
        return planner.scratch

    assert scratch(20) == scratch(100_000) < 2**20


@given(st.tuples(*[st.integers(4, 14)] * 2), st.integers(3, 7), st.integers(0, 10**6))
def test_an_outlier_under_a_masked_tap_costs_no_digits(between_guards, size, side, seed):
    window, x, w = Window.over(size, side, 1, "same", 1), normal(1, *size, 8), normal(side, side, 8, 8)
    x.reshape(-1, 8)[seed % x[..., 0].size], w[side // 2 :] = 1e6, 0  # as in PixelCNN
    expected, terms = (convolutions(f(x), f(w), x, window, 1)[0] for f in (np.asarray, np.abs))
    with preferring(WINOGRAD), between_guards() as kernels:
        (actual,) = kernels.conv_forward(x, w, window, 1)
    assert (np.abs(actual - expected) <= 1e-4 * np.maximum(terms, 1)).all()
