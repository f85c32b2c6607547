"""Every kernel against a float64 NumPy oracle, over random shapes, between guard zones."""

import numpy as np
import pytest
import scipy.special
from hypothesis import example, given
from hypothesis import strategies as st

from jaxcnn.kernels.conv.records import COL2IM, WINOGRAD
from jaxcnn.window import Window
from tests.kernels.oracle import (
    assert_close,
    assert_sums,
    channel_counts,
    convolutions,
    many,
    normal,
    pad,
    preferring,
    taps,
    unpad,
    windows,
)

SLOPE = 0.2
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x: x * scipy.special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * np.float64(x) ** 3)),
    "leaky_relu": lambda x: np.maximum(x, SLOPE * x),
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
}


def check_convolution(between_guards, window, batch, groups, inputs, outputs, mean=0.0):
    x, w = (
        normal(batch, *window.input, groups * inputs) + mean,
        normal(*window.size, inputs, groups * outputs),
    )
    dy = normal(batch, *window.output, groups * outputs)
    y, dx, dw = convolutions(x, w, dy, window, groups)
    centre, gain, bias = normal(3, groups * outputs)
    with between_guards() as kernels:
        assert_close(*kernels.conv_forward(x, w, window, groups), y)
        plain, zero = kernels.conv_input_grad(dy, w, window, groups)
        assert zero == 0
        assert_close(plain, dx)
        assert_close(kernels.conv_kernel_grad(x, dy, window, groups), dw)
        fused = kernels.conv_forward(
            x, w, window, groups, after=kernels.Epilogue(centre, gain, bias, dy, "identity")
        )
        assert_close(*fused, (y - centre) * gain + bias + dy)
        shift = kernels.Epilogue(*normal(3, groups * inputs), x, "identity")
        spread, *moments = kernels.conv_forward(
            dy, w, window, groups, transposed=True, after=shift, measure=True
        )
        assert_close(spread, (dx - shift.mean) * shift.gain + shift.bias + x)
        assert_close(moments[2], spread.reshape(-1, groups * inputs).var(0, np.float64))

        # With an epilogue before it, each kernel gives the bits of the separate passes.
        before = kernels.Epilogue(*normal(3, groups * inputs), None, "hard_swish")
        activated = kernels.pointwise(x, before)
        y, *moments = kernels.conv_forward(x, w, window, groups, before=before, measure=True)
        np.testing.assert_array_equal(y, *kernels.conv_forward(activated, w, window, groups))
        rows = y.reshape(-1, y.shape[-1]).astype(np.float64)
        assert np.abs(moments[0] - rows.mean(0)).max() <= 2e-6 * np.abs(y).max()
        assert_close(moments[2], rows.var(0))
        np.testing.assert_array_equal(
            kernels.conv_kernel_grad(x, dy, window, groups, before),
            kernels.conv_kernel_grad(activated, dy, window, groups),
        )
        inner, sums, _ = kernels.conv_input_grad(dy, w, window, groups, (x, before))
        separate = kernels.activation_grad(x, plain, before)
        np.testing.assert_array_equal(inner, separate[0])
        assert_sums(sums, inner, x - before.mean)


@many
@given(windows(), st.integers(1, 3), channel_counts, channel_counts)
@example(Window.over((3, 3), 1, 1, 0, 1), 2, 600, 700)
@example(Window.over((40, 40), 1, 2, 0, 1), 9, 128, 256)
@example(Window.over((28, 28), 5, 1, 2, 1), 40, 1, 6)
@example(Window((), (), (), (), ()), 37, 50, 3)
def test_dense_convolution(between_guards, window, batch, inputs, outputs):
    check_convolution(between_guards, window, batch, 1, inputs, outputs)


@many
@given(windows().filter(lambda w: w.dilation[-1] == 1), st.integers(1, 3), st.integers(1, 8), channel_counts)
def test_col2im(between_guards, window, batch, inputs, outputs):
    with preferring(COL2IM):
        check_convolution(between_guards, window, batch, 1, inputs, outputs)


@many
@given(windows(), st.integers(1, 3), st.integers(2, 5), st.integers(1, 20), st.integers(1, 20))
@example(Window.over((5, 5), 3, 1, 1, 1), 1, 4, 1, 2)
@example(Window.over((5, 5), 3, 1, 1, 1), 1, 4, 2, 1)
def test_grouped_convolution(between_guards, window, batch, groups, inputs, outputs):
    check_convolution(between_guards, window, batch, groups, inputs, outputs)


