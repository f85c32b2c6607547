import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxcnn import JaxcnnError, nn, ops, reference
from jaxcnn.ops import filters
from tests.ops.oracle import assert_close, normal, quick_jit

KEY = jax.random.key(0)
(X,) = normal((2, 7, 6, 4))


def random_weights(layer, x):
    params, state = jax.eval_shape(layer.init, KEY, x)
    shapes, tree = jax.tree.flatten(params)
    params = jax.tree.unflatten(tree, normal(*[s.shape for s in shapes], seed=1))
    return params, jax.tree.map(lambda s: np.ones(s.shape, s.dtype), state)


def affine(y, params):
    return y + jnp.broadcast_to(params["bias"], y.shape)


def excite(p, x):
    hidden = jax.nn.silu(affine(x.mean((1, 2)) @ p["reduce"]["kernel"], p["reduce"]))
    return x * jax.nn.hard_sigmoid(affine(hidden @ p["expand"]["kernel"], p["expand"]))[:, None, None]


def separable(p, x):
    x = reference.conv(x, p["depthwise"]["kernel"], stride=2, groups=4)
    return affine(x @ p["pointwise"]["kernel"][0, 0], p["pointwise"])


def channel_attention(p, x):
    means = jax.vmap(lambda row: jnp.correlate(row, p["kernel"].ravel(), "same"))(x.mean((1, 2)))
    return x / (1 + jnp.exp(-means))[:, None, None]


def response_norm(p, x):
    norms = jnp.linalg.norm(x, axis=(1, 2), keepdims=True)
    return x + affine(x * norms / (norms.mean(-1, keepdims=True) + 0.5) * p["scale"][None, None, None], p)


def inception(p, x):
    def branch(name, x):
        for conv in p[name].values():
            x = jax.nn.relu(affine(reference.conv(x, conv["kernel"]), conv))
        return x

    pooled = reference.max_pool(x, 3, stride=1, padding="same")
    return jnp.concatenate(
        [*(branch(n, x) for n in ("single", "small", "large")), branch("pooled", pooled)], -1
    )


def like(function, **settings):
    return lambda p, x: function(x, **p, **settings)


def like_conv(function, **settings):
    return lambda p, x: affine(function(x, p["kernel"], **settings), p)


SLIDE = {"stride": 2, "padding": 1, "dilation": (1, 2)}
MEANINGS = {
    nn.Conv(6, 3, groups=2, pad_mode="wrap", flip=True, **SLIDE): like_conv(
        reference.conv, groups=2, pad_mode="wrap", flip=True, **SLIDE
    ),
    nn.ConvTranspose(6, 3, groups=2, output_padding=1, **SLIDE): like_conv(
        reference.conv_transpose, groups=2, output_padding=1, **SLIDE
    ),
    nn.DepthwiseConv(3, multiplier=2, **SLIDE): like_conv(reference.conv, groups=4, **SLIDE),
    nn.SeparableConv(5, 3, multiplier=2, stride=2): separable,
    nn.Dense(3): lambda p, x: affine(x @ p["kernel"], p),
    nn.MaxPool(3, ceil_mode=True, **SLIDE): like(reference.max_pool, window=3, ceil_mode=True, **SLIDE),
    nn.AvgPool(3, count_include_pad=True, **SLIDE): like(
        reference.avg_pool, window=3, count_include_pad=True, **SLIDE
    ),
    nn.AdaptiveAvgPool([3, 4]): like(reference.adaptive_avg_pool, size=(3, 4)),
    nn.AdaptiveMaxPool(3): like(reference.adaptive_max_pool, size=3),
    nn.GlobalAvgPool(): like(reference.global_avg_pool),
    nn.GlobalMaxPool(): like(reference.global_max_pool),
    nn.SpatialPyramidPool([1, 3], mode="avg"): like(
        reference.spatial_pyramid_pool, levels=[1, 3], mode="avg"
    ),
    nn.BlurPool(4, stride=3): like(reference.blur_pool, window=4, stride=3),
    nn.Upsample(3, method="linear"): like(reference.upsample, factor=3, method="linear"),
    nn.BatchNorm(eps=0.5): like(reference.batch_norm, mean=1, variance=1, eps=0.5),
    nn.GroupNorm(2, eps=0.5): like(reference.group_norm, groups=2, eps=0.5),
    nn.LayerNorm(eps=0.5): like(reference.layer_norm, eps=0.5),
    nn.LocalResponseNorm(3, alpha=1, k=2): like(reference.local_response_norm, size=3, alpha=1, k=2),
    nn.LayerScale(): lambda p, x: x * p["scale"][None, None, None],
    nn.SqueezeExcite(3, activation=nn.SiLU(), gate=nn.HardSigmoid()): excite,
    nn.EfficientChannelAttention(3): channel_attention,
    nn.GlobalResponseNorm(eps=0.5): response_norm,
    nn.Inception(1, (2, 3), (2, 4), 5, norm=None): inception,
    nn.Flatten(): lambda p, x: x.reshape(2, -1),
    nn.Identity(): lambda p, x: x,
    nn.Dropout(): lambda p, x: x,
    nn.StochasticDepth(): lambda p, x: x,
    nn.LeakyReLU(0.2): lambda p, x: np.maximum(X, 0.2 * X),
    nn.ELU(): lambda p, x: np.where(X > 0, X, np.expm1(X)),
    nn.Sigmoid(): lambda p, x: scipy.special.expit(X),
    nn.HardSigmoid(): lambda p, x: np.clip(X / 6 + 0.5, 0, 1),
    nn.Tanh(): lambda p, x: np.tanh(X),
    nn.Softmax(): lambda p, x: scipy.special.softmax(X, -1),
}
each_layer = pytest.mark.parametrize("layer", MEANINGS, ids=lambda layer: type(layer).__name__)


