import dataclasses

import numpy as np
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import analysis, nn
from jaxcnn.data import ArraySplit, Augmentation, Preprocessing, Task, from_arrays
from jaxcnn.models import Trained

NAMES = ("dark $^$", "light")  # matplotlib would fail on this as a formula
IMAGES = np.array([10, 250, 100, 200], np.uint8).reshape(4, 1, 1, 1) * np.ones((4, 6, 6, 1), np.uint8)


@pytest.fixture(scope="module")
def trained():
    """Says "light" for images brighter than mid-grey."""
    model = nn.Sequential(conv=nn.Conv(2, 1, use_bias=False), pool=nn.GlobalAvgPool())
    params = {"conv": {"kernel": np.array([-1, 1], np.float32).reshape(1, 1, 1, 2)}}
    return Trained(model, params, {}, NAMES, Preprocessing((6, 6, 1), mean=0.5))


def drawn(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return [np.asarray(panel.images[-1].get_array()) for panel in figure.axes if panel.images]


def test_kernels_keep_zero_in_the_middle():
    kernel = np.array([0, 1, 2, 4], np.float32).reshape(2, 2, 1, 1) * np.array([1, -1])
    first, second = drawn(analysis.plot_kernels(kernel))
    assert first.ravel().tolist() == (1 - second).ravel().tolist() == [0.5, 0.625, 0.75, 1]


def test_mistakes_come_worst_first(trained):
    figure = analysis.plot_mistakes(trained, ArraySplit(IMAGES, np.array([1, 1, 1, 0])))
    assert [round(image[0, 0] * 255) for image in drawn(figure)] == [10, 200, 100]
    assert drawn(analysis.plot_mistakes(trained, ArraySplit(IMAGES, np.array([0, 1, 0, 1])))) == []


def test_mistakes_match_classes_by_name(trained):
    labels = np.array([1, 0, 1, 0])
    data = from_arrays(IMAGES, labels, validation=(IMAGES, labels), classes=NAMES[::-1])
    assert drawn(analysis.plot_mistakes(trained, data)) == []


def test_mistakes_in_a_folder(trained, tmp_path):
    for name, images in zip(NAMES, (IMAGES[:3], IMAGES[3:]), strict=True):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image[..., 0]).save(tmp_path / name / f"{index}.png")
    assert [round(image[0, 0] * 255) for image in drawn(analysis.plot_mistakes(trained, tmp_path))] == [250]


def test_the_worst_tags_and_values(trained):
    tags = dataclasses.replace(trained, task=Task("multilabel", ["dark", "light"]))
    figure = analysis.plot_mistakes(tags, ArraySplit(IMAGES, np.float32([[1, 0], [1, 1], [0, 1], [0, 1]])))
    assert [panel.get_title() for panel in figure.axes] == ["missed dark", "missed light\nsaid dark"]
    values = dataclasses.replace(trained, task=Task("regression", ["cm", "km"], mean=[0, 0], std=[1000, 1]))
    targets = values.predict(IMAGES) + np.float32([[0, 0], [500, 0], [0, 2], [0, 0]])
    figure = analysis.plot_mistakes(values, ArraySplit(IMAGES, targets), count=2)
    assert [round(image[0, 0] * 255) for image in drawn(figure)] == [100, 250]  # each on its own scale
    assert figure.axes[0].get_title() == "km 1.89\nsaid -0.108"


def test_the_worst_masks_lie_under_the_true_ones(trained):
    masks = np.array([0, 1, 0, 1]).reshape(4, 1, 1) * np.ones((4, 6, 6), np.int32)
    masks[0, :5], masks[1, 0], masks[2, :3] = -1, 0, 1
    pixels = Trained(trained.model[:1], trained.params, {}, NAMES, trained.preprocessing)
    figure = analysis.plot_mistakes(pixels, ArraySplit(IMAGES, masks))
    assert [panel.get_title() for panel in figure.axes] == ["true", "true", "50% wrong", "17% wrong"]
    true, _, said, _ = drawn(figure)
    assert (true == said).all(-1).tolist() == (masks[2] == 0).tolist()


