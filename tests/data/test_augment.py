import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

from jaxcnn import JaxcnnError
from jaxcnn.data import VOID, Augmentation, augment
from jaxcnn.data.augment import colour, geometry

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
    moves = Augmentation(crop=0.6, pad=2, flip=0.5, vertical_flip=0.5)
    floats = IMAGES.astype(np.float32)
    np.testing.assert_allclose(*run(moves, floats, floats), atol=1e-3)
    labels = 10 * (IMAGES[..., 0] > 127).astype(np.int32)
    images, moved = run(moves, labels[..., None].astype(np.float32), labels)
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


@pytest.mark.thorough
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


@pytest.mark.parametrize(("pad_mode", "scipy_mode"), [("reflect", "mirror"), ("zeros", "grid-constant")])
def test_warps_equal_scipy_and_masks_follow(pad_mode, scipy_mode):
    random = np.random.RandomState(0)
    volumes, masks = random.rand(3, 2, 6, 8, 1).astype(np.float32), random.randint(0, 5, (3, 2, 6, 8))
    matrices, shifts, centre = random.randn(3, 2, 2), random.randn(3, 2), np.array([2.5, 3.5])
    warp = jax.jit(functools.partial(geometry.warp, pad_mode=pad_mode))
    moved, labels = jax.device_get(warp(volumes, masks, matrices, shifts))
    for i, depth in np.ndindex(3, 2):
        expected = functools.partial(
            ndimage.affine_transform,
            matrix=matrices[i],
            offset=centre + shifts[i] - matrices[i] @ centre,
            mode=scipy_mode,
        )
        np.testing.assert_allclose(
            moved[i, depth], expected(volumes[i, depth, ..., 0], order=1)[..., None], atol=1e-5
        )
        np.testing.assert_array_equal(labels[i, depth], expected(masks[i, depth], order=0, cval=VOID))


def test_affine_draws_within_its_strengths():
    coordinates = np.stack([np.stack(np.mgrid[:5, :5], -1)] * 200).astype(np.float32)
    moved, _ = run(Augmentation(rotate=30, scale=0.25), coordinates, np.zeros(200))
    along, across = (moved[:, 3, 2] - moved[:, 2, 2]).T
    angles, zooms = np.degrees(np.arctan2(across, along)), np.hypot(along, across)
    assert -30.01 < angles.min() < -28 < 28 < angles.max() < 30.01
    assert 0.799 < zooms.min() < 0.82 < 1.22 < zooms.max() < 1.251


def test_the_operations_of_trivial_augment_equal_pillows():
    pixels = (20 + 200 * np.random.RandomState(0).rand(24, 24, 3) ** 2).astype(np.uint8)
    photo, factor = Image.fromarray(pixels), 1 - 0.99 * 2 / 3
    expected = {
        "identity": photo,
        "rotate": photo.rotate(90),
        "translate_x": photo.transform(photo.size, Image.Transform.AFFINE, (1, 0, -8, 0, 1, 0)),
        "brightness": ImageEnhance.Brightness(photo).enhance(factor),
        "saturation": ImageEnhance.Color(photo).enhance(factor),
        "contrast": ImageEnhance.Contrast(photo).enhance(factor),
        "sharpness": ImageEnhance.Sharpness(photo).enhance(factor),
        "posterise": ImageOps.posterize(photo, 4),
        "solarise": ImageOps.solarize(photo, 85),
        "autocontrast": ImageOps.autocontrast(photo),
        "equalise": ImageOps.equalize(photo),
    }
    chosen = np.array([colour.OPERATIONS.index(name) for name in expected])
    batch = np.stack([pixels] * len(chosen))
    operate = jax.jit(functools.partial(colour.operate, pad_mode="zeros"))
    results, masks = operate(batch, batch[..., 0], chosen, np.full(len(chosen), -2 / 3))
    for (name, picture), result in zip(expected.items(), np.asarray(results, int), strict=True):
        np.testing.assert_allclose(result, np.asarray(picture), atol=1, err_msg=name)
    np.testing.assert_array_equal(masks, [*results[:3, ..., 0], *batch[3:, ..., 0]])


def test_trivial_augment_changes_its_share_and_keeps_deep_levels():
    deep = np.stack([np.random.RandomState(0).randint(0, 4096, (6, 8, 1))] * 200).astype(np.float32)
    results, _ = run(Augmentation(trivial=0.5), deep, np.zeros(200))
    assert 80 < (np.abs(results - deep).max((1, 2, 3)) < 0.01).sum() < 135
    assert 0 <= results.min() < results.max() < 4096


def test_the_parts_of_an_example_get_the_same_draw():
    x = {"left": IMAGES, "right": IMAGES, "age": LABELS[:, None].astype(np.float32)}
    y = (LABELS, IMAGES[..., 0].astype(np.float32))
    x, (shares, pixels) = run(Augmentation(flip=0.5, mixup=1.0), x, y, num_classes=(16, 1))
    np.testing.assert_array_equal(x["left"], x["right"])
    np.testing.assert_allclose(x["left"][..., 0], pixels, atol=0.51)
    np.testing.assert_allclose(x["age"][:, 0], shares @ LABELS, atol=1e-4)
    assert (x["left"] != IMAGES).any()


@pytest.mark.parametrize(
    "bad", [{"flip": True}, {"flip": 2}, {"pad": -1}, {"rotate": 181}, {"pad_mode": "mirror"}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(JaxcnnError, match=next(iter(bad))):
        Augmentation(**bad)
