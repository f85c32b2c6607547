import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxcnn import JaxcnnError
from jaxcnn.data import VOID, Preprocessing, Task, from_arrays, held_out, load, load_held_out

STRIPES = np.tile(np.arange(12) // 4, (6, 1))  # the classes 0, 1 and 2, from left to right
COLOURS = np.array([[0, 0, 0], [128, 64, 128], [255, 0, 0]], np.uint8)


def save(path, picture):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture.astype(np.uint8))).save(path)


def indexed(mask, colours=COLOURS):
    picture = Image.frombytes("P", mask.shape[::-1], mask.astype(np.uint8).tobytes())
    picture.putpalette(colours.tobytes())
    return picture


@pytest.fixture
def read(tmp_path):
    def read(mask, listed=None, **options):
        save(tmp_path / "images/a.png", STRIPES)
        save(tmp_path / "masks/a.png", mask)
        if listed is not None:
            (tmp_path / "classes.txt").write_text(listed)
        data = load(tmp_path, validation=0, **options)
        (tmp_path / "classes.txt").unlink(missing_ok=True)  # a saved model must do without
        again = load_held_out(tmp_path, data.preprocessing, Task.from_dict(data.task.to_dict()))
        np.testing.assert_array_equal(again.targets, data.train.targets, strict=True)
        return data.classes, data.train.targets[0, 0, ::4].tolist()

    return read


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/{name}.bmp", "{split}/masks/{name}.png"),
        ("images/{split}/{name}.png", "annotations/{split}/{name}.PNG"),
        ("{split}/{name}.png", "{split}annot/{name}.png"),
        ("{split}/{name}.png", "{split}_labels/{name}_L.png"),
        ("{split}_images/city/img_{name}.png", "{split}_masks/city/mask_{name}.png"),
        ("{split}/{name}.png", "{split}/{name}_mask.png"),
    ],
)
def test_images_and_masks_are_joined_by_name(tmp_path, image, mask):
    for level, (split, name) in enumerate([("train", "1"), ("train", "10"), ("val", "1"), ("test", "2")]):
        save(tmp_path / image.format(split=split, name=name), np.full((6, 12), level))
        save(tmp_path / mask.format(split=split, name=name), np.full((6, 12), level))
    data = load(tmp_path)
    assert (data.task.kind, len(data.train), len(data.validation), len(data.test)) == (
        "segmentation",
        2,
        1,
        1,
    )
    for split in data.train, data.validation, data.test:
        np.testing.assert_array_equal(split.inputs[..., 0], split.targets)


@pytest.mark.parametrize(
    ("levels", "options", "classes", "labels"),
    [
        ([0, 1, 2], {}, "0 1 2", [0, 1, 2]),
        ([0, 1, 255], {}, "0 1", [0, 1, VOID]),
        ([0, 255, 0], {}, "0 255", [0, 1, 0]),
        ([0, 255, 0], {"listed": "sky\nroad"}, "sky road", [0, 1, 0]),
        ([0, 255, 0], {"listed": "a\nb\nc"}, "a b c", [0, VOID, 0]),
        ([0, 1, 2], {"listed": "paper\ncolour\nink"}, "paper colour ink", [0, 1, 2]),
        ([0, 38, 75], {}, "0 38 75", [0, 1, 2]),
        ([0, 128, 255], {"ignore": []}, "0 128 255", [0, 1, 2]),
        ([0, 128, 255], {"ignore": 128}, "0 255", [0, VOID, 1]),
        ([0, 128, 255], {"listed": "a\nb\nc"}, "a b c", [0, 1, 2]),
        ([1, 2, 3], {"listed": "a, b, c"}, "a b c", [0, 1, 2]),
        ([0, 1, 2], {"ignore": 0}, "1 2", [VOID, 0, 1]),
        ([0, 1, 2], {"listed": "a\nb\n", "ignore": 2}, "a b", [0, 1, VOID]),
        ([0, 1, 2], {"listed": "a\nb\nc", "ignore": "b"}, "a c", [0, VOID, 1]),
        ([0, 1, 2], {"listed": "\ufeffVoid\r\nb\r\n\r\nc"}, "b c", [VOID, 0, 1]),
        ([0, 7, 2], {"listed": "id,name\n7,a\n0,b\n2,c"}, "a b c", [1, 0, 2]),
    ],
)
def test_grey_masks(read, levels, options, classes, labels):
    assert read(np.array(levels)[STRIPES], **options) == (tuple(classes.split()), labels)


@pytest.mark.parametrize(
    "listed",
    [
        "sky 0 0 0\nroad 128 64 128\ncar 255 0 0",
        "name,r,g,b\nsky, 0, 0, 0\nroad, 128, 64, 128\ncar, 255, 0, 0",
        "Our classes\nB;G;R;Name;Remarks\n0;0;0.0;sky;seen\n128;64;128;road;\n0;0;255;car;",
        "# label:color_rgb:parts:actions\nsky:0,0,0::\nroad:128,64,128::\ncar:255,0,0::",
        "0\tsky\t#000000\n1\troad\t#804080\n2\tcar\t#FF0000",
    ],
)
def test_colour_and_palette_masks_with_a_list(read, listed):
    for mask in COLOURS[2 - STRIPES], indexed(2 - STRIPES):
        assert read(mask, listed) == (("sky", "road", "car"), [2, 1, 0])


