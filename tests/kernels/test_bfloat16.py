"""The kernels in bfloat16, between guard zones: exact sums in float32, rounded once as they are stored."""

import jax.numpy as jnp
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from jaxcnn.kernels.conv.records import COL2IM, DIRECT, WINOGRAD
from jaxcnn.window import Window
from tests.kernels.oracle import (
    assert_close,
    channel_counts,
    convolutions,
    many,
    normal,
    preferring,
    windows,
)
from tests.kernels.test_guard_zones import check_convolution


def narrow(*shape):
    return normal(*shape).astype(jnp.bfloat16)


def assert_rounded(actual, expected):
    assert (actual.dtype, actual.shape) == (jnp.bfloat16, expected.shape)
    expected = np.float64(expected)
    assert (
        np.abs(np.float64(actual) - expected) <= 2**-8 * np.abs(expected) + 2e-5 * np.abs(expected).max()
    ).all()


def check(between_guards, window, batch, groups, inputs, outputs):
    x, dy = narrow(batch, *window.input, groups * inputs), narrow(batch, *window.output, groups * outputs)
    w = narrow(*window.size, inputs, groups * outputs)
    y, dx, dw = convolutions(x, w, dy, window, groups)
    with between_guards() as kernels:
        stored, mean, offset, variance = kernels.conv_forward(x, w, window, groups, measure=True)
        assert_rounded(stored, y)
        rows = np.float64(stored).reshape(-1, groups * outputs)  # as the norm will see them
        assert np.abs(mean + offset - rows.mean(0)).max() <= 2e-6 * np.abs(y).max()
        assert_close(variance, rows.var(0))
        assert_close(kernels.conv_kernel_grad(x, dy, window, groups), dw)
        centre, gain, bias = normal(3, groups * inputs)
        after = kernels.Epilogue(centre, gain, bias, x, "relu")
        (spread,) = kernels.conv_forward(dy, w, window, groups, transposed=True, after=after)
        assert_rounded(spread, np.maximum((dx - centre) * gain + bias + np.float64(x), 0))

        before = kernels.Epilogue(
            0 * centre + 1, 0 * gain + 1, 0 * bias + 1, None, "relu"
        )  # it rounds nothing
        y, _, dw = convolutions(np.maximum(np.float64(x), 0), w, dy, window, groups)
        assert_rounded(*kernels.conv_forward(x, w, window, groups, before=before), y)
        assert_close(kernels.conv_kernel_grad(x, dy, window, groups, before), dw)


@many
@given(windows(), st.integers(1, 5), channel_counts, channel_counts)
@example(Window.over((3, 3), 1, 1, 0, 1), 3, 601, 700)
@example(Window.over((28, 28), 5, 1, 2, 1), 7, 3, 6)
@example(Window((), (), (), (), ()), 37, 50, 3)
@example(Window.over((7,), 4, 1, 0, 2), 1, 1, 2)  # one output, whose variance is zero
def test_dense_convolution(between_guards, window, batch, inputs, outputs):
    check(between_guards, window, batch, 1, inputs, outputs)


@many
@given(windows(), st.integers(1, 3), st.integers(2, 40), *[st.sampled_from([1, 1, 1, 3, 4, 18])] * 2)
def test_grouped_and_depthwise_convolution(between_guards, window, batch, groups, inputs, outputs):
    check(between_guards, window, batch, groups, inputs, outputs)


@given(st.tuples(st.integers(3, 30), st.integers(3, 30)), st.integers(1, 3), channel_counts, channel_counts)
def test_winograd(between_guards, size, batch, inputs, outputs):
    with preferring(WINOGRAD):
        check(between_guards, Window.over(size, 3, 1, 1, 1), batch, 1, inputs, outputs)


@given(windows(), st.integers(1, 8), channel_counts, st.sampled_from([DIRECT, COL2IM]))
def test_gradient_by_the_input(between_guards, window, inputs, outputs, method):
    x, w, dy = (
        narrow(2, *window.input, inputs),
        narrow(*window.size, inputs, outputs),
        narrow(2, *window.output, outputs),
    )
    expected, terms = (convolutions(x, f(w), f(dy), window, 1)[1] for f in (np.asarray, np.abs))
    with preferring(method), between_guards() as kernels:
        before = kernels.Epilogue(*np.float32([[0], [1], [0]]).repeat(inputs, 1), None, "relu")
        inner, sums, _ = kernels.conv_input_grad(dy, w, window, 1, (x, before))
    assert (np.abs(np.float64(inner) - expected * (x > 0)) <= 2**-7 * terms).all()  # col2im rounds twice
    rows = np.float64(inner).reshape(-1, inputs)
    assert (np.abs(sums[0] - rows.sum(0)) <= 2**-8 * np.abs(rows).sum(0)).all()


