"""Each thing that lax spells out reaches a kernel, and means what it meant."""

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxcnn
from jaxcnn import nn, ops
from jaxcnn.ops.activations import FUNCTIONS
from tests.compiler.common import assert_gradients_close, calls, check, steps
from tests.ops.oracle import assert_close, in_float64, normal, quick_jit, with_gradients

X, KERNEL, VECTOR = normal((2, 4, 6, 4), (3, 3, 4, 4), 4)


def conv(x, kernel=KERNEL):
    return lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def row(vector):
    return vector[None, None, None]


@st.composite
def convolutions(draw):
    """`conv_general_dilated` with any of its settings, and its operands' shapes."""
    rank, count = draw(st.sampled_from([1, 2, 2, 3])), st.integers(1, 3)
    size, window, stride, spread, dilation = (
        draw(st.tuples(*[st.sampled_from(values)] * rank))
        for values in ([3, 4, 5], [1, 2, 3], [1, 1, 2], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = draw(st.tuples(*[st.tuples(st.integers(-1, 3), st.integers(-1, 3))] * rank))
    axes = zip(size, spread, padding, window, dilation, strict=True)
    assume(all((n - 1) * s + sum(pair) >= (k - 1) * d for n, s, pair, k, d in axes))
    by_feature, by_batch = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]))
    layouts = lax.ConvDimensionNumbers(*(tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)))
    inputs, outputs = draw(count), draw(count) * by_feature * by_batch
    shapes = (draw(count) * by_batch, inputs * by_feature, *size), (outputs, inputs, *window)
    settings = stride, padding, spread, dilation, layouts, by_feature, by_batch
    shapes = [np.take(shape, np.argsort(layout)) for shape, layout in zip(shapes, layouts, strict=False)]
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, *settings), shapes


@pytest.mark.thorough
@settings(max_examples=2 * settings.default.max_examples)
@given(convolutions())
def test_any_convolution_and_the_gradients_that_jax_writes_for_it(case):
    function, args = case[0], normal(*case[1])
    whole = jaxcnn.accelerate(with_gradients(function))
    both = quick_jit(lambda *args: (whole(*args), with_gradients(jaxcnn.accelerate(function))(*args)))
    lowered = both.lower(*args)
    assert "stablehlo.convolution" not in lowered.as_text()
    assert_close(lowered.compile()(*args), (in_float64(quick_jit(with_gradients(function)), *args),) * 2)


def pool(operation, initial, window, strides, padding="SAME", **options):
    return lambda x: lax.reduce_window(x, initial, operation, window, strides, padding, **options)


def channels_first(function):
    return lambda x: function(jnp.moveaxis(x, -1, 1))


LIFTED = {
    "max pool": (pool(lax.max, -np.inf, (1, 3, 2, 1), (1, 2, 1, 1)), ["max pool"]),
    "channels-first pool": (channels_first(pool(lax.max, -np.inf, (1, 1, 2, 2), (1, 1, 2, 2))), ["max pool"]),
    "one example": (lambda x: pool(lax.max, -np.inf, (2, 2, 1), (2, 2, 1))(x[0]), ["max pool"]),
    "mean": (
        lambda x: pool(lax.add, 0.0, (1, 2, 2, 1), (1, 1, 1, 1), window_dilation=(1, 2, 1, 1))(x) / 4,
        ["sum pool"],
    ),
    "product": (lambda x: x @ KERNEL[0, 0].astype(x.dtype), ["dense product"]),
    "matrix first": (
        lambda x: jnp.einsum("oi,nhwi->ohnw", KERNEL[0, 0].astype(x.dtype), x),
        ["transposed dense product"],
    ),
    "scipy": (lambda x: jax.scipy.signal.convolve2d(x[0, ..., 0], x[1, :3, :2, 0]), ["3×2 convolution"]),
    "numpy": (lambda x: jnp.convolve(x.ravel(), x[0, 0, :5, 0]), ["5 convolution"]),
    "repeat": (lambda x: conv(x).repeat(2, 1).repeat(3, 2), ["3×3 convolution", "upsampling"]),
    "resize": (
        lambda x: conv(jax.image.resize(conv(x), (2, 8, 12, 4), "nearest")),
        ["3×3 convolution", "transposed 4×4 convolution"],
    ),
    "upsample": (
        lambda x: conv(ops.upsample(conv(x), (3, 1))),
        ["3×3 convolution", "transposed 5×3 convolution"],
    ),
    "concatenate": (
        lambda x: conv(jnp.concatenate([x[..., :1], jnp.tanh(conv(x, KERNEL[..., :3]))], -1)) + row(VECTOR),
        ["3×3 convolution", "3×3 convolution, tanh", "3×3 convolution, bias, residual"],
    ),
    "norm first": (
        lambda x: conv(jax.nn.relu((x - row(VECTOR)) / row(VECTOR))),
        ["stored norm, relu, 3×3 convolution"],
    ),
    "gate": (lambda x: conv(x) * x[:, :1, :1], ["3×3 convolution", "gate"]),
}


