import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcnn import JaxcnnError, ShapeError, nn
from tests.ops.oracle import assert_close, normal

KEY = jax.random.key(0)
(X,) = normal((2, 8, 8, 3))
BLOCK = nn.Residual(nn.Sequential(nn.Conv(4, 3), nn.BatchNorm()), nn.Conv(4, 1, use_bias=False))
MODEL = nn.Sequential(
    stage=nn.Sequential(BLOCK, nn.ReLU(), nn.MaxPool(4)), flat=nn.Flatten(), head=nn.Dense(2)
)


def paths(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)
    }


def shapes_of(model, x=X):
    return jax.eval_shape(model.init, KEY, x)


def test_paths_are_readable():
    params, state = shapes_of(MODEL)
    block = ["conv0/kernel", "conv0/bias", "batch_norm0/scale", "batch_norm0/bias", "shortcut/kernel"]
    assert paths(params) == {"head/kernel", "head/bias", *(f"stage/residual0/{path}" for path in block)}
    assert paths(state) == {"stage/residual0/batch_norm0/mean", "stage/residual0/batch_norm0/variance"}


def test_a_layers_weights_depend_on_its_path_and_not_on_its_neighbours():
    short, _ = nn.Sequential(a=nn.Dense(3), b=nn.Dense(3)).init(KEY, X)
    long, _ = nn.Sequential(nn.Dense(3), a=nn.Dense(3)).init(KEY, X.shape)
    np.testing.assert_array_equal(short["a"]["kernel"], long["a"]["kernel"])
    assert (short["a"]["kernel"] != short["b"]["kernel"]).all()


def test_concat_joins_its_branches_in_order():
    model = nn.Concat(nn.Lambda(jnp.negative), nn.Identity(), nn.ReLU())
    assert_close(model.apply({}, {}, X)[0], np.concatenate([-X, X, X.clip(0)], -1))


def test_each_random_layer_draws_its_own_numbers():
    y, _ = nn.Concat(nn.Dropout(), nn.Dropout()).apply({}, {}, X, train=True, key=KEY)
    assert (y[..., :3] != y[..., 3:]).any()


def test_your_own_layer_gets_its_weights_state_mode_and_key():
    @dataclasses.dataclass(frozen=True)
    class Counter(nn.Layer):
        def init(self, key, x):
            return {"gain": jnp.full(x.shape[-1], 2.0)}, {"calls": jnp.zeros(())}

        def apply(self, params, state, x, *, train=False, key=None):
            assert key is not None or not train
            return x * params["gain"][None, None, None], {"calls": state["calls"] + train}

    model = nn.Sequential(nn.ReLU(), nn.Residual(Counter()))
    y, state = model.apply(*model.init(KEY, X), X, train=True, key=KEY)
    assert_close((y, state), (3 * X.clip(0), {"residual0": {"body": {"calls": 1}}}))


def test_map_layers_reaches_inside_blocks_and_keeps_the_paths():
    def change(path, layer):
        return {nn.BatchNorm(): nn.BatchNorm(frozen=True), nn.ReLU(): nn.GELU()}.get(layer, layer)

    model = nn.Sequential(
        BLOCK, nn.Inception(1, (1, 1), (1, 1), 1), nn.SqueezeExcite(), nn.SeparableConv(2, 3)
    )
    changed, seen = nn.map_layers(change, model), []
    nn.map_layers(lambda path, layer: seen.append(layer) or layer, changed)
    assert [seen.count(layer) for layer in (nn.BatchNorm(frozen=True), nn.GELU(), nn.ReLU())] == [7, 7, 0]
    assert shapes_of(changed) == shapes_of(model)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 3, 8, 8), r"layer stage/residual0/conv0: got shape \(2, 3, 8, 8\).* needs 3\..*channels-first"),
        ((8, 8, 3), r"layer stage/residual0/conv0: .*x\[None\]"),
        ((2, 3, 3, 3), r"layer stage/max_pool0: got spatial size \(3, 3\).* at least \(4, 4\)"),
        ((2, 12, 12, 3), r"layer head: got shape \(2, 36\) but needs a last axis of size 16"),
    ],
)
def test_input_that_does_not_fit_the_weights_names_the_layer(shape, message):
    with pytest.raises(ShapeError, match=message):
        jax.eval_shape(MODEL.apply, *shapes_of(MODEL), *normal(shape))


@pytest.mark.parametrize(
    "layer",
    [
        nn.DepthwiseConv(3),
        nn.SeparableConv(4, 3),
        nn.ConvTranspose(4, 3),
        nn.BatchNorm(),
        nn.GroupNorm(1),
        nn.LayerNorm(),
        nn.LayerScale(),
        nn.SqueezeExcite(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_channels_first_input_gets_a_hint(layer):
    model = nn.Sequential(first=layer)
    with pytest.raises(ShapeError, match=r"layer first.*channels-first"):
        jax.eval_shape(model.apply, *shapes_of(model), np.moveaxis(X, -1, 1))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Residual(nn.Conv(5, 3)), r"layer outer/inner: got \(2, 8, 8, 5\).*nn.Conv\(5, 1\)"),
        (nn.Concat(nn.MaxPool(2), nn.Identity()), "layer outer/inner: .*same stride"),
        (nn.Conv(4, 3, groups=2), "layer outer/inner: .*groups=2"),
        (nn.GroupNorm(2), "layer outer/inner: .*groups=2"),
        (nn.LSTM(2), r"layer outer/inner: .*\(batch, time, channels\)"),
        (nn.SeparableConv(4, 9, padding="valid"), "layer outer/inner/depthwise: "),
        (nn.Conv(4, 5, kernel_init="sobel"), r"layer outer/inner: .*need \(3, 3\)"),
    ],
)
def test_init_names_the_layer_that_does_not_fit(layer, message):
    with pytest.raises(ShapeError, match=message):
        nn.Sequential(outer=nn.Sequential(inner=layer)).init(KEY, X)


def test_swapped_params_and_state_are_noticed():
    with pytest.raises(ShapeError, match="in that order"):
        jax.eval_shape(MODEL.apply, *reversed(shapes_of(MODEL)), X)


def test_training_needs_a_key_and_two_values_per_channel():
    with pytest.raises(JaxcnnError, match=r"layer dropout0: .*key="):
        nn.Sequential(nn.Dropout()).apply({}, {}, X, train=True)
    with pytest.raises(ShapeError, match="one value per channel"):
        nn.BatchNorm().apply(*nn.BatchNorm().init(KEY, X), X[:1, :1, :1], train=True)


@pytest.mark.parametrize("wrong", [nn.ReLU, [nn.ReLU()], jax.nn.relu])
def test_only_layers_make_a_model(wrong):
    with pytest.raises(JaxcnnError, match="not a layer"):
        nn.Sequential(wrong)
