"""Every transform on every operator and on a small model. One function holds them all, to compile once."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcnn
from jaxcnn import nn, ops, reference
from tests.ops.oracle import BACKENDS, assert_close, in_float64, normal, quick_jit

MODEL = nn.Sequential(
    nn.Conv(4, 3),
    nn.BatchNorm(),
    nn.ReLU(),
    nn.MaxPool(2),
    nn.Residual(nn.DepthwiseConv(3)),
    nn.SiLU(),
    nn.Conv(4, 1, use_bias=False),
    nn.LayerScale(),
    nn.SiLU(),
    nn.Conv(4, 1, use_bias=False),
    nn.Flatten(),
    nn.Dense(3, use_bias=False),
)


def model(lib, x, kernel, scale, shift, depthwise, bias, dense):
    if lib is reference:
        x = lib.max_pool(jax.nn.relu(lib.batch_norm(lib.conv(x, kernel), scale, shift)), 2)
        x = jax.nn.silu(x + lib.conv(x, depthwise, groups=4) + bias[None, None, None])
        x = lib.conv(jax.nn.silu(lib.conv(x, kernel[:1, :1]) * scale[None, None, None]), kernel[2:, 2:])
        return x.reshape(len(x), len(dense)) @ dense
    params = {
        "conv0": {"kernel": kernel, "bias": np.ones(4)},
        "batch_norm0": {"scale": scale, "bias": shift},
        "residual0": {"body": {"kernel": depthwise, "bias": bias}},
        "conv1": {"kernel": kernel[:1, :1]},
        "layer_scale0": {"scale": scale},
        "conv2": {"kernel": kernel[2:, 2:]},
        "dense0": {"kernel": dense},
    }
    state = {"batch_norm0": {"mean": jnp.zeros(4), "variance": jnp.ones(4)}}
    return MODEL.apply(params, state, x, train=True)[0]


# name: (function, the shapes of its weights)
CASES = {
    "conv": (lambda lib, x, k: lib.conv(x, k, stride=(2, 1)), (3, 2, 4, 3)),
    "grouped": (lambda lib, x, k: lib.conv(x, k, groups=2, dilation=2, pad_mode="edge"), (2, 2, 2, 6)),
    "conv_transpose": (lambda lib, x, k: lib.conv_transpose(x, k, stride=2), (3, 3, 2, 4)),
    "max_pool": (lambda lib, x: lib.max_pool(x, 2, dilation=(2, 1), ceil_mode=True),),
    "avg_pool": (lambda lib, x: lib.avg_pool(x, 3, stride=2, padding=1),),
    "adaptive_avg_pool": (lambda lib, x: lib.adaptive_avg_pool(x, 2),),
    "adaptive_max_pool": (lambda lib, x: lib.adaptive_max_pool(x, 2),),
    "global_avg_pool": (lambda lib, x: lib.global_avg_pool(x),),
    "global_max_pool": (lambda lib, x: lib.global_max_pool(x),),
    "spatial_pyramid_pool": (lambda lib, x: lib.spatial_pyramid_pool(x, [1, (1, 2)], mode="avg"),),
    "blur_pool": (lambda lib, x: lib.blur_pool(x),),
    "upsample": (lambda lib, x: lib.upsample(lib.upsample(x, (1, 2)), size=(6, 8), method="linear"),),
    "moments": (lambda lib, x: jnp.stack(lib.moments(x)),),
    "batch_norm": (lambda lib, *args: lib.batch_norm(*args), 4, 4),
    "stored_norm": (lambda lib, x, a, b, c, d: lib.batch_norm(x, a, b, c, d * d + 1), 4, 4, 4, 4),
    "group_norm": (lambda lib, *args: lib.group_norm(*args, groups=2), 4, 4),
    "layer_norm": (lambda lib, *args: lib.layer_norm(*args), 4, 4),
    "local_response_norm": (lambda lib, x: lib.local_response_norm(x, 3, alpha=1.0),),
    "lstm": (lambda lib, x, *weights: lib.lstm(x[:, 0, :2], *weights)[0], (4, 8), (2, 8), 8),
    "model": (model, (3, 3, 4, 4), 4, 4, (3, 3, 1, 4), 4, (16, 3)),
}
# Each case has its own copy of the input, so that a wrong gradient names its operator.
X = dict.fromkeys(CASES, *normal((4, 5, 4, 4), seed=5))
W = {name: [w / 3 for w in normal(*shapes)] for name, (_, *shapes) in CASES.items()}


def everything(lib):
    return lambda x, w: {name: case[0](lib, x[name], *w[name]) for name, case in CASES.items()}


def loss(f):
    return lambda x, w: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(x, w)))


def grad(f):
    return jax.grad(loss(f), (0, 1))


def halves(x):
    return jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), x)


def jvp(f):
    return lambda *args: jax.jvp(f, args, jax.tree.map(jnp.cos, args))


def grad_of_grad(f):
    return grad(lambda x, w: jax.tree.map(lambda g: g / 20, grad(f)(x, w)))


def hessian_vector_product(f):
    return lambda x, w: jvp(grad(f))(x, w)[1]


def over_halves(f):
    return lambda x, w: jax.vmap(f, (0, None))(halves(x), w)


def over_weights(f):
    """Two members, along the weights' last axis."""

    def mapped(x, w):
        members = jax.tree.map(lambda a: jnp.stack([a, a / 2], -1), w)
        return jax.vmap(f, (None, -1))(x, members)

    return mapped


