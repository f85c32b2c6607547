import jax
import numpy as np
import pytest

from jaxcnn import models
from jaxcnn.data import Preprocessing


@pytest.fixture(scope="session")
def trained_from():
    """Makes a `Trained`, by default with random weights, three classes and no preprocessing."""

    def make(model, shape=(6, 6, 3), weights=None, classes=("a", "b", "c"), preprocessing=None, seed=0):
        if weights is None:  # NumPy's numbers cost no compilation
            random = np.random.RandomState(seed)
            params, state = jax.eval_shape(model.init, jax.random.key(0), np.zeros((2, *shape), np.float32))
            weights = (
                jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype(leaf.dtype), params),
                jax.tree.map(lambda leaf: random.uniform(0.5, 1, leaf.shape).astype(leaf.dtype), state),
            )
        preprocessing = preprocessing or Preprocessing(shape, dtype="float32", white=None)
        return models.Trained(model, *weights, classes, preprocessing)

    return make


@pytest.fixture(scope="session")
def classifier(trained_from):
    """A small classifier of 6×6 colour images."""
    preprocessing = Preprocessing((6, 6, 3), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4), crop_pct=0.75)
    return trained_from(models.create("convnet", 3, widths=(4,)), preprocessing=preprocessing)
