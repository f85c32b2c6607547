"""What streaming generated photos costs: memory for a small set and a large one, and time in an epoch."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import jaxcnn
from benchmarks.processes import probe
from benchmarks.steps import epochs_of
from benchmarks.timing import Table, interleave

CLASSES, PHOTO = 10, (640, 480)


def write_photos(folder: Path, count: int) -> None:
    """Write JPEGs with detail at every scale, as photos have."""
    random = np.random.default_rng(0)
    photos = []
    for _ in range(16):
        layers = [random.integers(0, 256, (side, side, 3), np.uint8) for side in (4, 16, 64, 256)]
        pixels = np.mean([Image.fromarray(layer).resize(PHOTO) for layer in layers], axis=0)
        Image.fromarray(pixels.astype(np.uint8)).save(encoded := io.BytesIO(), "JPEG", quality=85)
        photos.append(encoded.getvalue())
    for index in range(count):
        path = folder / str(index % CLASSES) / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(photos[index % len(photos)] + b"%d" % index)  # so that none is a copy of another


def streaming() -> None:
    for count in 2_000, 20_000:
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder), count)
            found = probe("jaxcnn", "stream", folder)
        print(f"{count:,} photos: {found['memory']:.0f} MB at the peak, {found['image']:.2f} ms each")
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), 480)
        model, limits = jaxcnn.models.create("resnet18", CLASSES), {"in memory": 2**30, "streamed": 0}
        epochs = {
            name: epochs_of(model, jaxcnn.data.load(folder, size=224, validation=0, memory_limit=limit), 32)
            for name, limit in limits.items()
        }
        times = interleave(epochs, rounds=4, patience=60)
        Table("epoch", ["in memory"], ["streamed"]).add("resnet18, 480 photos", times)