@each_layer
def test_a_layer_does_what_its_settings_say(layer):
    params, state = random_weights(layer, X)
    assert_close(*quick_jit(lambda x: (layer.apply(params, state, x)[0], MEANINGS[layer](params, x)))(X))


@each_layer
def test_a_layer_computes_in_bfloat16_with_float32_weights(layer):
    x = X.astype(jnp.bfloat16)
    params, state = jax.eval_shape(layer.init, KEY, x)
    y, state = jax.eval_shape(lambda *args: layer.apply(*args, train=True, key=KEY), params, state, x)
    assert y.dtype == jnp.bfloat16
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((params, state)))


def test_response_norm_starts_as_the_identity_and_has_a_gradient_at_zero():
    layer = nn.GlobalResponseNorm()
    weights = layer.init(KEY, X)
    gradient = quick_jit(jax.grad(lambda x: layer.apply(*weights, x)[0].sum()))(np.zeros_like(X))
    np.testing.assert_array_equal(gradient, np.ones_like(X))


@each_layer
def test_a_layer_is_frozen_settings(layer):
    assert dataclasses.replace(layer) == layer
    assert nn.map_layers(lambda path, inner: inner, layer) == layer
    for field in dataclasses.fields(layer):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(layer, field.name, None)


@pytest.mark.parametrize("reverse", [False, True])
def test_lstm_gives_the_sequence_or_its_end(reverse):
    x, layer = X[:, 0, :3], nn.LSTM(5, reverse=reverse)
    params, _ = jax.jit(layer.init)(KEY, x)
    outputs, _ = jax.jit(lambda x: reference.lstm(x, **params, reverse=reverse))(x)
    assert_close(jax.jit(layer.apply)(params, {}, x)[0], outputs[:, 0 if reverse else -1])
    assert_close(jax.jit(dataclasses.replace(layer, return_sequences=True).apply)(params, {}, x)[0], outputs)
    assert params["bias"].tolist() == [0] * 5 + [1] * 5 + [0] * 10
    assert jax.eval_shape(layer.apply, params, {}, x.astype(jnp.bfloat16))[0].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("layer", "gain"),
    [
        (nn.Conv(96, 3, padding="valid"), 2),
        (nn.ConvTranspose(96, 3, groups=2), 2),
        (nn.ConvTranspose(96, 2, stride=2), 2),
        (nn.DepthwiseConv(3, multiplier=8, padding="valid"), 2),
        (nn.SeparableConv(96, 3, padding="valid"), 2),
        (nn.Dense(96), 1),
    ],
    ids=str,
)
def test_default_weights_keep_the_signals_scale(layer, gain):
    y = quick_jit(lambda x: layer.apply(*layer.init(KEY, x), x)[0])(*normal((1, 20, 20, 24)))
    assert np.var(y) == pytest.approx(gain, rel=0.2)  # a ReLU halves it again


