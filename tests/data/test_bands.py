import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxcnn import JaxcnnError
from jaxcnn.data import Preprocessing, list_images, load, read_image

DEEP = np.random.RandomState(0).randint(0, 4096, (2, 9, 10, 12)).astype(np.uint16)


@pytest.fixture
def write(tmp_path):
    def write(examples, suffix, save=np.save, **options):
        for name, example in zip("ab", examples, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            save(tmp_path / name / f"1.{suffix}", example, **options)
        return tmp_path

    return write


def with_pillow(path, example, **options):
    Image.fromarray(example[..., 0]).save(path, **options)


def colour_png(path, example):
    header = struct.pack(">IIBBBBB", *example.shape[1::-1], 16, 2, 0, 0, 0)
    rows = example.astype(">u2").reshape(len(example), -1).view(np.uint8)
    filtered = b"".join(b"\2" + row.tobytes() for row in np.diff(rows, axis=0, prepend=np.uint8(0)))
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(filtered), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def planar(path, example):
    tifffile.imwrite(path, np.moveaxis(example, -1, 0), photometric="minisblack", planarconfig="separate")


@pytest.mark.parametrize(
    ("bands", "suffix", "save", "options"),
    [
        (1, "png", with_pillow, {}),
        (1, "tif", with_pillow, {"compression": "tiff_lzw"}),
        (1, "tif", with_pillow, {}),
        (3, "png", colour_png, {}),
        (3, "tif", tifffile.imwrite, {"photometric": "rgb", "compression": "zlib"}),
        (4, "tif", tifffile.imwrite, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (12, "tif", tifffile.imwrite, {"photometric": "minisblack", "planarconfig": "contig"}),
        (12, "tif", planar, {}),
        (2, "npy", np.save, {}),
    ],
)
def test_every_level_and_band_reaches_the_model(write, bands, suffix, save, options):
    root = write(DEEP[..., :bands].copy(), suffix, save, **options)
    data = load(root, validation=0)
    np.testing.assert_array_equal(data.train.inputs, DEEP[..., :bands])
    saved = Preprocessing.from_dict(data.preprocessing.to_dict())
    np.testing.assert_array_equal(saved.prepare(list_images(root)), data.train.inputs, strict=True)
    assert saved.white == 4095


def test_a_pretrained_model_gets_every_level_on_its_own_scale(write):
    root = write(DEEP, "png", with_pillow)
    data = load(root, validation=0, preprocessing=Preprocessing((9, 10, 3), mean=(0.5,), std=(0.25,)))
    expected = (DEEP[..., [0, 0, 0]] / 4095 - 0.5) / 0.25
    np.testing.assert_allclose(data.preprocessing.normalise(data.train.inputs), expected, atol=1e-5)
    assert read_image(root / "a/1.png").max() <= 16  # still by the file's depth


def test_a_band_is_alpha_only_if_it_is_marked_so(write):
    pixels = np.tile(np.array([10, 20, 30, 0], np.uint8), (2, 9, 10, 1))
    root = write(pixels, "tif", tifffile.imwrite, photometric="rgb", extrasamples=["unspecified"])
    assert load(root, validation=0).train.inputs[0, 0, 0].tolist() == [10, 20, 30, 0]
    with pytest.raises(JaxcnnError, match=r"1\.tif.*\(9, 10, 4\)"):
        Preprocessing((9, 10, 3)).read(root / "a/1.tif")
    for depth in np.uint8, np.uint16:
        write(pixels.astype(depth), "tif", tifffile.imwrite, photometric="rgb", extrasamples=["unassalpha"])
        assert (load(root, validation=0).train.inputs == np.iinfo(depth).max).all()


def test_no_page_is_dropped(write):
    def pages(path, stack):
        first, *rest = map(Image.fromarray, stack)
        first.save(path, save_all=True, append_images=rest)

    stacks = np.random.RandomState(0).randint(0, 256, (2, 5, 12, 12), np.uint8)
    root = write(stacks, "tif", pages)
    with pytest.raises(JaxcnnError, match="holds the channels"):
        load(root)
    np.testing.assert_array_equal(load(root, validation=0, channels="none").train.inputs, stacks[..., None])
    bands = load(root, validation=0, channels="first").preprocessing
    np.testing.assert_array_equal(bands.prepare(list_images(root)), np.moveaxis(stacks, 1, -1))
    with pytest.raises(JaxcnnError, match=r"1\.tif"):
        Preprocessing((12, 12, 1)).read(root / "a/1.tif")


def test_deep_images_are_resized_as_pillow_resizes_floats():
    steps = Preprocessing(
        (4, 6, 12), dtype="float32", white=4095, crop_mode="squash", interpolation="bicubic"
    )
    expected = Image.fromarray(DEEP[0, ..., 7].astype(np.float32)).resize((6, 4), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(steps.resize(DEEP[0])[..., 7], expected, atol=1e-2)


def test_a_damaged_header_is_an_error_naming_the_file(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", DEEP[0], photometric="minisblack", planarconfig="contig")
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["ImageWidth"].overwrite(0)
    with pytest.raises(JaxcnnError, match=r"a\.tif"):
        Preprocessing((9, 10, 12), dtype="float32").read(path)


def test_signals(write):
    signals = 1.7e9 + np.random.RandomState(0).randn(2, 50)
    data = load(write(signals, "npy"), validation=0)
    standard = (signals - signals.mean()) / signals.std()
    np.testing.assert_allclose(data.preprocessing.normalise(data.train.inputs)[..., 0], standard, atol=1e-4)
    with pytest.raises(JaxcnnError, match="one length"):
        load(write([signals[0], signals[1, :40]], "npy"))


@pytest.mark.parametrize(
    ("example", "message"),
    [(np.array([{}]), "Python objects"), (np.array([1, np.nan]), "NaN"), (np.array([1j]), "real")],
)
def test_unusable_arrays_are_named(write, example, message):
    with pytest.raises(JaxcnnError, match=rf"1\.npy.*{message}"):
        load(write([example, example], "npy"), validation=0)
