import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jaxcnn import JaxcnnError
from jaxcnn.data import Augmentation, augment

KEY = jax.random.key(0)
IMAGES = np.random.RandomState(0).randint(0, 256, (16, 6, 8, 3), np.uint8)
LABELS = np.arange(16)
STRENGTHS = {"crop": 0.6, "pad": 2, "flip": 0.5, "vertical_flip": 0.5, "jitter": 0.4, "cutout": 0.5}
EVERYTHING = Augmentation(**STRENGTHS, mixup=1.0, cutmix=1.0)


def run(function, images, targets, *strength, **options):
    return jax.device_get(jax.jit(functools.partial(function, **options))(KEY, images, targets, *strength))


@pytest.mark.parametrize("name", STRENGTHS)
def test_randomness_differs_by_seed_epoch_and_example_and_repeats(name):
    step = jax.jit(Augmentation(**{name: STRENGTHS[name]}))

    def draw(seed, epoch):
        key = jax.random.fold_in(jax.random.key(seed), epoch)
        images, labels = step(key, np.stack([IMAGES[0]] * 16), LABELS)
        assert (images.dtype, labels.tolist()) == (np.uint8, LABELS.tolist())
        return tuple(image.tobytes() for image in np.asarray(images))

    assert draw(0, 0) == draw(0, 0)
    assert len({draw(0, 0), draw(0, 1), draw(1, 0)}) == 3
    assert len(set(draw(0, 0))) > 1


def test_flip_mirrors_left_to_right():
    np.testing.assert_array_equal(run(augment.flip, IMAGES, LABELS, 1.0)[0], IMAGES[:, :, ::-1])


@pytest.mark.parametrize(("pad_mode", "numpy_mode"), [("reflect", "reflect"), ("zeros", "constant")])
@pytest.mark.parametrize("sides", [(9,), (6, 8), (3, 4, 5)])
def test_pad_and_crop_is_a_window_of_the_padded_image(pad_mode, numpy_mode, sides):
    images = np.random.RandomState(0).rand(64, *sides, 2).astype(np.float32)
    shifted, _ = run(augment.pad_and_crop, images, np.zeros(64), 2, pad_mode=pad_mode)
    offsets = set()
    for image, result in zip(images, shifted, strict=True):
        padded = np.pad(image, [(2, 2)] * len(sides) + [(0, 0)], numpy_mode)
        windows = np.lib.stride_tricks.sliding_window_view(padded, image.shape)
        corners = itertools.product(range(5), repeat=len(sides))
        found = [corner for corner in corners if (windows[corner][0] == result).all()]
        assert found
        offsets.update(found[0])
    assert offsets == set(range(5))


def test_random_resized_crop_interpolates_a_box_of_the_stated_area():
    # The first two channels hold their own coordinates, and so tell where each pixel came from.
    image = np.stack([*np.mgrid[:20, :30], np.random.RandomState(0).rand(20, 30)], -1).astype(np.float32)
    crops, _ = run(augment.random_resized_crop, np.stack([image] * 64), np.zeros(64), 0.3)
    for rows, columns, values in np.moveaxis(crops, -1, 1):
        expected = ndimage.map_coordinates(image[..., 2], [rows, columns], order=1, mode="nearest")
        np.testing.assert_allclose(values, expected, atol=1e-4)
    heights, widths = crops[:, 11, 0, 0] - crops[:, 10, 0, 0], crops[:, 0, 11, 1] - crops[:, 0, 10, 1]
    assert 0.299 < (heights * widths).min() < 0.4 < 0.9 < (heights * widths).max() < 1.001
    assert 0.749 < (heights / widths).min() < 0.9 < 1.1 < (heights / widths).max() < 1.334


def test_per_pixel_targets_follow_the_geometry():
    geometry = Augmentation(crop=0.6, pad=2, flip=0.5, vertical_flip=0.5)
    floats = IMAGES.astype(np.float32)
    np.testing.assert_allclose(*run(geometry, floats, floats), atol=1e-3)
    labels = 10 * (IMAGES[..., 0] > 127).astype(np.int32)
    images, moved = run(geometry, labels[..., None].astype(np.float32), labels)
    assert set(moved.flat) == {0, 10}
    assert np.abs(images[..., 0] - moved).max() <= 7.5  # the nearest pixel weighs at least a quarter


def test_colour_jitter_scales_within_its_strength_and_does_not_wrap():
    jittered, _ = run(augment.colour_jitter, np.full((64, 4, 4, 3), 200, np.uint8), np.zeros(64), 0.5)
    assert (jittered == jittered[:, :1, :1, :1]).all()
    assert 100 <= jittered.min() < 120
    assert jittered.max() == 255


def test_cutout_paints_one_box_in_the_mean_colour():
    images = IMAGES.astype(np.float32)
    for image, result in zip(images, run(augment.cutout, images, LABELS, 0.5)[0], strict=True):
        box = (image != result).any(-1)
        np.testing.assert_array_equal(box, np.outer(box.any(1), box.any(0)))
        assert 0 < box.sum() <= 3 * 4
        np.testing.assert_allclose(result[box] - image.mean((0, 1)), 0, atol=1e-3)


@pytest.mark.parametrize("mix", [augment.mixup, augment.cutmix])
@pytest.mark.parametrize("per_pixel", [False, True])
def test_mixed_targets_say_how_much_of_each_image_there_is(mix, per_pixel):
    labels = np.broadcast_to(LABELS[:, None, None], (16, 6, 8))
    images = np.eye(16, dtype=np.float32)[labels]
    mixed, targets = run(mix, images, labels if per_pixel else LABELS, 1.0, num_classes=16)
    np.testing.assert_allclose(targets, mixed if per_pixel else mixed.mean((1, 2)), atol=1e-6)
    np.testing.assert_allclose(targets.sum(-1), 1, atol=1e-6)
    assert len(np.unique(mixed.mean((1, 2)).diagonal())) > 4


def test_a_vmapped_sweep_of_strengths_equals_separate_runs():
    def apply(settings):
        return settings(KEY, IMAGES.astype(np.float32), LABELS, 16)

    both = jax.tree.map(lambda *values: jnp.array(values), Augmentation(), EVERYTHING)
    images, targets = jax.jit(jax.vmap(apply))(both)
    np.testing.assert_allclose(images[0], IMAGES, atol=1e-3)
    np.testing.assert_array_equal(targets[0], np.eye(16))
    expected = jax.jit(lambda: apply(EVERYTHING))()
    np.testing.assert_allclose(images[1], expected[0], atol=1e-2)
    np.testing.assert_allclose(targets[1], expected[1], atol=1e-5)


@pytest.mark.parametrize("bad", [{"flip": True}, {"flip": 2}, {"pad": -1}, {"pad_mode": "mirror"}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(JaxcnnError, match=next(iter(bad))):
        Augmentation(**bad)