@given(windows(), st.integers(1, 3), channel_counts)
@example(Window.over((9, 9), 3, 2, 1, 1), 2, 300)
@example(Window.over((30, 30), 7, 1, 3, 1), 3, 24)
def test_depthwise_convolution(between_guards, window, batch, channels):
    check_convolution(between_guards, window, batch, channels, 1, 1)


@many
@given(windows(), st.integers(1, 3), channel_counts, channel_counts.filter(lambda count: count > 1))
@example(Window.over((56, 56), 3, 2, 1, 1), 2, 160, 300)
def test_expansion_before_a_depthwise_convolution(between_guards, window, batch, inputs, channels):
    x, w = normal(batch, *window.input, inputs), normal(*window.size, 1, channels)
    expansion, (mean, gain, bias) = normal(*[1] * len(window.size), inputs, channels), normal(3, channels)
    padded = pad(
        np.maximum((x @ expansion.astype(float).reshape(inputs, -1) - mean) * gain + bias, 0), window
    )
    with between_guards() as kernels:
        before = kernels.Epilogue(mean, gain, bias, None, "relu")
        (y,) = kernels.conv_forward(x, w, window, channels, expansion=expansion, before=before)
    assert_close(y, sum(padded[cells] * w[tap][0] for tap, cells in taps(window)))


@many
@given(
    st.tuples(st.integers(3, 40), st.integers(3, 40)),
    st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 2),
    st.integers(1, 4),
    st.integers(1, 2),
    channel_counts,
    channel_counts,
    st.sampled_from([0.0, 1e4]),
)
@example((7, 7), (1, 1), 20, 1, 512, 300, 0.0)
@example((5, 900), (1, 1), 3, 1, 16, 16, 0.0)
def test_winograd(between_guards, size, padding, batch, groups, inputs, outputs, mean):
    with preferring(WINOGRAD):
        check_convolution(
            between_guards, Window.over(size, 3, 1, padding, 1), batch, groups, inputs, outputs, mean
        )


@given(st.integers(1, 2), st.integers(30, 700), st.integers(3, 20), *[channel_counts] * 2)
def test_winograd_on_a_window_of_one_row(between_guards, rank, length, side, inputs, outputs):
    window = Window.over((3, length)[-rank:], (1, side)[-rank:], 1, "same", 1)
    with preferring(WINOGRAD):
        check_convolution(between_guards, window, 2, 1, inputs, outputs)


@given(
    st.lists(st.tuples(st.integers(7, 12), st.integers(3, 7)), min_size=2, max_size=3),
    st.integers(0, 3),
    st.sampled_from([(1, 1, 1), (1, 70, 5), (1, 9, 40), (4, 2, 2)]),
)
def test_winograd_on_larger_windows(between_guards, axes, padding, channels):
    with preferring(WINOGRAD):
        check_convolution(between_guards, Window.over(*zip(*axes, strict=True), 1, padding, 1), 2, *channels)


@given(st.tuples(*[st.integers(3, 9)] * 3), *[st.integers(1, 3)] * 3, channel_counts, channel_counts)
def test_winograd_on_volumes(between_guards, size, depth, stride, padding, inputs, outputs):
    window = Window.over(size, (depth, 3, 3), (stride, 1, 1), padding, (padding, 1, 1))
    with preferring(WINOGRAD):
        check_convolution(between_guards, window, 2, 1, inputs, outputs)