def per_example_gradients(f):
    return lambda x, w: jax.vmap(grad(f), (0, None))(jax.tree.map(lambda a: a[:, None], x), w)


def scanned(f):
    return lambda x, w: lax.scan(lambda _, half: (None, f(half, w)), None, halves(x))[1]


def with_value(f):
    def both(x, w):
        value, pull_back = jax.vjp(f, x, w)
        return value, pull_back(jax.tree.map(jnp.cos, value))

    return both


def grad_of_vmap(f):
    return with_value(over_halves(f))


def grad_of_vmap_over_weights(f):
    return with_value(over_weights(f))


@functools.cache
def expected(transform):
    return in_float64(quick_jit(transform(everything(reference))), X, W)


def mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2,), ("batch",), axis_types=(axis_type,))


def test_every_operator_has_a_case():
    assert set(ops.__all__) - set(CASES) == {"filters", "output_size"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "transform",
    [with_value, jvp, grad_of_grad, grad_of_vmap, grad_of_vmap_over_weights, per_example_gradients],
)
def test_transform(transform):
    assert_close(quick_jit(transform(everything(ops)))(X, W), expected(transform))


@pytest.mark.thorough
def test_hessian_vector_product():
    assert_close(quick_jit(hessian_vector_product(everything(ops)))(X, W), expected(hessian_vector_product))


def test_eager():
    assert_close(everything(ops)(X, W), expected(with_value)[0])


def test_checkpoint():
    assert_close(quick_jit(with_value(jax.checkpoint(everything(ops))))(X, W), expected(with_value))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", BACKENDS)
def test_scan(backend):
    with jaxcnn.backend(backend):
        assert_close(quick_jit(with_value(scanned(everything(ops))))(X, W), expected(grad_of_vmap))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("axis_type", "set_mesh"), [(AxisType.Auto, False), (AxisType.Explicit, True), (AxisType.Explicit, False)]
)
def test_sharded_inputs(axis_type, set_mesh):
    devices = mesh(axis_type)
    x, w = jax.device_put((X, W), (NamedSharding(devices, P("batch")), NamedSharding(devices, P())))
    with jax.set_mesh(devices) if set_mesh else contextlib.nullcontext():
        got = quick_jit(with_value(everything(ops)))(x, w)
    assert_close(got, expected(with_value))
    if axis_type == AxisType.Explicit:  # on Auto axes, the result's layout is the compiler's choice
        assert got[0]["conv"].sharding.spec[0] == "batch"


@pytest.mark.thorough
def test_vmap_over_an_explicitly_sharded_axis():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, w = jax.device_put((halves(X), W), (P("batch"), P()))
        value, (d_x, d_w) = quick_jit(with_value(jax.vmap(everything(ops), (0, None))))(x, w)
    assert_close((value, (jax.tree.map(np.concatenate, jax.device_get(d_x)), d_w)), expected(grad_of_vmap))


@pytest.mark.thorough
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_a_shared_kernels_gradient(check_vma):
    @jax.shard_map(mesh=mesh(), in_specs=(P("batch"), P()), out_specs=P("batch"), check_vma=check_vma)
    def on_each_device(x, w):
        return jax.tree.map(lambda y: y[None], everything(ops)(x, w))

    assert_close(quick_jit(with_value(on_each_device))(X, W), expected(grad_of_vmap))


@pytest.mark.thorough
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gradient_taken_inside_shard_map(check_vma):
    @jax.shard_map(mesh=mesh(), in_specs=(P("batch"), P()), out_specs=(P("batch"), P()), check_vma=check_vma)
    def on_each_device(x, w):
        d_x, d_w = grad(everything(ops))(x, w)
        return d_x, d_w if check_vma else lax.psum(d_w, "batch")  # with check_vma, JAX sums by itself

    assert_close(quick_jit(on_each_device)(X, W), expected(grad_of_vmap)[1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_batch(backend):
    x = jax.tree.map(lambda a: a[:0], X)
    with jaxcnn.backend(backend):
        values, (d_x, d_w) = quick_jit(with_value(everything(ops)))(x, W)
    del values["moments"]  # those of nothing are NaN
    for name, y in values.items():
        assert y.shape == (0, *expected(with_value)[0][name].shape[1:])
        assert d_x[name].shape == x[name].shape
        assert not any(np.any(gradient) for gradient in d_w[name]), name


def test_export_with_a_free_batch_size_needs_nothing_of_ours():
    x = dict.fromkeys(X, jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 4, 4"), jnp.float32))
    exported = jax.export.export(jax.jit(everything(ops)), platforms=["cpu", "cuda", "tpu"])(x, W)
    assert set(re.findall(r"custom_call @(\w+)", exported.mlir_module())) <= {"shape_assertion"}
    assert_close(exported.call(X, W), expected(with_value)[0])
