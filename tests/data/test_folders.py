import hashlib
import json

import pytest
from PIL import Image

from jaxcnn import JaxcnnError
from jaxcnn.data import ArraySplit, FileSplit, Preprocessing, format_1, load, load_held_out

PETS = {"cat/a.png": 1, "cat/more/b.PNG": 2, "dog/a.png": 3, "dog/b.JPEG": 4}
EXPECTED = {1: "cat", 2: "cat", 3: "dog", 4: "dog"}


def under(folder, levels, offset=0):
    return {f"{folder}/{name}": level + offset for name, level in levels.items()}


@pytest.mark.parametrize("inside", [".", "unzipped", "train", "unzipped/Training", "train/train"])
def test_a_folder_per_class_among_litter(make_images, contents, inside):
    litter = {".ipynb_checkpoints/a.png": 9, "__MACOSX/cat/a.png": 9, "cat/._a.png": 9, "dog/Thumbs.db": 9}
    data = load(make_images(under(inside, PETS | litter)), validation=0.5)
    assert (data.classes, data.test, len(data.validation)) == (("cat", "dog"), None, 2)
    assert contents(data.train, data.classes) | contents(data.validation, data.classes) == EXPECTED


@pytest.mark.parametrize(
    "names",
    ["train val test", "Train Valid TEST", "training validation testing", "seg_train seg_val seg_test"],
)
def test_splits_with_a_class_missing_from_the_test_folder(make_images, contents, names):
    train, validation, test = names.split()
    root = make_images(under(train, PETS) | under(validation, PETS, 10) | {f"{test}/dog/z.png": 20})
    data = load(root)
    assert contents(data.train, data.classes) == EXPECTED
    assert set(contents(data.validation, data.classes)) == {11, 12, 13, 14}
    assert contents(data.test, data.classes) == {20: "dog"}
    saved = ("bird", "dog", "cat")
    for path in (root, root / test):
        assert contents(load_held_out(path, data.preprocessing, saved), saved) == {20: "dog"}


def test_validation_never_comes_from_the_test_folder(make_images, contents):
    data = load(make_images(under("train", PETS) | under("test", PETS, 10)), validation=0.5)
    assert set(contents(data.validation, data.classes)) < set(EXPECTED)
    assert len(data.test) == 4


@pytest.mark.parametrize("classes", [("bus", "train"), ("bus", "test tube", "train"), ("test_a", "test_b")])
def test_classes_that_sound_like_splits(make_images, classes):
    files = [f"{name}/{i}.png" for name in classes for i in range(2)]
    assert load(make_images({file: level for level, file in enumerate(files)})).classes == classes


def test_numbered_classes_are_in_numeric_order(make_images):
    assert load(make_images({f"{n}/a.png": n for n in (1, 2, 10)}), validation=0).classes == ("1", "2", "10")


def test_images_without_a_class_are_reported(make_images, caplog):
    data = load(make_images(under("train", PETS) | {"test/1.png": 9, "preview.png": 9}))
    assert (data.test, len(data.skipped)) == (None, 2)
    assert "Left out 2" in caplog.text


def test_skipping_a_truncated_image_is_opt_in_and_counted(make_images):
    root = make_images(PETS)
    (root / "cat/cut.png").write_bytes((root / "cat/a.png").read_bytes()[:45])
    with pytest.raises(JaxcnnError, match=r"cut\.png"):
        load(root)
    data = load(root, skip_bad=True)
    assert len(data.train) + len(data.validation) == 4
    assert ["cut.png" in reason for reason in data.skipped] == [True]


def test_size_channels_and_streaming_follow_the_images(make_images):
    root = make_images(PETS)
    assert load(root).preprocessing.shape == (8, 8, 1)
    assert isinstance(load(root).train, ArraySplit)
    assert isinstance(load(root, memory_limit=255).train, FileSplit)
    assert load(root, memory_limit=0).preprocessing == load(root).preprocessing
    for index in range(5):
        Image.new("RGB", (400 + index, 300), "red").save(root / f"cat/{index}.jpg")
    assert load(root).train.inputs.shape[1:] == (224, 224, 3)
    assert load(root, size=(12, 16)).train.inputs.shape[1:] == (12, 16, 3)
    given = Preprocessing((16, 16, 3), mean=(0.5,), crop_pct=0.9)
    assert load(root, preprocessing=given).preprocessing == given


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "holds no images"),
        (["a.png", "b.png"], "have no labels"),
        (["cat/a.png", "cat/b.png"], "second class"),
        (["images/a.png", "masks/b.png"], "images and masks"),
        (["test/cat/a.png", "test/dog/a.png"], "no training data"),
        (["train/cat/a.png", "train/dog/a.png", "test/cow/a.png"], "label 'cow' in the test data"),
    ],
)
def test_unusable_folders(make_images, names, message):
    with pytest.raises(JaxcnnError, match=message):
        load(make_images(dict.fromkeys(names, 0)))


@pytest.mark.parametrize("memory_limit", [0, 2**20])
def test_a_copy_of_a_training_file_is_not_scored(make_images, contents, memory_limit):
    root = make_images(under("train", PETS) | {"test/cat/renamed.png": 2, "test/dog/new.png": 20})
    data = load(root, validation=0, memory_limit=memory_limit)
    assert contents(data.test, data.classes) == {20: "dog"}
    assert ["renamed.png is a copy of" in line for line in data.skipped] == [True]
    (root / "test/dog/new.png").unlink()
    with pytest.raises(JaxcnnError, match="every test file is also a training file"):
        load(root, validation=0)


def test_copies_do_not_straddle_the_hold_out(make_images):
    levels = {f"{'ab'[i % 2]}/{i}.png": i % 14 for i in range(20)}
    data = load(make_images(levels), validation=0.5)
    assert data.skipped
    assert not set(data.train.inputs.flat) & set(data.validation.inputs.flat)


def test_no_file_or_class_is_dropped_unannounced(make_images, contents):
    root = make_images(PETS | {"dog/c.tga": 9})
    Image.new("L", (8, 8), 5).save(root / "dog/c.jp2")
    data = load(root, validation=0)
    assert contents(data.train, data.classes) == EXPECTED | {5: "dog"}
    assert ["c.tga" in line for line in data.skipped] == [True]
    (root / "cow").symlink_to(root / "unplugged")
    with pytest.raises(JaxcnnError, match="cow' is a broken link"):
        load(root)


def test_a_few_names_that_sound_like_masks(make_images):
    names = [*(f"{kind}/{i}.png" for kind in "ab" for i in range(3)), "a/0_label.png"]
    assert len(load(make_images({name: i for i, name in enumerate(names)}), validation=0).train) == 7


def test_classes_that_sound_like_masks(make_images):
    assert load(make_images({"mask/1.png": 1, "no_mask/1.png": 2}), validation=0).classes == (
        "mask",
        "no_mask",
    )


@pytest.mark.parametrize("memory_limit", [0, 2**20])
def test_the_fingerprint_of_format_1_is_what_it_was(tmp_path, memory_limit):
    for level, name in enumerate(["a/1", "a/2", "b/1", "b/2"]):
        (path := tmp_path / f"{name}.pgm").parent.mkdir(exist_ok=True)
        path.write_bytes(b"P5 2 2 255\n" + bytes([level, 10, 20, 30]))
    stored = {0: "21eeb3aaba4121d4", 2**20: "adf4d548561d90c8"}[memory_limit]
    texts = format_1.fingerprint(load(tmp_path, memory_limit=memory_limit))
    assert hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()[:16] == stored
