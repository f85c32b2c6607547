"""The data sets that have a name: one shipped in the package, and four that are downloaded once."""

import dataclasses
from pathlib import Path

from jaxcnn.data import formats
from jaxcnn.data.source import Source
from jaxcnn.errors import JaxcnnError

SAMPLE = "fashion_mnist_sample"
_GARMENTS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclasses.dataclass(frozen=True)
class Download:
    """Where a data set is published, the MD5 of each file, and its class names if the files hold none."""

    url: str
    checksums: dict[str, str]
    names: tuple[str, ...] | None = None


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion_mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        _GARMENTS,
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"}
    ),
}
NAMES = (SAMPLE, *DOWNLOADS)


def read_named(name: str) -> Source:
    """One of `NAMES`. Downloads are kept under `JAXCNN_DATA`, or else in the user's cache folder."""
    if name == SAMPLE:
        return formats.read_idx(formats.find_idx(Path(__file__).with_name(SAMPLE)))._replace(names=_GARMENTS)
    files = [_fetch(name, file) for file in DOWNLOADS[name].checksums]
    if len(files) == 1:
        return formats.read_cifar(files[0])
    return formats.read_idx(formats.find_idx(files[0].parent))._replace(names=DOWNLOADS[name].names)


def _fetch(name: str, file: str) -> Path:
    import pooch

    download = DOWNLOADS[name]
    folder = pooch.create(pooch.os_cache("jaxcnn") / "data", "", env="JAXCNN_DATA").abspath / name
    url = download.url + file
    try:
        return Path(pooch.retrieve(url, f"md5:{download.checksums[file]}", file, folder))
    except ValueError:
        cause = "what arrived does not have the published checksum"
    except OSError as error:
        cause = str(error)
    raise JaxcnnError(f"cannot download {url}: {cause}. Try again, or put that file in {folder}.")
