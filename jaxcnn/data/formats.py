"""Data sets stored as arrays: `.npz`, IDX and the CIFAR binary files."""

import gzip
import math
import re
import struct
import tarfile
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxcnn.data.files import visible_entries
from jaxcnn.data.images import reading
from jaxcnn.data.source import Source
from jaxcnn.text import some

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_INPUT_NAMES = {"x", "image", "images", "inputs", "data"}
_LABEL_NAMES = {"y", "label", "labels", "target", "targets", "masks"}
_IDX_FILE = re.compile(r"(.*)[-.]idx\d-\w+(\.gz)?", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_FILE = re.compile(
    r"(data_batch_\d|test_batch|train|test)\.bin|batches\.meta\.txt|fine_label_names\.txt"
)


def _words(name: str) -> list[str]:
    return re.findall(
        r"t10k|[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    )


def split_in(name: str) -> str | None:
    """The one split, if any, that a name such as `Valid`, `x_test`, `PublicTest` or `train2017` speaks of."""
    splits = {SPLIT_NAMES[word] for word in _words(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def _paired(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Inputs and labels by split, from names such as `x`, `y_test` or `train-images`."""
    found: dict[str, tuple[list[str], list[str]]] = {}
    for name in arrays:
        words, split = _words(name), split_in(name) or "train"
        is_label = not _LABEL_NAMES.isdisjoint(words)
        if (is_label or not _INPUT_NAMES.isdisjoint(words)) and "names" not in words:
            found.setdefault(split, ([], []))[is_label].append(name)
    if not found or any(len(names) != 1 for pair in found.values() for names in pair):
        raise ValueError(
            "it needs one array of inputs and one of labels for each split, named like x and y, or "
            f"train_images and train_labels. It holds {some(arrays) or 'none'}"
        )
    return {split: (arrays[x], arrays[y]) for split, ([x], [y]) in found.items()}


def read_npz(path: Path) -> Source:
    """The arrays of a `.npz` file. One called `classes` names the labels."""
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return Source(
            _paired(arrays), arrays["classes"].astype(str).tolist() if "classes" in arrays else None
        )


def find_idx(folder: Path) -> dict[str, Path]:
    """The IDX files in a folder, by name. One that is there both packed and unpacked counts once."""
    matches = (_IDX_FILE.fullmatch(entry.name) for entry in visible_entries(folder) if entry.is_file())
    return {match[1]: folder / match[0] for match in matches if match}


def read_idx(files: Mapping[str, Path]) -> Source:
    """The format of MNIST: two zero bytes, a type, a rank, big-endian sizes, and then the values."""
    arrays = {}
    for name, path in files.items():
        with reading(path), (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            zeros, code, rank = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _IDX_TYPES:
                raise ValueError("it is not an IDX file")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            values = np.frombuffer(file.read(), _IDX_TYPES[code])
            if values.size != math.prod(shape):
                raise ValueError(
                    f"its header says {shape}, but it holds {values.size} values. Fetch it again"
                )
            arrays[name] = values.reshape(shape).astype(values.dtype.newbyteorder("="), copy=False)
    with reading(path.parent):
        return Source(_paired(arrays))


def find_cifar(folder: Path) -> list[Path]:
    """The CIFAR binary files in a folder."""
    return [Path(entry) for entry in visible_entries(folder) if _CIFAR_FILE.fullmatch(entry.name)]


def read_cifar(path: Path) -> Source:
    """CIFAR-10 or CIFAR-100 (its fine labels), from the binary archive or the folder that it unpacks to."""
    with reading(path):
        if path.is_dir():
            files = {file.name: file.read_bytes() for file in find_cifar(path)}
        else:
            files = {}
            with tarfile.open(path) as archive:
                for member in archive:
                    name = Path(member.name).name
                    if _CIFAR_FILE.fullmatch(name) and (file := archive.extractfile(member)):
                        files[name] = file.read()
        is_100 = "train.bin" in files or "test.bin" in files
        train = ["train.bin"] if is_100 else [f"data_batch_{index}.bin" for index in range(1, 6)]
        wanted = {"train": train, "test": ["test.bin" if is_100 else "test_batch.bin"]}
        if missing := [name for names in wanted.values() for name in names if name not in files]:
            raise ValueError(f"it is not CIFAR's binary version, since it lacks {some(missing)}")
        width = 1 + is_100 + 3 * 32 * 32  # a record: the coarse label, the label, and three colour planes
        parts = {}
        for split, names in wanted.items():
            if cut := [name for name in names if len(files[name]) % width]:
                raise ValueError(f"{some(cut)} is cut short. Fetch it again")
            records = np.frombuffer(b"".join(files.pop(name) for name in names), np.uint8).reshape(-1, width)
            planes = records[:, 1 + is_100 :].reshape(-1, 3, 32, 32)
            parts[split] = np.ascontiguousarray(np.moveaxis(planes, 1, -1)), records[:, int(is_100)].copy()
        listed = files.get("fine_label_names.txt" if is_100 else "batches.meta.txt", b"")
        return Source(parts, listed.decode().split() or None)
