import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxcnn import JaxcnnError, ShapeError
from jaxcnn.data import Preprocessing, from_arrays, read_image

PHOTO = np.random.RandomState(0).randint(0, 256, (75, 100, 3), np.uint8)
GREY = Preprocessing((28, 28, 1))


def test_resizing_follows_timm():
    # floor(32 / 0.875) = 36 on the short side, 48 on the long one, and then the centre.
    expected = np.asarray(Image.fromarray(PHOTO).resize((48, 36), Image.Resampling.BICUBIC))[2:34, 8:40]
    steps = Preprocessing((32, 32, 3), crop_pct=0.875, interpolation="bicubic")
    np.testing.assert_array_equal(steps.resize(PHOTO), expected)
    squashed = np.asarray(Image.fromarray(PHOTO).resize((36, 36), Image.Resampling.BILINEAR))[2:34, 2:34]
    steps = Preprocessing((32, 32, 3), crop_pct=0.875, crop_mode="squash")
    np.testing.assert_array_equal(steps.resize(PHOTO), squashed)


@given(*[st.integers(1, 40)] * 4, st.sampled_from([1, 3]), st.sampled_from([1, 0.9]))
def test_any_image_fills_any_shape(height, width, rows, columns, channels, crop_pct):
    steps = Preprocessing((rows, columns, channels), crop_pct=crop_pct)
    example = steps.resize(np.full((height, width, 3), 77, np.uint8))
    np.testing.assert_array_equal(example, np.full(steps.shape, 77, np.uint8), strict=True)


@pytest.mark.parametrize("shape", [(28, 28, 1), (32, 32, 3), (75, 100, 3)])
def test_a_file_its_array_and_a_prepared_batch_agree(tmp_path, shape):
    Image.fromarray(PHOTO).save(path := tmp_path / "a.png")
    steps = Preprocessing(shape, crop_pct=0.9)
    batch = steps.prepare(path)
    for same in (read_image(path), PHOTO[None], [PHOTO], [str(path)], batch, batch[0]):
        np.testing.assert_array_equal(steps.prepare(same), batch, strict=True)


def test_a_grey_model_takes_the_luma_of_a_photo():
    assert np.unique(GREY.prepare(np.full((50, 60, 3), (255, 0, 0), np.uint8))).tolist() == [76]


def test_normalising_under_jit():
    steps = Preprocessing((75, 100, 3), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    expected = (PHOTO[None] / 255 - steps.mean) / steps.std
    np.testing.assert_allclose(jax.jit(steps.normalise)(PHOTO[None]), expected, atol=1e-6)


def test_floats_are_refused_by_a_model_of_bytes():
    for step in (GREY.prepare, jax.jit(GREY.normalise)):
        with pytest.raises(JaxcnnError, match="uint8 pixels from 0 to 255"):
            step(np.full((2, 28, 28, 1), 0.5, np.float32))


@pytest.mark.parametrize(("white", "other"), [(1, 255), (255, 1)])
def test_a_model_of_float_pixels_knows_their_scale(white, other):
    pixels = np.stack([PHOTO] * 4)
    steps = from_arrays(pixels * float(white) / 255, [0, 1, 0, 1]).preprocessing
    np.testing.assert_allclose(steps.prepare(pixels), pixels / 255 * white, rtol=1e-6)
    with pytest.raises(JaxcnnError, match=f"from 0 to {white},"):
        steps.prepare(pixels / 255 * other)


@pytest.mark.parametrize(("shape", "hint"), [((2, 1, 28, 28), "channels-first"), ((5, 784), "784")])
def test_another_layout_is_not_taken_for_a_picture(shape, hint):
    with pytest.raises(ShapeError, match=hint):
        GREY.prepare(np.zeros(shape, np.uint8))


def test_settings_survive_json():
    steps = Preprocessing((9, 2), (1, 2), (3, 4), dtype="float32", white=None)
    assert Preprocessing.from_dict(json.loads(json.dumps(steps.to_dict()))) == steps


@pytest.mark.parametrize("bad", [{"std": [0]}, {"mean": [1, 2]}, {"interpolation": "cubic"}, {"newer": 1}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(JaxcnnError, match=next(iter(bad))):
        Preprocessing.from_dict({"shape": [8, 8, 3], **bad})


def test_a_pillow_image_is_read_as_its_file_is(tmp_path):
    Image.fromarray(PHOTO).quantize(16).save(path := tmp_path / "a.png", transparency=3)
    with Image.open(path) as picture:
        np.testing.assert_array_equal(GREY.prepare([picture, picture]), GREY.prepare([path, path]))
        np.testing.assert_array_equal(Preprocessing((8, 8, 3)).whole(picture), read_image(path))


@pytest.mark.parametrize(("rounding", "left"), [("nearest", 2), ("floor", 1)])
def test_the_crop_rounds_as_its_source_does(rounding, left):
    steps = Preprocessing((75, 75, 3), crop_rounding=rounding)
    np.testing.assert_array_equal(steps.resize(PHOTO[:, :78]), PHOTO[:, left : left + 75])


def test_floats_that_are_normalised_pass_through_where_that_is_asked_for():
    steps = Preprocessing((75, 100, 3), mean=(0.5,), std=(0.25,), normalised_floats=True)
    floats = np.asarray(steps.normalise(PHOTO[None]))
    np.testing.assert_array_equal(steps.normalise(steps.prepare(floats)), floats)
    np.testing.assert_allclose(floats[0], (PHOTO / 255 - 0.5) / 0.25, atol=1e-6)
