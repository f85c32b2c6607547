import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxcnn import JaxcnnError
from jaxcnn.data import Preprocessing, list_images, load, read_image
from jaxcnn.data.levels import pack_colours, read_mask

PIXELS = np.random.RandomState(0).randint(0, 256, (6, 10, 3), np.uint8)
# What a camera stores, for each EXIF orientation, of a scene that is upright.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def save_turned(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation](PIXELS)).save(path, exif=exif, lossless=True)


def write_png(path, size, depth, colour_type, row, transparent=None):
    header = struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0)
    chunks = {b"IHDR": header, b"tRNS": transparent, b"IDAT": zlib.compress(b"\0" + row), b"IEND": b""}
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
            for name, body in chunks.items()
            if body is not None
        )
    )


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    save_turned(tmp_path / f"a.{suffix}", orientation)
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), PIXELS)


def test_exif_orientation_is_applied_in_training_and_prediction(tmp_path):
    for orientation in STORED:
        (tmp_path / str(orientation % 2)).mkdir(exist_ok=True)
        save_turned(tmp_path / str(orientation % 2) / f"{orientation}.png", orientation)
    data = load(tmp_path)
    for batch in (data.train.inputs, data.preprocessing.prepare(list_images(tmp_path))):
        np.testing.assert_array_equal(batch, np.broadcast_to(PIXELS, batch.shape))


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *[("jpg", mode) for mode in ("RGB", "CMYK")],
        *[("tif", mode) for mode in ("RGB", "CMYK", "P", "RGBA")],
        *[("webp", "RGB"), ("bmp", "RGB"), ("bmp", "P"), ("gif", "P"), ("ppm", "RGB")],
    ],
)
def test_formats_and_modes(tmp_path, suffix, mode):
    Image.new("RGB", (9, 5), (204, 51, 102)).convert(mode).save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert (image.shape, image.dtype) == ((5, 9, 3), np.uint8)
    np.testing.assert_allclose(image, np.broadcast_to([204, 51, 102], image.shape), atol=3)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_is_scaled_by_its_depth(tmp_path, suffix):
    Image.fromarray(np.array([[0, 300, 25700, 65535]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}")[0, :, 1].tolist() == [0, 1, 100, 255]


def test_float_images_must_have_a_known_scale(tmp_path):
    Image.fromarray(np.array([[0, 0.2, 1]], np.float32)).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]
    Image.fromarray(np.array([[-1000, 3000]], np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(JaxcnnError, match=r"a\.tif.*from_arrays"):
        read_image(tmp_path / "a.tif")


def test_transparency_is_composited_on_white(tmp_path):
    Image.fromarray(np.array([[[0, 0], [0, 128], [0, 255]]], np.uint8)).save(tmp_path / "alpha.png")
    palette = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([0] * 9)
    palette.save(tmp_path / "palette.png", transparency=bytes([0, 128, 255]))
    for name in ("alpha.png", "palette.png"):
        assert read_image(tmp_path / name)[0, :, 0].tolist() == [255, 127, 0]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (4, 0, b"\x12", b"\0\1"),
        (16, 0, b"\x11\x11\x22\x22", b"\x11\x11"),
        (16, 2, b"\x11\x99" * 3 + b"\x22" * 6, b"\x11\x99" * 3),
    ],
)
def test_a_transparent_colour_at_other_depths(tmp_path, depth, colour_type, row, transparent):
    write_png(tmp_path / "a.png", (2, 1), depth, colour_type, row, transparent)
    assert read_image(tmp_path / "a.png")[0, :, 0].tolist() == [255, 0x22]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 100_000])
def test_a_huge_image_is_refused_by_name(tmp_path, side):
    write_png(tmp_path / "huge.png", (side, side), 8, 0, b"")
    with pytest.raises(JaxcnnError, match=r"huge\.png.*150,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif", "tif"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_truncated_image_is_an_error_naming_it(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(JaxcnnError, match=rf"cut\.{suffix}"):
        read_image(path)


def test_listing_takes_any_letter_case_once_and_no_litter(make_images):
    wanted = ["a/deep/z.webp", "a/x.JPEG", "a/y.Png"]
    litter = [".ipynb_checkpoints/x.png", "a/._x.png", "__MACOSX/a/x.png", "a/Thumbs.db", "a/.DS_Store"]
    root = make_images(dict.fromkeys(wanted + litter, 0))
    (root / "a/loop").symlink_to(root)
    assert list_images(root) == [root / name for name in wanted]


@pytest.mark.parametrize(
    "odd", [(0x011A, 2, 3, b"72\0\0"), (0x0131, 3, 2, b"\1\0\2\0"), (0x0213, 4, 1, b"\0\0\0\x7f")]
)
def test_an_exif_tag_of_the_wrong_type_does_not_matter(tmp_path, odd):
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in ((0x0112, 3, 1, b"\6\0\0\0"), odd))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(STORED[6](PIXELS)).save(tmp_path / "odd.jpg", exif=exif)
    np.testing.assert_array_equal(
        read_image(tmp_path / "odd.jpg"), np.rot90(Image.open(tmp_path / "odd.jpg"), -1)
    )


@pytest.mark.parametrize("orientation", STORED)
def test_deep_images_and_masks_are_turned_too(tmp_path, orientation):
    deep = STORED[orientation](PIXELS.astype(np.uint16))
    tifffile.imwrite(tmp_path / "a.tif", deep, photometric="rgb", extratags=[(0x0112, 3, 1, orientation)])
    steps = Preprocessing((1, 1, 3), dtype="float32", white=1023)
    np.testing.assert_array_equal(steps.whole(tmp_path / "a.tif"), PIXELS)
    save_turned(tmp_path / "a.png", orientation)
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png")[0], pack_colours(PIXELS))