@pytest.mark.parametrize("name", LIFTED)
def test_what_is_lifted(name):
    function, expected = LIFTED[name]
    assert sorted(steps(function, jnp.asarray(X))[0]) == sorted(expected)
    check(function, X)


ACTIVATIONS = [
    ("relu", jax.nn.relu),
    ("relu", lambda x: jnp.maximum(0, x)),
    ("relu6", jax.nn.relu6),
    ("relu6", lambda x: jnp.clip(x, 0.0, 6.0)),
    ("relu6", lambda x: jnp.minimum(jax.nn.relu(x), 6)),
    ("leaky_relu", jax.nn.leaky_relu),
    ("leaky_relu", nn.LeakyReLU(0.3)),
    ("leaky_relu", lambda x: jnp.maximum(x * 0.2, x)),
    ("sigmoid", jax.nn.sigmoid),
    ("sigmoid", lambda x: 1 / (jnp.exp(-x) + 1)),
    ("tanh", jnp.tanh),
    ("silu", lambda x: jax.nn.sigmoid(x) * x),
    ("hard_swish", lambda x: jax.nn.relu6(3 + x) * x / 6),
    ("gelu", lambda x: x / 2 * (1 + lax.erf(x / np.sqrt(2)))),
    ("gelu_tanh", jax.nn.gelu),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))),
]


def test_activations_in_many_spellings_keep_their_derivative_at_a_kink():
    x = np.concatenate([np.arange(-7, 9), *normal(16), [1e-3, -1e-3, 20, -20]], dtype="f").reshape(1, 9, 1, 4)

    def each(inputs):
        pairs = zip(ACTIVATIONS, inputs, strict=True)
        return [function(conv(x, np.eye(4)[None, None])) for (_, function), x in pairs]

    inputs = [x] * len(ACTIVATIONS)
    assert steps(each, inputs) == ([f"1×1 convolution, {name}" for name, _ in ACTIVATIONS], [])
    check(each, inputs)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_activations_whose_constants_are_rounded(dtype):
    for name, function in list(FUNCTIONS.items())[1:]:
        assert steps(lambda x, f=function: f(conv(x)), X.astype(dtype)) == ([f"3×3 convolution, {name}"], [])


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: jnp.where(x > 0, x, 0),  # it takes NaN to zero
        lambda x: x * jax.nn.sigmoid(1.702 * x),
        lambda x: x * jax.nn.sigmoid(lax.stop_gradient(x)),
        lambda x: jnp.maximum(x, 1.5 * x),
    ],
)
def test_what_only_looks_like_an_activation_is_not_taken_for_it(lookalike):
    x = X.copy()
    x[0, 0, 0, 0] = np.nan
    function = with_gradients(lambda x: lookalike(conv(x, np.eye(4)[None, None])))
    assert_close(*quick_jit(lambda x: (jaxcnn.accelerate(function)(x), function(x)))(x))
    check(lambda x: lookalike(conv(x)), X)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-3)


def by_squares(x, axes):
    mean = x.mean(axes, keepdims=True)
    return (x - mean) * (jnp.mean(x * x, axes, keepdims=True) - mean**2 + 1e-3) ** -0.5


def renormalised(x):
    mean, deviation = x.mean((0, 1, 2), keepdims=True), x.std((0, 1, 2), keepdims=True)
    return (x - mean) / deviation * lax.stop_gradient(deviation.clip(0.5, 2)) + 0.1 * mean