@pytest.mark.parametrize("listed", ["255 0 0\n0 0 0\n128 64 128", "b,g,r\n0,0,255\n0,0,0\n128,64,128"])
def test_a_list_of_colours_alone_orders_the_classes(read, listed):
    assert read(COLOURS[STRIPES], listed) == (("#ff0000", "#000000", "#804080"), [1, 2, 0])


def test_colour_and_palette_masks_without_one(read):
    assert read(indexed(STRIPES, COLOURS[::-1])) == (("0", "1", "2"), [0, 1, 2])
    assert read(COLOURS[STRIPES]) == (("#000000", "#804080", "#ff0000"), [0, 1, 2])
    assert read(COLOURS[STRIPES], ignore="#000000") == (("#804080", "#ff0000"), [VOID, 0, 1])


@pytest.mark.parametrize(
    ("mask", "listed", "message"),
    [
        (STRIPES, "a\nb", r"label 2 in .*a\.png.*ignore=2"),
        (np.array([0, 128, 255])[STRIPES], None, "255 could be void or a class"),
        (np.arange(184, 256).reshape(6, 12), None, "smoothed"),
        (COLOURS[STRIPES], "a\nb\nc", "which is which"),
        (COLOURS[STRIPES], "a 0 0 0\nb 128 ? 128\nc 255 0 0", r"classes\.txt.*red, green and blue"),
        (STRIPES.T, None, "proportions"),
    ],
)
def test_doubtful_masks_are_refused(read, mask, listed, message):
    with pytest.raises(JaxcnnError, match=message):
        read(mask, listed)


def test_lone_files_and_differing_palettes(read, tmp_path):
    save(tmp_path / "images/b.png", STRIPES + 1)
    save(tmp_path / "masks/b.png", indexed(STRIPES, COLOURS[::-1]))
    with pytest.raises(JaxcnnError, match="do not share a palette"):
        read(indexed(STRIPES))
    save(tmp_path / "masks/b.png", STRIPES)
    save(tmp_path / "images/c.png", STRIPES + 2)
    save(tmp_path / "masks/d.png", STRIPES)
    with pytest.raises(JaxcnnError, match=r"d\.png has no image"):
        load(tmp_path)
    assert len(load(tmp_path, skip_bad=True).skipped) == 2


def test_masks_cover_the_whole_image_in_memory_and_streamed(tmp_path):
    for index in range(3):
        mask = np.roll(STRIPES, 4 * index, 1).repeat(index + 1, 0).repeat(index + 1, 1)
        save(tmp_path / f"images/{index}.png", 100 * mask)
        save(tmp_path / f"masks/{index}.png", indexed(mask))
    cropping = Preprocessing((3, 3, 3), crop_pct=0.6)
    memory, streamed = (load(tmp_path, preprocessing=cropping, memory_limit=limit) for limit in (2**20, 0))
    for data in memory, streamed:
        whole = data.train.joined(data.validation)
        inputs, masks, _ = next(whole.evaluation_batches(3))
        np.testing.assert_array_equal(np.round(inputs[..., 0] / 100), masks)
        assert data.task.class_weights("balanced", whole.target_chunks()).tolist() == [1, 1, 1]
    assert streamed.fingerprint["train"] != streamed.fingerprint["validation"]


@pytest.mark.parametrize("suffix", ["npy", "tif"])
def test_volumes(tmp_path, suffix):
    masks = np.random.RandomState(0).randint(-1, 3, (2, 5, 6, 7)).astype(np.int16)
    for folder, arrays in {"images": masks * 500, "masks": masks}.items():
        (tmp_path / folder).mkdir()
        for index, array in enumerate(arrays):
            (np.save if suffix == "npy" else tifffile.imwrite)(tmp_path / folder / f"{index}.{suffix}", array)
    data = load(tmp_path, validation=0)
    np.testing.assert_array_equal(data.train.inputs, 500 * masks[..., None])
    np.testing.assert_array_equal(data.train.targets, masks)
    assert (
        load(tmp_path, size=(10, 6, 14), validation=0).train.targets[:, ::2, :, ::2].tolist()
        == masks.tolist()
    )
    assert from_arrays(masks * 500.0, masks, validation=0).task == data.task


@pytest.mark.parametrize("form", [np.array([0, 1, 2]), np.eye(3), COLOURS, np.array([0.0, 1, 2])[:, None]])
def test_forms_of_masks_in_arrays(form):
    x = np.zeros((1, 6, 12, 3), np.uint8)
    assert from_arrays(x, form[STRIPES][None], task="segmentation", validation=0).train.targets.tolist() == [
        STRIPES.tolist()
    ]


def test_masks_map_to_a_models_classes_by_name():
    x, y = np.zeros((1, 6, 12), np.uint8), np.array([0, 1, 255])[STRIPES][None]
    data = from_arrays(x, y, classes=["sky", "road"], validation=(x, y))
    model = Task("segmentation", ["car", "road", "sky"])
    assert held_out(data, data.preprocessing, model).targets[0, 0, ::4].tolist() == [2, 1, VOID]
    with pytest.raises(JaxcnnError, match="label 255"):  # more likely the foreground than void
        held_out((x, y // 255 * 255), data.preprocessing, Task("segmentation", ["sky", "road"]))
