"""`python -m benchmarks.features [NAME ...]`: what surrounds training, at a usual size and at ten times it.

The models are small, so that their arithmetic hides nothing else. Times include tracing and compiling.
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import tifffile
from PIL import Image

import jaxcnn
from benchmarks.input_pipeline import write_photos
from benchmarks.timing import Table, seconds
from jaxcnn import data, models, nn

RANDOM = np.random.default_rng(0)
Feature = tuple[str, Callable[[], object], list]  # what it does; the call in Python; the command's arguments


def saved(folder: Path, model: nn.Layer, side: int, classes: int, decoder: bool = False) -> models.Trained:
    weights = jax.jit(functools.partial(model.init, x=(1, side, side, 3)))(jax.random.key(0))
    names = [str(label) for label in range(classes)]
    trained = models.Trained(model, *weights, names, data.Preprocessing((side, side, 3)))
    (trained := trained.with_decoder(names) if decoder else trained).save(folder / "model")
    return trained


def small(classes: int) -> nn.Layer:
    return models.create("resnet20", classes, depths=(1, 1, 1), small_images=False)


def arrays(folder: Path, count: int, classes: int) -> Path:
    x = RANDOM.integers(256, size=(count, 16, 16, 3), dtype=np.uint8)
    np.savez(folder / "data.npz", x=x, y=np.arange(count) % classes)
    return folder / "data.npz"


def metrics(folder: Path, scale: int) -> Feature:
    trained, path, names = (
        saved(folder, small(100), 16, 100),
        arrays(folder, 10_000 * scale, 100),
        ["f1", "auc"],
    )
    flags = [f"--metric={name}" for name in names]
    call = functools.partial(jaxcnn.evaluate, trained, tuple(np.load(path).values()), metrics=names)
    return "F1 and AUC of 10,000 examples in 100 classes", call, ["evaluate", folder / "model", path, *flags]


def masks(folder: Path, scale: int, tile: int | None = None) -> Feature:
    trained, photo = saved(folder, small(12), 256, 12, decoder=True), folder / "photo.jpg"
    Image.fromarray(RANDOM.integers(256, size=(32, 32, 3), dtype=np.uint8)).resize((2000, 1500 * scale)).save(
        photo
    )
    command = [
        "predict",
        folder / "model",
        photo,
        "--out",
        folder / "masks",
        *[f"--tile={tile}"] * bool(tile),
    ]
    return (
        f"a mask of 3 megapixels, {'in tiles' if tile else 'resized'}",
        lambda: trained.masks(photo, tile=tile),
        command,
    )


def deep_images(folder: Path, scale: int) -> Feature:
    for index in range(300 * scale):
        (path := folder / f"bands/{index % 3}/{index}.tif").parent.mkdir(parents=True, exist_ok=True)
        bands = RANDOM.integers(4096, size=(64, 64, 13), dtype=np.uint16)
        tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")

    def call():
        jaxcnn.fit(
            models.create("convnet", 3),
            data.load(folder / "bands"),
            optax.adamw(1e-3),
            epochs=1,
            verbose=False,
        )

    flags = "--set", f"data.path={folder / 'bands'}", "--set", "train.epochs=1", "--out", folder / "run"
    return "an epoch on 300 TIFFs of 13 16-bit bands", call, ["train", *flags]


def folds(folder: Path, scale: int) -> Feature:
    path, config, rates = arrays(folder, 2000 * scale, 10), folder / "sweep.toml", [1e-3, 1e-2]
    config.write_text(
        f'data.path = "{path}"\ndata.validation = 0\ntrain.epochs = 1\n'
        f"sweep.folds = 5\nsweep.grid.optimizer.learning_rate = {rates}"
    )

    def call():
        options = {"grid": {"rate": rates}, "folds": 5, "epochs": 1, "verbose": False}
        jaxcnn.sweep(
            lambda hp: (models.create("convnet"), optax.adamw(hp["rate"])),
            data.load(path, validation=0),
            **options,
        )

    return "two settings on five folds of 2,000 examples", call, ["sweep", config, "--out", folder / "sweep"]


def embeddings(folder: Path, scale: int) -> Feature:
    trained, photos = saved(folder, small(10), 224, 10), folder / "photos"
    photos.mkdir()
    write_photos(photos, 200 * scale)
    command = ["embed", folder / "model", photos, "--out", folder / "features.npy"]
    return "embeddings of 200 photos", lambda: trained.embed(photos), command


def export(folder: Path, scale: int) -> Feature:
    trained = saved(folder, models.create("resnet20", 10, depths=(3 * scale,) * 3), 32, 10)
    command = ["export", folder / "model", folder / "command.onnx"]
    return "a ResNet of 9 blocks to ONNX", lambda: trained.export(folder / "call.onnx"), command


FEATURES = {feature.__name__: feature for feature in (metrics, masks, deep_images, folds, embeddings, export)}
FEATURES["tiles"] = functools.partial(masks, tile=512)

if __name__ == "__main__":
    table = Table("feature", ["Python", "Python, 10×", "command", "command, 10×"], [], "s")
    for name in sys.argv[1:] or FEATURES:
        times = {}
        for scale, suffix in (1, ""), (10, ", 10×"):
            with tempfile.TemporaryDirectory() as folder:
                description, call, command = FEATURES[name](Path(folder), scale)
                jax.clear_caches()
                start = time.perf_counter()
                call()
                times[f"Python{suffix}"] = time.perf_counter() - start
                times[f"command{suffix}"] = seconds("-m", "jaxcnn", *command)
        table.add(description, times)