@given(st.integers(12, 40), st.integers(1, 2), channel_counts, channel_counts.filter(lambda count: count > 1))
def test_expansion(between_guards, side, stride, inputs, channels):
    window, one = Window.over((5, side), 3, stride, 1, 1), np.ones(channels, np.float32)
    x, expansion, w = narrow(2, 5, side, inputs), narrow(1, 1, inputs, channels), narrow(3, 3, 1, channels)
    wide = np.maximum(np.float64(x) @ np.float64(expansion[0, 0]), 0)
    with between_guards() as kernels:
        before = kernels.Epilogue(0 * one, one, 0 * one, None, "relu")
        (y,) = kernels.conv_forward(x, w, window, channels, expansion=expansion, before=before)
    assert_rounded(y, convolutions(wide, w, y, window, channels)[0])


@given(st.integers(3, 300), channel_counts, st.sampled_from([2, 17]))
def test_passes_give_float32s_results_rounded(between_guards, rows, channels, side):
    x, dy, residual = narrow(3, 1, rows, side, channels)
    mean, gain, bias, slope = (
        np.round(16 * normal(4, channels)) / 16
    )  # so that products are exact, fused or not
    window = Window.over((rows, side), side, 2, "same", 1)  # the larger has more taps than bfloat16 can count

    def results(kernels, x, dy, residual):
        epilogue = kernels.Epilogue(mean, gain, bias, residual, "silu")
        moments, (pooled, taps) = kernels.MomentsGrad(x, mean, slope, bias), kernels.max_pool(x, window)
        maps = [
            kernels.pointwise(x, epilogue),
            kernels.activation_grad(x, dy, epilogue)[0],
            kernels.normalise_grad(dy, gain, moments),
            kernels.layer_norm(x, gain, bias, 0.1),
            kernels.layer_norm_grad(x, gain, dy, 0.1)[0],
            pooled,
            kernels.max_pool_grad(pooled, taps, window, gain, moments),
        ]
        return [np.asarray(array).astype(jnp.bfloat16).view(np.uint16) for array in maps]

    with between_guards() as kernels:
        actual, expected = results(kernels, x, dy, residual), results(kernels, *np.float32([x, dy, residual]))
        variance = kernels.moments(x)[2]
    np.testing.assert_equal(actual, expected)
    assert_close(variance, np.float64(x).var((0, 1, 2)))


def test_rounding_is_to_the_nearest_even_and_keeps_nan(between_guards):
    odd_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 3.4e38, -np.inf, odd_nan])
    with between_guards() as kernels:
        y, x = kernels.narrowed(values), normal(70_001)
        assert kernels.narrowed(x).tobytes() == x.astype(jnp.bfloat16).tobytes()
    np.testing.assert_array_equal(np.float32(y), [1, 1 + 2**-6, 1 + 2**-7, np.inf, -np.inf, np.nan])


@many
@given(windows(), st.sampled_from([1, 1, 3]), channel_counts, channel_counts, *[st.booleans()] * 3)
@example(Window.over((12, 12), 3, 1, 1, 1), 1, 130, 130, False, False, False)
def test_weights_that_are_packed_ahead_give_the_same_bits(
    between_guards, window, groups, inputs, outputs, transposed, is_narrow, is_depthwise
):
    groups, inputs, outputs = (inputs, 1, 1) if is_depthwise else (groups, inputs, outputs)
    draw = narrow if is_narrow else normal
    x = draw(2, *window.output, groups * outputs) if transposed else draw(2, *window.input, groups * inputs)
    w, results = draw(*window.size, inputs, groups * outputs), []
    with preferring(WINOGRAD), between_guards() as kernels:
        for ahead in False, True:
            with kernels.packing_ahead(ahead):
                results += kernels.conv_forward(x, w, window, groups, transposed=transposed)
    np.testing.assert_array_equal(*np.float32(results))


@given(st.integers(3, 3000), st.integers(1, 3), channel_counts, channel_counts)
@example(1009, 2, 64, 100)
def test_a_matrix_that_is_read_in_place(between_guards, rows, groups, inputs, outputs):
    for each in check, check_convolution:
        each(between_guards, Window.over((rows,), 1, 1, 0, 1), 1, groups, inputs, outputs)
