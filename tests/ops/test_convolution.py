import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxcnn import JaxcnnError, ShapeError, ops, reference
from tests.ops.oracle import assert_agree, assert_close, normal
from tests.ops.strategies import NAMED_PADDINGS, convolutions, geometries

PAD_MODES = ("zeros", "reflect", "edge", "wrap")
each_rank = pytest.mark.parametrize("rank", [1, 2, pytest.param(3, marks=pytest.mark.thorough)])


@each_rank
@given(data=st.data(), pad_mode=st.sampled_from(("zeros", *PAD_MODES)), flip=st.booleans())
def test_conv_matches_reference(rank, data, pad_mode, flip):
    shape, kernel_shape, options = data.draw(convolutions(rank))
    options |= {"pad_mode": pad_mode, "flip": flip}
    assert_agree(lambda lib, x, kernel: lib.conv(x, kernel, **options), *normal(shape, kernel_shape))


@pytest.mark.parametrize("stride", [1, 2])
def test_every_padding_form(stride):
    def convolve(lib, x, kernel):
        forms = [*NAMED_PADDINGS, "SAME", 2, (0, 3), ((1, 0), (2, 4)), [1, [0, 2]]]
        return [lib.conv(x, kernel, stride=stride, padding=form) for form in forms]

    assert_agree(convolve, *normal((1, 7, 6, 1), (2, 3, 1, 3)))


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "options"),
    [
        ((2, 9, 11, 35), (3, 3, 35, 67), {}),
        ((2, 16, 16, 32), (3, 3, 32, 32), {}),
        ((1, 15, 14, 3), (7, 7, 3, 16), {"stride": 2, "padding": 3}),
        ((3, 5, 5, 70), (1, 1, 70, 18), {"stride": 2}),
        ((2, 9, 8, 37), (5, 5, 1, 37), {"groups": 37}),
        ((2, 1, 2, 4), (3, 5, 4, 4), {}),
    ],
)
def test_the_convolutions_of_real_models(shape, kernel_shape, options):
    assert_agree(lambda lib, x, kernel: lib.conv(x, kernel, **options), *normal(shape, kernel_shape))


@each_rank
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_conv_transpose_matches_reference(rank, data):
    shape, kernel_shape, options = data.draw(convolutions(rank))
    if options["padding"] != "same":
        limits = map(max, options["stride"], options["dilation"], strict=True)
        options["output_padding"] = [data.draw(st.integers(0, limit - 1)) for limit in limits]
    x, kernel = normal((*shape[:-1], kernel_shape[-1]), kernel_shape)
    try:
        jax.eval_shape(lambda: ops.conv_transpose(x, kernel, **options))
    except ShapeError as error:
        assume("Use less padding" not in str(error))
    assert_agree(lambda lib, x, kernel: lib.conv_transpose(x, kernel, **options), x, kernel)


@pytest.mark.parametrize("padding", [*NAMED_PADDINGS, 1, ((0, 2), (3, 1))])
def test_conv_transpose_is_the_adjoint(padding):
    options = {"stride": (2, 3), "padding": padding, "dilation": (2, 1), "groups": 2}
    y, kernel = normal((2, 5, 4, 6), (3, 4, 2, 6))
    stamped = ops.conv_transpose(y, kernel, **options)
    (x,) = normal(stamped.shape, seed=2)
    assert np.vdot(stamped, x) == pytest.approx(np.vdot(y, ops.conv(x, kernel, **options)), rel=1e-4)
    if padding == "same":
        assert stamped.shape == (2, 10, 12, 4)


@pytest.mark.parametrize("stride", [1, 2])
def test_shifting_the_input_shifts_the_output(stride):
    x, kernel = normal((1, 8, 10, 3), (3, 3, 3, 4))
    convolve = jax.jit(lambda x: ops.conv(x, kernel, stride=stride, pad_mode="wrap"))
    shifted = convolve(np.roll(x, (stride, 2 * stride), (1, 2)))
    assert_close(shifted, np.roll(convolve(x), (1, 2), (1, 2)))


@each_rank
@pytest.mark.parametrize("lib", [ops, reference])
def test_flip_is_scipys_convolution_and_the_default_its_correlation(lib, rank):
    signal, weights = normal((7, 6, 5)[:rank], (3, 5, 3)[:rank])
    oracles = {True: scipy.signal.convolve, False: scipy.signal.correlate}
    cases = [(mode, flip) for mode in ("full", "valid", "same") for flip in oracles]

    @jax.jit
    def convolve(x, kernel):
        return [lib.conv(x, kernel, padding=mode, flip=flip)[0, ..., 0] for mode, flip in cases]

    expected = [oracles[flip](signal, weights, mode) for mode, flip in cases]
    assert_close(convolve(signal[None, ..., None], weights[..., None, None]), expected)


@pytest.mark.parametrize("lib", [ops, reference])
@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_pad_modes_are_numpys_even_past_the_inputs_length(lib, pad_mode):
    row = np.float32([1, 2, 3])
    y = jax.jit(lambda x: lib.conv(x, np.ones((1, 1, 1)), padding=[(2, 7)], pad_mode=pad_mode))(
        row[None, :, None]
    )
    assert y.ravel().tolist() == np.pad(row, (2, 7), pad_mode.replace("zeros", "constant")).tolist()


@settings(max_examples=300)
@given(geometry=st.integers(1, 3).flatmap(geometries), ceil_mode=st.booleans())
def test_output_size_counts_the_windows(geometry, ceil_mode):
    sizes, window, options = geometry
    got = ops.output_size(sizes, window, ceil_mode=ceil_mode, **options)
    assert got == reference.output_size(sizes, window, ceil_mode=ceil_mode, **options)


def test_integer_images_become_float32():
    y = ops.conv(np.full((1, 3, 1), 200, np.uint8), np.ones((3, 1, 1), np.uint8), padding="valid")
    assert (y.dtype, y.item()) == (jnp.float32, 600)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 4, 8, 8), {}, r"8 channels on the last axis, but needs 4\. It looks channels-first"),
        ((8, 8, 4), {}, r"x\[None\]"),
        ((8, 8), {}, "1, 2 or 3 spatial axes"),
        ((1, 2, 8, 4), {"padding": "valid"}, r"needs at least \(3, 3\)"),
        ((1, 8, 8, 4), {"padding": "vaild"}, "Did you mean 'valid'"),
        ((1, 8, 8, 4), {"padding": -1}, "padding=-1"),
        ((1, 8, 8, 4), {"padding": (1, 1, 1)}, "each of 2 spatial axes"),
        ((1, 8, 8, 4), {"pad_mode": "reflection"}, "Did you mean 'reflect'"),
        ((1, 8, 8, 4), {"stride": 0}, "stride=0"),
        ((1, 8, 8, 4), {"dilation": 1.5}, "dilation=1.5"),
        ((1, 8, 8, 4), {"groups": 4}, "groups=4 must divide"),
    ],
)
def test_conv_names_the_mistake(shape, options, message):
    with pytest.raises(JaxcnnError, match=message):
        ops.conv(np.ones(shape), np.ones((3, 3, 4, 6)), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2, "padding": 1, "output_padding": 2}, "less than the stride"),
        ({"stride": 2, "output_padding": 1}, "fixes the output size"),
        ({"padding": 4}, "Use less padding"),
    ],
)
def test_conv_transpose_names_the_mistake(options, message):
    with pytest.raises(JaxcnnError, match=message):
        ops.conv_transpose(np.ones((1, 2, 1)), np.ones((3, 1, 1)), **options)