def test_masks_leave_void_uncovered_and_name_their_classes(tmp_path):
    Image.fromarray(IMAGES[0, ..., 0]).save(tmp_path / "a.png")
    mask = np.array([-1, 0, 0, 2, 2, 2]) * np.ones((6, 1), int)
    figure = analysis.plot_masks(tmp_path, [mask], [NAMES[0], "absent", "road"])
    (overlay,) = drawn(figure)
    assert ((overlay[..., 3] > 0) == (mask >= 0)).all()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [NAMES[0], "road"]
    np.testing.assert_allclose(figure.legends[0].get_patches()[1].get_facecolor(), overlay[0, -1])
    with pytest.raises(jaxcnn.ShapeError, match="its own size"):
        analysis.plot_masks(IMAGES[:1], [mask[:3]])


def test_confusion_has_true_classes_in_rows(trained):
    (shares,) = drawn(analysis.plot_confusion(jaxcnn.evaluate(trained, (IMAGES, np.array([0, 0, 0, 1])))))
    np.testing.assert_allclose(shares, [[2 / 3, 1 / 3], [0, 1]])


def test_grad_cam_and_feature_maps_show_the_bright_half(trained):
    image = np.zeros((6, 6, 1), np.uint8)
    image[:3] = 255
    np.testing.assert_allclose(drawn(analysis.plot_grad_cam(trained, image, 1))[0], image[..., 0] / 255)
    given, dark, light = drawn(analysis.plot_feature_maps(trained, image, "conv"))
    np.testing.assert_allclose([light, 1 - dark], [given, given])


@pytest.mark.parametrize("shape", [(4,), (3, 2, 2)])
def test_grad_cam_of_a_signal_and_of_a_volume(shape, trained):
    params = {"conv": {"kernel": trained.params["conv"]["kernel"].reshape(*[1] * len(shape), 1, 2)}}
    model = Trained(trained.model, params, {}, NAMES, Preprocessing((*shape, 1), dtype="float32", white=None))
    x = np.zeros((*shape, 1), np.float32)
    x.flat[-3] = 1
    (heat,) = drawn(analysis.plot_grad_cam(model, x, 1))
    assert heat.ravel().tolist() == [0, 1, 0, 0]


def test_augmented_rows_lie_under_their_originals():
    images = np.random.default_rng(0).integers(0, 256, (4, 6, 6, 1), np.uint8)
    data = from_arrays(images, [0, 1, 0, 1], validation=0)
    panels = np.array(drawn(analysis.plot_augmented(data, Augmentation(flip=1.0), count=2, draws=1)))
    np.testing.assert_array_equal(panels[2:], panels[:2, :, ::-1])


def test_augmented_masks_follow_their_images():
    masks = np.random.default_rng(0).integers(0, 3, (4, 6, 6))
    data = from_arrays(IMAGES, masks, validation=0)
    before, after = drawn(analysis.plot_augmented(data, Augmentation(flip=1.0), count=1, draws=1))
    np.testing.assert_array_equal(after, before[:, ::-1])


def test_curves_draw_a_history():
    figure = analysis.plot_curves([{"epoch": 1, "train_loss": 2.0, "val_loss": 3.0, "val_accuracy": None}])
    drawn(figure)
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[2], [3]]


def test_curves_of_a_runs_folder(tmp_path):
    with pytest.raises(jaxcnn.JaxcnnError, match="records no epoch"):
        analysis.plot_curves(tmp_path)
    row = '{"epoch": 1, "train_loss": 2.0, "val_loss": 3.0, "val_accuracy": 0.5}\n'
    (tmp_path / "metrics.jsonl").write_text(row + '{"epoch": 2, "tra')  # as a killed run may leave it
    lines = [line for panel in analysis.plot_curves(str(tmp_path)).axes for line in panel.lines]
    assert [list(line.get_ydata()) for line in lines] == [[2], [3], [0.5]]


def test_what_is_no_picture_is_refused(trained):
    with pytest.raises(jaxcnn.ShapeError, match="kernel"):
        analysis.plot_kernels(np.ones((4, 2)))
    with pytest.raises(jaxcnn.ShapeError, match="feature maps"):
        analysis.plot_feature_maps(trained, IMAGES[0], "pool")
