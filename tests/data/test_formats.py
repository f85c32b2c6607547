import dataclasses
import functools
import gzip
import hashlib
import http.server
import struct
import tarfile
import threading

import numpy as np
import pytest

from jaxcnn import JaxcnnError
from jaxcnn.data import load, load_held_out, named

IMAGES = np.random.RandomState(0).randint(0, 256, (10, 32, 32, 3), np.uint8)
GREY, LABELS = IMAGES[..., 0], np.arange(10, dtype=np.uint8) % 2


def write_idx(folder, suffix=".gz"):
    arrays = {
        "train-images": GREY,
        "train-labels": LABELS,
        "t10k-images": GREY[:3],
        "t10k-labels": LABELS[:3],
    }
    for name, array in arrays.items():
        raw = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        (folder / f"{name}-idx{array.ndim}-ubyte{suffix}").write_bytes(gzip.compress(raw) if suffix else raw)


def write_cifar(parent, count):
    def records(start, stop):
        coarse = b"\x13" if count == 100 else b""
        planes = [b"".join(image[..., channel].tobytes() for channel in range(3)) for image in IMAGES]
        return b"".join(coarse + bytes([LABELS[i]]) + planes[i] for i in range(start, stop))

    if count == 10:
        files = {f"data_batch_{i + 1}.bin": records(2 * i, 2 * i + 2) for i in range(5)}
        files |= {"test_batch.bin": records(0, 3), "batches.meta.txt": b"plane\ncar\n\n"}
    else:
        files = {
            "train.bin": records(0, 10),
            "test.bin": records(0, 3),
            "fine_label_names.txt": b"plane\ncar\n",
        }
    (folder := parent / "unpacked").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with tarfile.open(path := parent / f"cifar-{count}-binary.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    return folder, path


def assert_holds(source, images):
    data = load(source, validation=0)
    np.testing.assert_array_equal(data.train.inputs.squeeze(), images)
    np.testing.assert_array_equal(data.test.inputs.squeeze(), images[:3])
    assert data.train.targets.tolist() == LABELS.tolist()
    return data


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    assert_holds(tmp_path, GREY)
    path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(JaxcnnError, match="train-images"):
        load(tmp_path)


@pytest.mark.parametrize("count", [10, 100])
def test_cifar(tmp_path, count):
    folder, archive = write_cifar(tmp_path, count)
    for source in (folder, archive):
        assert assert_holds(source, IMAGES).classes == ("plane", "car")
    test = next(folder.glob("test*"))
    test.write_bytes(test.read_bytes()[:-1])
    with pytest.raises(JaxcnnError, match="cut short"):
        load(folder)
    test.unlink()
    with pytest.raises(JaxcnnError, match=f"lacks '{test.name}'"):
        load(folder)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X y X_test y_test",
        "train_images train_labels test_images test_labels",
    ],
)
def test_npz(tmp_path, keys):
    arrays = dict(zip(keys.split(), (IMAGES, LABELS, IMAGES[:3], LABELS[:3]), strict=True))
    np.savez(path := tmp_path / "a.npz", **arrays, classes=["b", "a"])
    data = assert_holds(path, IMAGES)
    assert data.classes == ("b", "a")
    assert load_held_out(path, data.preprocessing, ["a", "b"]).targets.tolist() == [1, 0, 1]
    assert load_held_out(path, data.preprocessing, ["0", "1"]).targets.tolist() == [0, 1, 0]


def test_class_names_that_are_numbers_do_not_renumber_the_labels(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=IMAGES, y=LABELS, classes=[1, 0])
    data = load(path, validation=0)
    assert (data.classes, data.train.targets.tolist()) == (("1", "0"), LABELS.tolist())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"x": IMAGES, "y": LABELS.astype(object)}, "allow_pickle"), ({"arr_0": IMAGES}, "It holds 'arr_0'")],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(JaxcnnError, match=message):
        load(tmp_path / "a.npz")


def test_the_shipped_sample_is_balanced():
    data = load("fashion_mnist_sample")
    for split, each in ((data.train, 540), (data.validation, 60), (data.test, 100)):
        assert np.bincount(split.targets).tolist() == [each] * 10
    assert (data.classes[9], data.preprocessing.shape) == ("Ankle boot", (28, 28, 1))


def test_a_misspelt_name():
    with pytest.raises(JaxcnnError, match="Did you mean 'cifar10'"):
        load("cifar-10")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points a named data set at a loopback server of tmp_path, with the checksums of the files there."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("JAXCNN_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(name):
        real = named.DOWNLOADS[name]
        checksums = {file: hashlib.md5((tmp_path / file).read_bytes()).hexdigest() for file in real.checksums}
        local = dataclasses.replace(real, url=f"http://127.0.0.1:{server.server_port}/", checksums=checksums)
        monkeypatch.setitem(named.DOWNLOADS, name, local)
        return [tmp_path / file for file in checksums]

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield publish
        server.shutdown()


@pytest.mark.parametrize("name", named.DOWNLOADS)
def test_a_download_happens_once(tmp_path, publish, name):
    write_idx(tmp_path)
    write_cifar(tmp_path, 100 if name == "cifar100" else 10)
    served, images = publish(name), IMAGES if "cifar" in name else GREY
    assert_holds(name, images)
    for path in served:
        path.unlink()
    assert_holds(name, images)


def test_a_failed_download_is_explained_and_not_kept(tmp_path, publish):
    write_idx(tmp_path)
    first = publish("mnist")[0]
    first.write_bytes(b"a captive portal's page")
    with pytest.raises(JaxcnnError, match="checksum"):
        load("mnist")
    first.unlink()
    with pytest.raises(JaxcnnError, match=r"404.*put that file in"):
        load("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())
