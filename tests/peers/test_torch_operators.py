"""The operators against PyTorch, in value and gradient. Needs the `bench` extra."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from jaxcnn import nn, ops
from tests.ops.oracle import assert_close, normal, quick_jit, with_gradients
from tests.ops.strategies import convolutions, geometries, images, per_axis

each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def assert_equals_torch(ours, theirs, *args):
    """`theirs` takes and gives channels-first images, and runs in float64."""
    tensors = [torch.tensor(arg, dtype=torch.float64, requires_grad=True) for arg in args]
    y = theirs(tensors[0].movedim(-1, 1).contiguous(), *tensors[1:]).movedim(1, -1)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(*normal(y.shape, seed=1), dtype=y.dtype))
    expected = y.detach().numpy(), tuple(gradient.numpy() for gradient in gradients)
    assert_close(quick_jit(with_gradients(ours))(*args), expected)


def torch_layout(kernel):
    return kernel.movedim((-1, -2), (0, 1)).contiguous()


@each_rank
@given(data=st.data(), pad_mode=st.sampled_from(["zeros", "reflect", "edge", "wrap"]))
def test_conv(rank, data, pad_mode):
    shape, kernel_shape, options = data.draw(convolutions(rank))
    options["padding"] = tuple(data.draw(st.integers(0, min(n - 1, 3))) for n in shape[1:-1])
    mode = {"edge": "replicate", "wrap": "circular"}.get(pad_mode, pad_mode)
    sizes = shape[-1], kernel_shape[-1], kernel_shape[:-2]
    layer = getattr(torch.nn, f"Conv{rank}d")(*sizes, bias=False, padding_mode=mode, **options)
    assert_equals_torch(
        lambda x, kernel: ops.conv(x, kernel, pad_mode=pad_mode, **options),
        lambda x, kernel: torch.func.functional_call(layer, {"weight": torch_layout(kernel)}, x),
        *normal(shape, kernel_shape),
    )


@each_rank
@given(data=st.data())
def test_conv_transpose(rank, data):
    shape, kernel_shape, options = data.draw(convolutions(rank))
    options["padding"] = tuple(data.draw(st.integers(0, k - 1)) for k in kernel_shape[:-2])
    limits = map(max, options["stride"], options["dilation"], strict=True)
    options["output_padding"] = tuple(data.draw(st.integers(0, limit - 1)) for limit in limits)
    theirs = getattr(functional, f"conv_transpose{rank}d")
    assert_equals_torch(
        lambda x, kernel: ops.conv_transpose(x, kernel, **options),
        lambda x, kernel: theirs(x, torch_layout(kernel), **options),
        *normal((*shape[:-1], kernel_shape[-1]), kernel_shape),
    )


@each_rank
@pytest.mark.parametrize("kind", ["max", "avg"])
@given(data=st.data(), ceil_mode=st.booleans())
def test_pools(rank, kind, data, ceil_mode):
    sizes, window, options = data.draw(geometries(rank))
    options |= {"padding": tuple(data.draw(st.integers(0, k // 2)) for k in window), "ceil_mode": ceil_mode}
    if kind == "avg":
        del options["dilation"]
        options["count_include_pad"] = data.draw(st.booleans())
    theirs = getattr(functional, f"{kind}_pool{rank}d")
    assert_equals_torch(
        lambda x: getattr(ops, f"{kind}_pool")(x, window, **options),
        lambda x: theirs(x, window, **options),
        normal((2, *sizes, 3))[0].round(),  # with ties
    )


@each_rank
@pytest.mark.parametrize("kind", ["max", "avg"])
@given(data=st.data())
def test_adaptive_pools(rank, kind, data):
    (x,), size = normal(data.draw(images(rank))), data.draw(per_axis(rank, 1, 5))
    ours, theirs = getattr(ops, f"adaptive_{kind}_pool"), getattr(functional, f"adaptive_{kind}_pool{rank}d")
    x = x.round() if kind == "max" else x
    assert_equals_torch(lambda x: ours(x, size), lambda x: theirs(x, size), x)


@each_rank
@given(data=st.data(), align_corners=st.sampled_from([None, False, True]))
def test_upsample(rank, data, align_corners):
    (x,), size = normal(data.draw(images(rank))), data.draw(per_axis(rank, 1, 12))
    method = "nearest" if align_corners is None else "linear"
    mode = method if method == "nearest" else ["", "bi", "tri"][rank - 1] + method
    assert_equals_torch(
        lambda x: ops.upsample(x, size=size, method=method, align_corners=bool(align_corners)),
        lambda x: functional.interpolate(x, size, mode=mode, align_corners=align_corners),
        x,
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.batch_norm, lambda x, *affine: functional.batch_norm(x, None, None, *affine, training=True)),
        (lambda *args: ops.group_norm(*args, groups=3), lambda x, *a: functional.group_norm(x, 3, *a)),
        (ops.layer_norm, lambda x, *a: functional.layer_norm(x.movedim(1, -1), [12], *a).movedim(-1, 1)),
    ],
)
def test_norms(ours, theirs):
    assert_equals_torch(ours, theirs, *normal((3, 5, 4, 12), 12, 12))


def test_running_statistics():
    (x,), ours, theirs = normal((3, 5, 4)), nn.BatchNorm(decay=0.7), torch.nn.BatchNorm1d(4, momentum=0.3)
    _, state = ours.apply(*ours.init(None, x), x, train=True)
    theirs(torch.tensor(x).movedim(-1, 1))
    assert_close(state, {"mean": theirs.running_mean.numpy(), "variance": theirs.running_var.numpy()})


@pytest.mark.parametrize("size", [1, 2, 4, 5])
def test_local_response_norm(size):
    options = {"alpha": 0.8, "beta": 0.7, "k": 2.0}
    assert_equals_torch(
        lambda x: ops.local_response_norm(x, size, **options),
        lambda x: functional.local_response_norm(x, size, **options),
        *normal((2, 3, 3, 7)),
    )


def test_lstm():
    layer = torch.nn.LSTM(3, 5, batch_first=True).double()

    def theirs(x, kernel, recurrent, bias):
        weights = {"weight_ih_l0": kernel.T, "weight_hh_l0": recurrent.T, "bias_ih_l0": bias}
        weights["bias_hh_l0"] = torch.zeros_like(bias)
        return torch.func.functional_call(layer, weights, x.movedim(1, -1))[0].movedim(-1, 1)

    assert_equals_torch(lambda *args: ops.lstm(*args)[0], theirs, *normal((2, 6, 3), (3, 20), (5, 20), 20))
