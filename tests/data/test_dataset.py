import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcnn import JaxcnnError
from jaxcnn.data import Preprocessing, from_arrays

RANDOM = np.random.RandomState(0)
IMAGES = RANDOM.randint(0, 256, (40, 8, 8, 3), np.uint8)
LABELS = np.arange(40) % 4


def numbered(count):
    return np.arange(count, dtype=np.float32).reshape(-1, 1, 1)


@given(st.lists(st.integers(2, 60), min_size=1, max_size=6), st.sampled_from([0.1, 0.25]), st.integers(0, 9))
def test_validation_is_a_stratified_part_of_the_data(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    data = from_arrays(numbered(len(labels)), labels, validation=fraction, seed=seed)
    rows = np.concatenate([data.train.inputs, data.validation.inputs]).ravel().astype(int)
    assert sorted(rows) == list(range(len(labels)))
    assert (labels[rows] == np.concatenate([data.train.targets, data.validation.targets])).all()
    held = np.bincount(data.validation.targets, minlength=len(sizes))
    assert np.abs(held - fraction * np.array(sizes)).max() < 1.5
    assert set(data.train.targets) == set(labels)


def test_rows_sorted_by_label_give_a_shuffled_and_seeded_validation():
    def held(seed):
        return from_arrays(numbered(200), np.arange(200) // 100, seed=seed).validation.inputs.ravel().tolist()

    assert held(0) == held(0) != held(1)
    assert np.ptp(held(0)[:10]) > 50
    assert max(held(0)[:10]) < 100 <= min(held(0)[10:])


def test_statistics_come_from_the_training_split_alone():
    white = np.full_like(IMAGES, 255), LABELS
    for data in (from_arrays(IMAGES, LABELS, test=white), from_arrays(IMAGES, LABELS, validation=white)):
        np.testing.assert_allclose(data.preprocessing.mean, data.train.inputs.mean((0, 1, 2)) / 255)
        np.testing.assert_allclose(data.preprocessing.std, data.train.inputs.std((0, 1, 2)) / 255)
        assert not (data.train.inputs == 255).all(axis=(1, 2, 3)).any()


@pytest.mark.parametrize("shape", [(40, 12, 2), (40, 4, 5, 6, 2)])
def test_sequences_and_volumes_with_values_to_regress_on(shape):
    x = 1e4 + RANDOM.randn(*shape)
    x[..., 1] = 7
    data = from_arrays(x, RANDOM.randn(40, 3))
    assert (data.classes, data.train.targets.dtype, data.preprocessing.shape) == (None, np.float32, shape[1:])
    normalised = np.asarray(data.preprocessing.normalise(data.train.inputs)).reshape(-1, 2)
    np.testing.assert_allclose([normalised.mean(0), normalised.std(0)], [[0, 0], [1, 0]], atol=2e-3)


def test_per_pixel_labels():
    data = from_arrays(IMAGES, IMAGES[..., :1] // 100)
    assert data.classes == ("0", "1", "2")
    np.testing.assert_array_equal(data.train.targets, data.train.inputs[..., 0] // 100)
    larger = Preprocessing((16, 24, 3), crop_pct=0.9)
    resized = from_arrays(IMAGES, IMAGES[..., 0] // 100, preprocessing=larger)
    np.testing.assert_array_equal(resized.train.targets, data.train.targets.repeat(2, 1).repeat(3, 2))
    with pytest.raises(JaxcnnError, match="not resized"):
        from_arrays(IMAGES, IMAGES[..., 0] / 100, preprocessing=larger)


@pytest.mark.parametrize(
    "labels", [LABELS[:, None], np.eye(4)[LABELS], LABELS.astype(str).astype(object), LABELS.astype("S")]
)
def test_forms_of_the_same_labels(labels):
    assert from_arrays(IMAGES, labels).fingerprint == from_arrays(IMAGES, LABELS).fingerprint


def test_labels_map_by_name():
    names = from_arrays(IMAGES[:2], ["b", "a"], classes=["c", "b", "a"], validation=0)
    numbers = from_arrays(IMAGES[:2], [7, 3], classes=["3", "7"], validation=0)
    assert (names.train.targets.tolist(), numbers.train.targets.tolist()) == ([1, 2], [1, 0])


def test_two_classes_with_one_name_stay_two():
    classes = ("crane", "cat", "crane", "dog")
    data = from_arrays(IMAGES, LABELS, classes=classes, validation=0)
    assert (data.classes, data.train.targets.tolist()) == (classes, LABELS.tolist())
    with pytest.raises(JaxcnnError, match="two classes are named 'crane'"):
        from_arrays(IMAGES, ["crane"] * 40, classes=classes)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (IMAGES, LABELS, {"classes": ["a", "b", "c"]}, "label 3 in the train data"),
        (IMAGES, LABELS, {"test": (IMAGES, LABELS + 1)}, "label '4' in the test data"),
        (IMAGES, LABELS - 1, {}, "label -1"),
        (IMAGES, LABELS[1:], {}, "a label for each"),
        (IMAGES[:0], LABELS[:0], {}, "one or more"),
        (IMAGES, np.where(LABELS == 2, np.nan, 1.5), {}, "NaN or infinity at index 2"),
        (IMAGES * np.nan, LABELS, {}, "inputs hold NaN"),
        (np.moveaxis(IMAGES, -1, 1), LABELS, {}, "channels-first"),
        ([IMAGES[0], IMAGES[1, 1:]], [0, 1], {}, "differ in shape"),
        (["a.png", "b.png"], [0, 1], {}, "batch of numbers"),
        (IMAGES, LABELS, {"validation": 10}, "fraction"),
    ],
)
def test_bad_data_is_refused(x, y, options, message):
    with pytest.raises(JaxcnnError, match=message):
        from_arrays(x, y, **options)


def test_the_fingerprint_names_what_changed():
    def fingerprint(x, **options):
        steps = Preprocessing((8, 8, 3))
        return from_arrays(IMAGES, LABELS, test=(x, LABELS), preprocessing=steps, **options).fingerprint

    def changed(other):
        return {part for part, text in fingerprint(IMAGES).items() if other[part] != text}

    edited = IMAGES.copy()
    edited[17, 3, 4, 1] ^= 1
    assert changed(fingerprint(IMAGES.copy())) == set()
    assert changed(fingerprint(edited)) == {"test"}
    assert changed(fingerprint(IMAGES, seed=1)) == {"train", "validation"}
    assert changed(fingerprint(IMAGES, classes="abcd")) == {"classes"}


@pytest.mark.parametrize("shape", [(1, 500), (4, 32, 32), (16, 16, 16), (2, 8, 8, 8)])
def test_a_doubtful_channel_axis_must_be_stated(shape):
    x = RANDOM.randn(4, *shape)
    with pytest.raises(JaxcnnError, match="holds the channels"):
        from_arrays(x, [0, 1, 0, 1])
    assert from_arrays(x, [0, 1, 0, 1], channels="last").preprocessing.shape == shape
    assert from_arrays(x, [0, 1, 0, 1], channels="none").preprocessing.shape == (*shape, 1)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_large_inputs_keep_their_small_differences(dtype):
    x = (RANDOM.randint(0, 50, (40, 6, 2)) + np.array([1.7e9, 0])).astype(dtype)
    data = from_arrays(x, LABELS, validation=0)
    steps = Preprocessing.from_dict(data.preprocessing.to_dict())
    np.testing.assert_allclose(
        steps.normalise(steps.prepare(x)), (x - x.mean((0, 1))) / x.std((0, 1)), atol=1e-5
    )
    np.testing.assert_array_equal(steps.prepare(data.train.inputs), data.train.inputs)
