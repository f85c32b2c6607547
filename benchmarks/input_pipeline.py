"""Peak memory and time per image while streaming generated photos, for a small set and a large one.

python benchmarks/input_pipeline.py [--counts 2000 20000] [--photo 640 480]
"""

import argparse
import concurrent.futures
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10
BATCH = 32


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> float:
    """Write JPEGs with detail at every scale, as photos have, and return their mean size in kB."""
    random = np.random.default_rng(0)
    photos = []
    for _ in range(16):
        layers = [random.integers(0, 256, (side, side, 3), np.uint8) for side in (4, 16, 64, 256)]
        pixels = np.mean([Image.fromarray(layer).resize(size) for layer in layers], axis=0)
        Image.fromarray(pixels.astype(np.uint8)).save(encoded := io.BytesIO(), "JPEG", quality=85)
        photos.append(encoded.getvalue())
    for index in range(count):
        path = folder / str(index % CLASSES) / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(photos[index % len(photos)])
    return float(np.mean([len(photo) for photo in photos])) / 1e3


def stream(folder: Path) -> tuple[float, float, float, float]:
    """Seconds to load, wall and CPU milliseconds per image over an epoch, and the process's peak MB."""
    from jaxcnn.data import load

    start = time.perf_counter()
    train = load(folder, size=224, memory_limit=0).train
    loaded, cpu = time.perf_counter(), time.process_time()
    images = sum(len(targets) for _, targets in train.batches(BATCH, seed=0, epoch=0))
    wall, cpu = time.perf_counter() - loaded, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return loaded - start, 1e3 * wall / images, 1e3 * cpu / images, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--photo", type=int, nargs=2, default=[640, 480], metavar=("WIDTH", "HEIGHT"))
    arguments = parser.parse_args()
    print(
        "| photos | kB each | load, s | wall ms/image | CPU ms/image | peak MB |\n|---|---|---|---|---|---|"
    )
    for count in arguments.counts:
        # A new process for each count, since a process's peak never falls.
        fresh = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            kilobytes = write_photos(Path(folder), count, tuple(arguments.photo))
            load, wall, cpu, peak = fresh.submit(stream, Path(folder)).result()
        print(
            f"| {count:,} | {kilobytes:.0f} | {load:.1f} | {wall:.2f} | {cpu:.2f} | {peak:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
