import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcnn import JaxcnnError, nn, ops
from jaxcnn.analysis import activations, grad_cam, saliency, shift_consistency

X = np.random.default_rng(0).standard_normal((3, 8, 8, 2)).astype("float32")
MODEL = nn.Sequential(nn.Conv(4, 3, stride=2), nn.ReLU(), nn.GlobalAvgPool(), head=nn.Dense(5))


def weights_of(model):
    blank = jax.eval_shape(model.init, jax.random.key(0), X)
    random = np.random.default_rng(1)
    return jax.tree.map(lambda w: random.standard_normal(w.shape).astype("float32"), blank)


def compiled(function, model, *args, **settings):
    return jax.jit(lambda *arrays: function(model, *arrays, **settings))(*weights_of(model), X, *args)


@dataclasses.dataclass(frozen=True)
class Recomputed(nn.Layer):
    inner: nn.Layer

    @property
    def children(self):
        return {"inner": self.inner}

    def with_children(self, children):
        return Recomputed(**children)

    def init(self, key, x):
        return self.inner.init(key, x)

    def apply(self, params, state, x, *, train=False, key=None):
        return jax.checkpoint(self.inner.apply)(params, state, x)


def test_activations_are_those_before_fusion():
    found, conv = compiled(activations, MODEL), weights_of(MODEL)[0]["conv0"]
    expected = np.asarray(ops.conv(X, conv["kernel"], stride=2)) + conv["bias"]
    assert set(found) == set(MODEL.children)
    np.testing.assert_allclose(found["conv0"], expected, atol=1e-5)
    np.testing.assert_allclose(found["relu0"], expected.clip(0), atol=1e-5)


def test_activations_get_out_of_a_checkpoint():
    found = compiled(
        activations, nn.Sequential(own=Recomputed(nn.Sequential(nn.Tanh()))), paths="own/inner/tanh0"
    )
    np.testing.assert_allclose(found["own/inner/tanh0"], np.tanh(X), atol=1e-6)


def test_saliency_of_a_linear_model_is_its_weights():
    model = nn.Sequential(nn.Flatten(), nn.Dense(5), nn.Softmax())
    kernel = weights_of(model)[0]["dense0"]["kernel"].T.reshape(5, 8, 8, 2)
    found = compiled(saliency, model, np.array([4, 0, 2]))
    np.testing.assert_allclose(found, np.abs(kernel[[4, 0, 2]]).max(-1), rtol=1e-5)


def test_grad_cam_before_a_global_pool_is_the_class_activation_map():
    found = compiled(activations, MODEL)
    kernel = weights_of(MODEL)[0]["head"]["kernel"][:, np.argmax(found["head"], -1)]
    cam = np.einsum("nhwc,cn->nhw", found["relu0"], kernel).clip(0)
    cam = np.asarray(jax.image.resize(cam, (3, 8, 8), "linear"))
    np.testing.assert_allclose(compiled(grad_cam, MODEL), cam / cam.max((1, 2), keepdims=True), atol=1e-5)


def test_shift_consistency_against_rolling_by_hand():
    model = nn.Sequential(nn.Flatten(), nn.Dense(3))
    predict = jax.jit(lambda x: jax.nn.softmax(model.apply(*weights_of(model), x)[0]))
    still = np.asarray(predict(X))
    moved = np.array([predict(np.roll(X, by, axis)) for by in (-2, -1, 1, 2) for axis in (1, 2)])
    found = shift_consistency(model, *weights_of(model), X, pad_mode="wrap", batch_size=2)
    assert 0 < found.agreement == (moved.argmax(-1) == still.argmax(-1)).mean() < 1
    assert found.change == pytest.approx(np.abs(moved - still).sum(-1).mean() / 2, abs=1e-5)


def test_an_invariant_model_is_consistent():
    model = nn.Sequential(nn.Conv(4, 3, pad_mode="wrap"), nn.ReLU(), nn.GlobalAvgPool())
    found = shift_consistency(model, *weights_of(model), X, pad_mode="wrap")
    assert (found.agreement, found.change) == (1, pytest.approx(0, abs=1e-5))


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (activations, {"paths": "conv"}, "Did you mean 'conv0'"),
        (grad_cam, {"layer": "head"}, "no feature map"),
        (grad_cam, {"target": 5}, "from 0 to 4"),
        (saliency, {"target": "cat"}, "class indices"),
        (saliency, {"target": [0, 1]}, "or 3 of them"),
    ],
)
def test_mistakes_are_named(function, settings, message):
    with pytest.raises(JaxcnnError, match=message):
        compiled(function, MODEL, **settings)


def test_a_traced_target_out_of_range_gives_nan():
    assert np.isnan(compiled(saliency, MODEL, jnp.array(9))).any()
