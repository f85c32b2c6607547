"""Random windows, and convolution in float64 NumPy."""

import itertools
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from jaxcnn.kernels.conv import costs
from jaxcnn.window import Window

many = settings(max_examples=10 * settings.default.max_examples)
channel_counts = st.integers(1, 20) | st.sampled_from([24, 32, 33, 64, 65, 100, 130])


def preferring(method):
    return mock.patch.object(costs, "of_method", lambda work: work.method != method)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 2e-5 * np.abs(expected).max()


@st.composite
def windows(draw):
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))
    axes = []
    for _ in range(rank):
        size, stride, dilation = (draw(st.integers(1, most)) for most in (7 - rank, 3, 2))
        padding = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
        least = max((size - 1) * dilation + 1 - sum(padding), 1)
        axes.append(
            (draw(st.integers(least, least + [600, 30, 5][rank - 1])), size, stride, dilation, padding)
        )
    return Window(*zip(*axes, strict=True))


def taps(window):
    """Each tap's index, and the cells of the padded input that it meets."""
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, window.dilation, window.stride, window.output, strict=True)
        yield tap, (slice(None), *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes))


def pad(x, window, fill=0.0):
    return np.pad(x.astype(np.float64), [(0, 0), *window.padding, (0, 0)], constant_values=fill)


def unpad(x, window):
    axes = zip(window.padding, window.input, strict=True)
    return x[(slice(None), *(slice(low, low + n) for (low, _), n in axes))]


def assert_sums(sums, cotangent, weights):
    for found, terms in zip(sums, [cotangent, cotangent * weights], strict=True):
        terms = np.asarray(terms, np.float64).reshape(-1, terms.shape[-1])
        assert (np.abs(found - terms.sum(0)) <= 2e-5 * np.linalg.norm(terms, axis=0).max()).all()


@np.errstate(invalid="ignore")
def convolutions(x, w, dy, window, groups):
    """The output, and the gradients by the input and by the kernel."""
    padded, w, dy = pad(x, window), np.float64(w), np.float64(dy)
    inputs, outputs = w.shape[-2], w.shape[-1] // groups
    y, dx, dw = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(w.shape)
    for (tap, cells), g in itertools.product(taps(window), range(groups)):
        i, o = slice(g * inputs, (g + 1) * inputs), slice(g * outputs, (g + 1) * outputs)
        y[..., o] += padded[cells][..., i] @ w[tap][:, o]
        dx[cells][..., i] += dy[..., o] @ w[tap][:, o].T
        dw[tap][:, o] = padded[cells][..., i].reshape(-1, inputs).T @ dy[..., o].reshape(-1, outputs)
    return y, unpad(dx, window), dw