@pytest.mark.parametrize(
    ("name", "bank"),
    [
        ("sobel", filters.sobel()),
        ("laplacian", filters.laplacian()),
        ("box", filters.box(4)),
        ("binomial", filters.binomial(3)),
        ("gaussian", filters.gaussian(5)),
        ("haar", filters.haar()),
    ],
)
def test_a_depthwise_conv_can_start_as_a_filter_bank(name, bank):
    layer = nn.DepthwiseConv(bank.shape[:2], multiplier=bank.shape[-1], kernel_init=name)
    assert_close(*quick_jit(lambda x: (layer.apply(*layer.init(KEY, x), x)[0], filters.apply(x, bank)))(X))


def test_a_conv_that_starts_as_gabor_filters_sees_the_grey_image():
    layer = nn.Conv(8, 5, kernel_init="gabor")
    grey = ops.conv(X.mean(-1, keepdims=True), filters.gabor(5, 4))
    assert_close(layer.apply(*layer.init(KEY, X), X)[0], grey)


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.StochasticDepth(0.25)], ids=repr)
def test_dropping_keeps_the_mean_and_follows_the_key(layer):
    drop = jax.jit(lambda key: layer.apply({}, {}, jnp.ones((4000, 2, 3)), train=True, key=key)[0])
    y = np.asarray(drop(KEY))
    assert np.unique(y).tolist() == pytest.approx([0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.03)
    assert (np.ptp(y, axis=(1, 2)) == 0).all() == isinstance(layer, nn.StochasticDepth)
    assert (drop(KEY) == y).all()
    assert (drop(jax.random.key(1)) != y).any()


def test_dropping_everything_gives_zeros():
    assert not nn.Dropout(1).apply({}, {}, X, train=True, key=KEY)[0].any()


@pytest.mark.parametrize("decay", [0, 0.75, 1])
def test_decay_is_the_share_of_the_running_statistics_that_is_kept(decay):
    layer, x = nn.BatchNorm(decay=decay), np.float32([[9999], [10001]])
    _, state = layer.apply(*layer.init(KEY, x), x, train=True)
    assert_close(
        state, {"mean": np.array([(1 - decay) * 1e4]), "variance": np.array([decay + (1 - decay) * 2])}
    )


def test_frozen_batch_norm_uses_and_keeps_its_statistics():
    layer = nn.BatchNorm(frozen=True)
    params, state = random_weights(layer, X)
    y, new_state = layer.apply(params, state, X, train=True)
    jax.tree.map(np.testing.assert_array_equal, (y, new_state), (layer.apply(params, state, X)[0], state))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv(0, 3), "features=0"),
        (lambda: nn.Conv(8, 3, kernel_init="he_norml"), "Did you mean 'he_normal'"),
        (lambda: nn.DepthwiseConv(3, multiplier=0), "multiplier=0"),
        (lambda: nn.SeparableConv(2.5, 3), "features=2.5"),
        (lambda: nn.Inception(1, (2, 3, 4), (2, 3), 4), "small="),
        (lambda: nn.SqueezeExcite(0.25), "hidden=0.25"),
        (lambda: nn.SqueezeExcite(gate="sigmoid"), "not a layer"),
        (lambda: nn.GroupNorm(0), "groups=0"),
        (lambda: nn.LayerNorm(eps=-1), "eps=-1"),
        (lambda: nn.BatchNorm(decay=2), "decay=2"),
        (lambda: nn.StochasticDepth(1.5), "rate=1.5"),
        (lambda: nn.LSTM(0), "features=0"),
    ],
)
def test_a_bad_setting_is_refused_at_once(make, message):
    with pytest.raises(JaxcnnError, match=message):
        make()


def test_dropout_draws_are_independent_across_cells_and_keys():
    def dropped(seed):
        return (
            nn.Dropout(0.5).apply({}, {}, jnp.ones((64, 1024)), train=True, key=jax.random.key(seed))[0] - 1
        )

    masks = np.asarray(jax.vmap(dropped)(jnp.arange(8)))  # ±1
    others = [np.roll(masks, 2**power, axis) for axis, n in enumerate((3, 6, 10)) for power in range(n)]
    correlations = [(masks * other).mean((1, 2)) for other in [1, *others]]
    assert np.abs(correlations).max() < 4.5 / masks[0].size ** 0.5
