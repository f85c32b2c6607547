import jax
import numpy as np
import pytest
from scipy import ndimage

from jaxcnn import JaxcnnError, ops
from jaxcnn.ops import filters
from tests.ops.oracle import assert_close, normal


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_filters_match_scipy(rank):
    (x,) = normal((1, *(7, 6, 5)[:rank], 2))
    cases = [
        (filters.sobel(rank=rank), lambda a: [ndimage.sobel(a, axis, mode="mirror") for axis in range(rank)]),
        (filters.laplacian(rank=rank), lambda a: [ndimage.laplace(a, mode="mirror")]),
        (filters.box(3, rank=rank), lambda a: [ndimage.uniform_filter(a, 3, mode="mirror")]),
        (
            filters.gaussian(5, 1.3, rank=rank),
            lambda a: [ndimage.gaussian_filter(a, 1.3, mode="mirror", radius=2)],
        ),
    ]
    got = jax.jit(lambda x: [filters.apply(x, bank, pad_mode="reflect")[0] for bank, _ in cases])(x)
    assert_close(got, [np.stack([*oracle(x[0, ..., 0]), *oracle(x[0, ..., 1])], -1) for _, oracle in cases])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_haar_transform_keeps_energy_and_inverts(rank):
    (x,), bank = normal((2, *[4] * rank, 1)), filters.haar(rank=rank)
    bands = filters.apply(x, bank, stride=2)
    assert np.linalg.norm(bands) == pytest.approx(np.linalg.norm(x), rel=1e-5)
    assert_close(ops.conv_transpose(bands, bank, stride=2), x)
    assert (bank[..., 0] > 0).all()


def test_each_gabor_pair_answers_most_to_its_own_stripes():
    bank = filters.gabor(15, 4, wavelengths=[4, 8])[:, :, 0]
    np.testing.assert_allclose(bank.sum((0, 1)), 0, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(bank, axis=(0, 1)), 1)
    rows, columns = np.indices((15, 15))
    for pair, (wavelength, angle) in enumerate((w, a * np.pi / 4) for w in (4, 8) for a in range(4)):
        stripes = np.cos(2 * np.pi * (rows * np.sin(angle) + columns * np.cos(angle)) / wavelength + 1)
        assert np.linalg.norm(np.tensordot(stripes, bank).reshape(-1, 2), axis=1).argmax() == pair


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filters.gaussian(5, 0), "sigma=0"),
        (lambda: filters.gabor(wavelengths=[2]), "exceed 2"),
        (lambda: filters.kernel("sobel", (5, 5, 1, 2)), r"need \(3, 3\)"),
        (lambda: filters.kernel("gabor", (5, 1, 2)), "1 spatial axes"),
        (lambda: filters.kernel("sobol", (3, 3, 1, 2)), "Did you mean 'sobel'"),
    ],
)
def test_the_mistake_is_named(call, message):
    with pytest.raises(JaxcnnError, match=message):
        call()
