import dataclasses
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxcnn import JaxcnnError, data, models, nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.models import masks

COLOURS = Task("segmentation", ["red", "green", "blue"])
STRIPES = np.repeat([0, 1, 1, 2, 0], 8) * np.ones((12, 1), int)
PICTURE = np.eye(3, dtype=np.uint8)[STRIPES] * 255


@pytest.fixture(scope="module")
def brightest():
    """Labels each pixel by its brightest channel. Its `predict` sees only the centre of a picture."""
    return models.Trained(nn.Lambda(lambda x: x), {}, {}, COLOURS, Preprocessing((10, 10, 3), crop_pct=0.8))


def test_a_mask_covers_the_whole_image_at_its_own_size(brightest, tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "wide.png")
    inputs = [tmp_path, PICTURE.swapaxes(0, 1), Image.fromarray(PICTURE), np.stack([PICTURE] * 2)]
    for options in ({}, {"tile": (5, 7), "batch_size": 4}):
        found = brightest.masks(inputs, **options)
        assert [mask.tolist() for mask in found] == [m.tolist() for m in (STRIPES, STRIPES.T, *[STRIPES] * 3)]


@given(st.lists(st.tuples(st.integers(2, 5), st.integers(2, 11)), min_size=1, max_size=3))
def test_logits_are_interpolated_as_scipy_does(axes):
    own, sides = zip(*axes, strict=True)
    logits = np.random.RandomState(0).standard_normal((*own, 4))
    zoom = [*np.divide(sides, own), 1]
    expected = scipy.ndimage.zoom(logits, zoom, order=1, mode="nearest", grid_mode=True).argmax(-1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_VALUES_PER_STRIP", 50)
        np.testing.assert_array_equal(masks.labels_at(logits, sides), expected)


@given(st.lists(st.tuples(st.integers(1, 17), st.integers(4, 9)), min_size=1, max_size=3))
def test_overlapping_tiles_leave_no_seam(axes):
    sides, tile = zip(*axes, strict=True)
    x = np.random.RandomState(0).standard_normal((*sides, 3))

    def blur(x):
        return scipy.ndimage.uniform_filter(x, (*[3] * len(sides), 1), mode="constant")

    np.testing.assert_array_equal(
        masks.tiled(x, tile, 0.5, lambda tiles: map(blur, tiles)), blur(x).argmax(-1)
    )


def test_memory_does_not_grow_with_the_classes():
    logits = np.random.RandomState(0).standard_normal((4, 4, 100)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_VALUES_PER_STRIP", 2**16)
        tracemalloc.start()
        masks.labels_at(logits, (300, 300))  # 36 MB of logits
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 3e6


def test_volumes_as_arrays_and_files(tmp_path):
    steps = Preprocessing((4, 4, 4, 1), dtype="float32", white=None)
    trained = models.Trained(
        nn.Lambda(lambda x: x * np.array([-1, 1], ndmin=5)), {}, {}, ["low", "high"], steps
    )
    volume = np.random.RandomState(0).standard_normal((5, 9, 6))
    for options in ({}, {"tile": 4}):
        np.testing.assert_array_equal(
            trained.masks(np.stack([volume, -volume]), **options), [volume > 0, volume < 0]
        )
    np.save(tmp_path / "scan.npy", volume)
    (written,) = models.write_masks(trained, tmp_path / "scan.npy", tmp_path / "masks", tile=4)
    np.testing.assert_array_equal(np.load(written.mask), volume > 0)


@pytest.mark.parametrize("levels", [(), (0, 128, 255), (7, 300, 9), (0, 2**24 + 0x804080, 128)])
def test_written_masks_read_back_as_the_training_masks_did(levels, brightest, tmp_path):
    trained = dataclasses.replace(brightest, task=dataclasses.replace(COLOURS, levels=levels))
    (tmp_path / "images").mkdir()
    Image.fromarray(PICTURE).save(tmp_path / "images/a.bmp")
    models.write_masks(trained, tmp_path / "images", tmp_path / "masks")
    split = data.load_held_out(tmp_path, Preprocessing(PICTURE.shape), trained.task)
    np.testing.assert_array_equal(split.targets, [STRIPES])


def test_no_file_is_replaced_and_a_bad_one_stops_nothing(brightest, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/bad.png").write_bytes(b"broken")
    for name in ("in/deep/a.png", "a.png", "a.bmp"):
        Image.fromarray(PICTURE).save(tmp_path / name)
    errors = []
    (written,) = models.write_masks(brightest, tmp_path / "in", tmp_path / "out", on_error=errors.append)
    assert written.mask == str(tmp_path / "out/deep/a.png")
    assert ["bad.png" in str(error) for error in errors] == [True]
    with pytest.raises(JaxcnnError, match="there already"):
        models.write_masks(brightest, tmp_path / "a.png", tmp_path)
    with pytest.raises(JaxcnnError, match="would both have the mask"):
        models.write_masks(brightest, [tmp_path / "a.png", tmp_path / "a.bmp"], tmp_path / "out")


def test_what_cannot_give_masks_is_refused(brightest, classifier):
    with pytest.raises(JaxcnnError, match="with_decoder"):
        classifier.masks(PICTURE)
    for options, message in (
        ({"tile": 0}, "tile=0"),
        ({"tile": (4, 4, 4)}, "2 of them"),
        ({"tile": 4, "overlap": 1}, "overlap"),
    ):
        with pytest.raises(JaxcnnError, match=message):
            brightest.masks(PICTURE, **options)
