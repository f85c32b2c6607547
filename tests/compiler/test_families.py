"""How many kernels each family calls, so that a fusion cannot be lost unnoticed."""

import jax
import jax.numpy as jnp
import pytest

from jaxcnn import models
from jaxcnn.kernels.conv import costs
from tests.compiler.common import calls
from tests.models.test_registry import SMALL

SMALL_SUMS = "add_rows", "combine"  # whether these are needed depends on the CPU's vectors
# The convolution kernel's calls and all others': in inference, and in the gradient by the weights.
CALLS = {
    "alexnet": [7, 3, 12, 18],
    "cnn_lstm": [4, 0, 6, 6],
    "convnet": [3, 2, 4, 10],
    "convnext_tiny": [9, 5, 16, 28],
    "convnextv2_atto": [5, 5, 8, 21],
    "densenet121": [8, 3, 14, 24],
    "ecaresnet26t": [15, 3, 28, 44],
    "efficientnet_b0": [12, 2, 24, 40],
    "googlenet": [10, 3, 18, 34],
    "lenet5": [5, 2, 8, 12],
    "mobilenet_v2": [7, 0, 14, 22],
    "mobilenet_v3_small": [13, 2, 26, 43],
    "mobilenetv4_conv_small": [6, 0, 12, 18],
    "regnety_002": [8, 1, 14, 26],
    "resnet20": [7, 0, 12, 22],
    "resnet50": [6, 1, 10, 18],
    "unet": [9, 1, 16, 22],
    "vgg11": [5, 2, 8, 16],
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SMALL)
def test_kernel_calls(name, monkeypatch):
    monkeypatch.setattr(costs, "of_method", lambda work: work.method)  # col2im, on some CPUs, would add calls
    (*sizes, channels), options = SMALL[name]
    model = models.create(name, num_classes=3, **options)
    x = jax.ShapeDtypeStruct((2, *(max(size, 32) for size in sizes), channels), jnp.float32)
    params, state = jax.eval_shape(model.init, jax.random.key(0), x)

    def loss(params, state, x):
        return model.apply(params, state, x, train=True, key=jax.random.key(0))[0].sum()

    counts = []
    for function in model.apply, jax.grad(loss):
        found = calls(function, params, state, x)
        assert not found.keys() & {"convolution", "reduce-window", "select-and-scatter"}
        counts += found.pop("convolve"), sum(n for kernel, n in found.items() if kernel not in SMALL_SUMS)
    assert counts == CALLS[name]
