"""bfloat16's errors beside PyTorch's. Needs the `bench` extra; `pytest -rP` shows the ratios."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from jaxcnn import ops
from tests.ops.oracle import normal
from tests.peers.test_torch_operators import torch_layout


def convolution(inputs, outputs, side, stride=1, groups=1):
    options = {"stride": stride, "padding": side // 2, "groups": groups}
    return (
        lambda x, kernel: ops.conv(x, kernel, **options),
        lambda x, kernel: functional.conv2d(x, torch_layout(kernel), **options),
        [(4, 28, 28, inputs), (side, side, inputs // groups, outputs)],
    )


CASES = {
    "1×1": convolution(256, 64, 1),
    "3×3": convolution(64, 64, 3),
    "5×5": convolution(32, 32, 5),
    "stem": convolution(3, 32, 7, stride=2),
    "grouped": convolution(64, 64, 3, groups=16),
    "depthwise": convolution(48, 48, 3, groups=48),
    "average pool": (lambda x: ops.avg_pool(x, 3), lambda x: functional.avg_pool2d(x, 3), [(4, 27, 27, 16)]),
    "batch norm": (
        ops.batch_norm,
        lambda x, *affine: functional.batch_norm(x, None, None, *affine, training=True),
        [(4, 28, 28, 24), 24, 24],
    ),
    "layer norm": (
        ops.layer_norm,
        lambda x, *affine: functional.layer_norm(x.movedim(1, -1), [96], *affine).movedim(-1, 1),
        [(4, 14, 14, 96), 96, 96],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_at_most_twice_pytorchs(name):
    ours, theirs, shapes = CASES[name]
    args = [
        arg.astype(jnp.bfloat16) for arg in normal(*shapes)
    ]  # so that only the operator's rounding counts
    value, pull_back = jax.vjp(ours, *args)
    cotangent = normal(value.shape, seed=1)[0].astype(jnp.bfloat16)

    def in_torch(dtype):
        tensors = [torch.tensor(np.float32(arg), dtype=dtype, requires_grad=True) for arg in args]
        y = theirs(tensors[0].movedim(-1, 1), *tensors[1:]).movedim(1, -1)
        gradients = torch.autograd.grad(y, tensors, torch.tensor(np.float32(cotangent), dtype=dtype))
        return [result.detach().double().numpy() for result in (y, *gradients)]

    results = zip(
        [value, *pull_back(cotangent)], in_torch(torch.bfloat16), in_torch(torch.float64), strict=True
    )
    ratios = [np.linalg.norm(np.float64(a) - exact) / np.linalg.norm(b - exact) for a, b, exact in results]
    print(name, np.round(ratios, 2))
    assert max(ratios) <= 2
