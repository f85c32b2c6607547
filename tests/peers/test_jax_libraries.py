"""`accelerate` on the other libraries, and on models that their authors wrote."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest

import jaxcnn
from benchmarks.libraries import in_keras
from tests.compiler.common import steps
from tests.compiler.test_libraries import KEY, check_library
from tests.ops.oracle import assert_close, normal, quick_jit

X = jnp.asarray(*normal((4, 75, 75, 3)))
pytestmark = pytest.mark.usefixtures("rank_promotion")


@pytest.fixture
def rank_promotion():
    with jax.numpy_rank_promotion("allow"):  # Keras relies on it
        yield


@pytest.mark.parametrize("name", ["functions", "own layers", "NNX", "Haiku", "Keras"])
def test_library(name):
    check_library(name)


def check_model(apply, params, state):
    for train in False, True:
        assert not {"conv_general_dilated", "reduce_window_max", "mul"} & set(
            steps(apply, params, state, X, KEY, train)[1]
        )
    expected, got = (
        quick_jit(lambda x, f=f: f(params, state, x, KEY, True)[0])(X)
        for f in (apply, jaxcnn.accelerate(apply))
    )
    assert_close(got, expected, 2e-3)  # tens of BatchNorms over a few cells magnify either side's rounding


@pytest.mark.parametrize("make", [lambda: hk.nets.ResNet18(5, resnet_v2=True), hk.nets.MobileNetV1])
def test_haikus_own_models(make):
    network = hk.transform_with_state(lambda x, train: make()(x, train))
    weights = quick_jit(lambda key: network.init(key, X, True))(KEY)
    check_model(lambda params, state, x, key, train: network.apply(params, state, key, x, train), *weights)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50"])
def test_keras_own_models(name):
    network = getattr(in_keras.keras.applications, name)(
        weights=None, include_top=False, input_shape=X.shape[1:]
    )
    init, apply = in_keras.functions_of(network)
    check_model(apply, *init(KEY))