@many
@given(windows(), st.integers(1, 3), channel_counts)
def test_max_pool(between_guards, window, batch, channels):
    x = np.round(normal(batch, *window.input, channels))  # many ties
    dy = normal(batch, *window.output, channels)
    padded = pad(x, window, -np.inf)
    stacked = np.stack([padded[cells] for _, cells in taps(window)])
    dx = np.zeros(padded.shape)
    for number, (_, cells) in enumerate(taps(window)):
        dx[cells] += np.where(stacked.argmax(0) == number, dy, 0)
    gain, mean, slope, offset = normal(4, channels)
    with between_guards() as kernels:
        y, winners = kernels.max_pool(x, window)
        np.testing.assert_array_equal(y, stacked.max(0))
        assert_close(kernels.max_pool_grad(dy, winners, window), unpad(dx, window))
        fused = kernels.max_pool_grad(dy, winners, window, gain, kernels.MomentsGrad(x, mean, slope, offset))
        assert_close(fused, unpad(dx, window) * gain + (x - mean) * slope + offset)
        epilogue = kernels.Epilogue(0 * gain, 0 * gain - 2, 0 * gain, None, "identity")
        doubled, flipped, _ = kernels.max_pool(-x, window, epilogue)
        np.testing.assert_array_equal(flipped[np.isfinite(y)], -y[np.isfinite(y)])
        np.testing.assert_array_equal(doubled[np.isfinite(y)], 2 * y[np.isfinite(y)])


@many
@given(st.integers(2, 3000), channel_counts, st.sampled_from([0.0, 1e4]))
@example(300_000, 3, 1e4)
def test_moments(between_guards, rows, channels, mean):
    x = normal(rows, channels) + np.float32(mean)
    with between_guards() as kernels:
        actual_mean, offset, actual_variance = kernels.moments(x)
    np.testing.assert_allclose(actual_mean, x.mean(0, np.float64), rtol=1e-7, atol=2e-6)
    np.testing.assert_allclose(actual_mean.astype(float) + offset, x.mean(0, np.float64), rtol=0, atol=2e-6)
    assert_close(actual_variance, x.var(0, np.float64))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(st.integers(20, 2000), channel_counts, st.booleans())
@example(100, 32, True)  # whole vectors, which are overwritten in place
def test_epilogue_and_its_gradient(between_guards, activation, rows, channels, has_residual):
    x, dy, residual = 3 * normal(3, rows, channels)
    mean, gain, bias, slope, offset = normal(5, channels)
    before = (x.astype(np.float64) - mean) * gain + bias + residual * has_residual
    function, step = ACTIVATIONS[activation], 1e-6
    dy[np.isin(np.round(before, 3), [-3, 0, 3, 6])] = 0  # at a kink, rounding picks the side
    inner = dy * (function(before + step) - function(before - step)) / (2 * step)
    with between_guards() as kernels:
        epilogue = kernels.Epilogue(mean, gain, bias, residual if has_residual else None, activation, SLOPE)
        assert_close(kernels.pointwise(x, epilogue), function(before))
        actual, sums = kernels.activation_grad(x, dy, epilogue)
        assert_close(actual, inner)
        assert_sums(sums, inner, x - mean)
        dx = kernels.normalise_grad(actual, gain, kernels.MomentsGrad(x, mean, slope, offset))
        assert_close(dx, inner * gain + (x - mean) * slope + offset)
        spending_inner = kernels.normalise_grad(
            actual, gain, kernels.MomentsGrad(x, mean, slope, offset), False
        )
        np.testing.assert_array_equal(spending_inner, dx)


@many
@given(st.integers(1, 2000), channel_counts.filter(lambda count: count > 2), st.sampled_from([0.0, 1e4]))
def test_layer_norm(between_guards, rows, channels, mean):
    (x, dy), (scale, bias) = normal(2, rows, channels), normal(2, channels)
    x += np.float32(mean)
    precision = (x.var(1, np.float64, keepdims=True) + 0.1) ** -0.5
    standard, inner = (x - x.mean(1, np.float64, keepdims=True)) * precision, dy * scale
    dx = inner - inner.mean(1, keepdims=True) - standard * (inner * standard).mean(1, keepdims=True)
    with between_guards() as kernels:
        assert_close(kernels.layer_norm(x, scale, bias, 0.1), standard * scale + bias)
        actual, d_scale, d_bias = kernels.layer_norm_grad(x, scale, dy, 0.1)
    assert_close(actual, dx * precision)
    assert_sums([d_bias, d_scale], dy, standard)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan_and_survive_extremes(between_guards, activation):
    x = np.array([[np.nan], [1e30], [-1e30], [200], [-200]], np.float32)
    zero = np.zeros(1, np.float32)
    with between_guards() as kernels:
        y = kernels.pointwise(x, kernels.Epilogue(zero, zero + 1, zero, None, activation, SLOPE))
    np.testing.assert_allclose(y, ACTIVATIONS[activation](x), rtol=1e-6, atol=1e-6)