NORMS = {
    "batch": (lambda x: standardised(x, (0, 1, 2)), ["3×3 convolution, moments", "norm"]),
    "squares": (lambda x: by_squares(x, (0, 1, 2)), ["3×3 convolution, moments", "norm"]),
    "renorm": (renormalised, ["3×3 convolution, moments", "norm"]),
    "instance": (lambda x: standardised(x, (1, 2)), ["3×3 convolution, bias", "moments", "norm"]),
    "group": (
        lambda x: by_squares(x.reshape(2, 4, 6, 2, 2), (1, 2, 4)).reshape(x.shape),
        ["3×3 convolution, bias", "moments", "norm"],
    ),
    "layer": (lambda x: standardised(x, 3), ["3×3 convolution, bias", "layer norm"]),
    "layer by squares": (lambda x: by_squares(x, 3), ["3×3 convolution, bias", "layer norm"]),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_by_hand(name):
    def function(x, bias, scale, shift):
        return NORMS[name][0](conv(x) + row(bias)) * row(scale) + row(shift)

    args = X, *normal(4, 4, 4, seed=1)
    assert steps(function, *args) == (NORMS[name][1], [])
    check(function, *args)


def test_a_loss_on_a_norms_statistics_has_its_gradient():
    def function(x):
        y = conv(x)
        return standardised(y, (0, 1, 2)), y.var((0, 1, 2)), y.mean((0, 1, 2)), (y * y).sum((1, 2))

    check(function, X)


def test_a_norm_written_about_the_mean_stays_right_at_a_mean_of_10_000():
    def function(x):
        return standardised(conv(x, np.eye(4)[None, None]), (0, 1, 2))

    x = X + np.float32(1e4)
    assert_close(
        quick_jit(jaxcnn.accelerate(function))(x), in_float64(function, x), 1e-3
    )  # a float32's steps


def test_channels_first_code_is_transposed_at_its_ends():
    def function(x, kernel, bias):
        for _ in range(2):
            x = lax.conv(x, kernel, (1, 1), "SAME") + bias[None, :, None, None]
            x = jnp.concatenate(
                [jax.nn.elu(x[:, :2]), jnp.pad(x[:, 2:, 1:], [(0, 0), (0, 0), (0, 1), (0, 0)])], 1
            )
            x = pool(lax.max, -np.inf, (1, 1, 2, 2), (1, 1, 1, 1))(standardised(x[..., ::-1], (0, 2, 3)))
        return x

    args = X.transpose(0, 3, 1, 2), KERNEL.transpose(3, 2, 0, 1), VECTOR
    assert steps(function, *args)[1].count("transpose") == 2
    check(function, *args)


def test_around_a_whole_step_no_convolution_or_pool_is_left():
    def loss(kernel, x):
        y = pool(lax.max, -np.inf, (1, 2, 2, 1), (1, 2, 2, 1))(jax.nn.relu(conv(x, kernel)))
        y = lax.conv_transpose(standardised(conv(y, kernel), (0, 1, 2)), kernel, (2, 2), "SAME")
        return jnp.sin(y).sum()

    step = jaxcnn.accelerate(jax.grad(loss, (0, 1)))
    assert not calls(step, KERNEL, X).keys() & {"convolution", "reduce-window", "select-and-scatter"}
    assert_gradients_close(
        quick_jit(step)(KERNEL, X), in_float64(quick_jit(jax.grad(loss, (0, 1))), KERNEL, X)
    )


def test_16_bit_arrays_keep_their_type():
    def function(x):
        return jax.nn.relu(conv(x) + row(VECTOR).astype(x.dtype))

    y = quick_jit(jaxcnn.accelerate(function))(X.astype(jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert_close(y, function(X), 2e-2)


def test_explain_names_the_method_and_says_why_xla_runs_the_rest():
    def function(x, kernel, counts):
        with jax.named_scope("block"):
            y = jnp.sin(conv(x, kernel))
        return y, lax.conv(counts, counts, (1,), "SAME")

    table = jaxcnn.explain(
        function, np.ones((8, 16, 16, 64), "f"), np.ones((3, 3, 64, 64), "f"), np.ones((1, 1, 3), "i")
    )
    assert table[0] == ("block", "3×3 convolution", "8×16×16×64", "convolve: Winograd")
    assert [row.runs_on for row in table[1:]] == [
        "XLA: no kernel does this here",
        "XLA: the kernels have no int32",
    ]
    assert "1 on the kernels; 2 on XLA" in str(table)
