"""Pictures. Each function returns a matplotlib `Figure`, which Jupyter shows; none of them uses pyplot."""

import functools
import json
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxcnn.analysis.attribution import grad_cam
from jaxcnn.analysis.taps import activations, unpack
from jaxcnn.checks import check_count
from jaxcnn.data import Augmentation, Dataset, Split, load_held_out
from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.models import Trained
from jaxcnn.models.storage import local_path
from jaxcnn.training import Evaluation, Run, reports

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 256
_MOST_NAMED_CLASSES = 30
_figure = functools.partial(reports.new_figure, dpi=90)


def plot_images(
    images: Any, titles: Sequence[str] | None = None, *, columns: int = 8, signed: bool = False
) -> "Figure":
    """A grid of images, each `(height, width)` or with 1 or 3 channels last.

    Bytes are shown as they are, and anything else is stretched to its own range. With `signed`, zero is
    white, with red above it and blue below; in a colour image zero is grey.
    """
    check_count("columns", columns)
    _check_panels(len(images))
    if titles is not None and len(titles) != len(images):
        raise JaxcnnError(f"got {len(titles)} titles for {len(images)} images. Give one for each.")
    columns = min(columns, len(images))
    rows, side = math.ceil(len(images) / columns), min(2.0, 9 / columns)
    lines = max((str(title).count("\n") + 1 for title in titles or ()), default=0)
    figure = _figure(side * columns, (side + 0.22 * lines) * rows)
    for index, image in enumerate(images):
        panel = figure.add_subplot(rows, columns, index + 1, xticks=[], yticks=[])
        panel.imshow(_unit_range(image, signed), cmap="RdBu_r" if signed else "gray", vmin=0, vmax=1)
        panel.spines[:].set_color("0.8")
        if titles is not None:
            panel.set_title(titles[index], fontsize=9, parse_math=False)
    return figure


def plot_kernels(kernel: ArrayLike, *, count: int = 64, channel: int | None = None) -> "Figure":
    """The first `count` filters of a kernel `(height, width, in, out)`, as read by one input `channel`.

    By default that is the first, but a kernel over three channels is drawn in colour.
    """
    check_count("count", count)
    kernel = np.asarray(kernel)
    if kernel.ndim != 4 or (channel or 0) not in range(kernel.shape[2]):
        raise ShapeError(
            f"got shape {kernel.shape} and {channel=}, but needs a kernel (height, width, in, out) with that "
            'input channel, such as params["conv0"]["kernel"].'
        )
    if channel is not None or kernel.shape[2] != 3:
        kernel = kernel[:, :, channel or 0]
    filters = np.moveaxis(kernel, -1, 0)[:count]
    return plot_images(filters, columns=8 if len(filters) <= 16 else 16, signed=True)


def plot_feature_maps(trained: Trained, image: Any, layer: str, *, count: int = 16) -> "Figure":
    """One image, and the first `count` channels of the output of the layer at a path."""
    check_count("count", count)
    batch = trained.preprocessing.prepare(image)
    model, *arrays = unpack(trained, batch)
    maps = np.asarray(jax.jit(functools.partial(activations, model, paths=layer))(*arrays)[layer])
    if maps.ndim != 4 or len(maps) != 1:
        raise ShapeError(f"{layer} gave shape {maps.shape}, but this needs one image's 2-D feature maps.")
    maps = np.moveaxis(maps[0], -1, 0)[:count]
    return plot_images([batch[0], *maps], ["input", *map(str, range(len(maps)))], columns=9)


def plot_grad_cam(
    trained: Trained, images: Any, target: ArrayLike | None = None, *, layer: str | None = None
) -> "Figure":
    """Each image under its `grad_cam`, titled with the class that is explained and its probability.

    A signal is drawn as a line for each channel, and a volume as its hottest slice.
    """
    batch = trained.preprocessing.prepare(images)
    model, *arrays = unpack(trained, batch)
    heat = np.asarray(jax.jit(functools.partial(grad_cam, model, target=target, layer=layer))(*arrays))
    titles = None
    if trained.classes is not None and (scores := trained.predict(batch)).ndim == 2:
        labels = scores.argmax(-1) if target is None else np.broadcast_to(target, len(batch))
        titles = [f"{_short(trained.classes[i])} {row[i]:.0%}" for i, row in zip(labels, scores, strict=True)]
    if heat.ndim == 4:
        hottest = np.arange(len(heat)), heat.sum((2, 3)).argmax(1)
        batch, heat = batch[hottest], heat[hottest]
    is_signal = heat.ndim == 2
    figure = _plot_signals(batch, titles) if is_signal else plot_images(batch, titles, columns=6)
    for panel, weights in zip(figure.axes, heat, strict=True):
        band: dict[str, Any] = {"extent": (-0.5, len(weights) - 0.5, *panel.get_ylim()), "aspect": "auto"}
        panel.imshow(np.atleast_2d(weights), "turbo", vmin=0, vmax=1, alpha=0.45, **band if is_signal else {})
    return figure


def plot_curves(run: Run | Sequence[reports.Row] | str | os.PathLike[str]) -> "Figure":
    """The losses and each validation metric by epoch, from a run, its history or its folder."""
    if isinstance(run, str | os.PathLike):
        file = local_path(run) / "metrics.jsonl"
        lines = file.read_text("utf-8").split("\n")[:-1] if file.is_file() else []  # whole lines only
        if not lines:
            raise JaxcnnError(f"{file} records no epoch. Give the folder of a run that has finished one.")
        run = [json.loads(line) for line in lines]
    return reports.curves(run.history if isinstance(run, Run) else run)


def plot_confusion(evaluation: Evaluation) -> "Figure":
    """The confusion matrix. A cell's colour is its share of the true class, and its text the count."""
    if getattr(evaluation, "confusion", None) is None:
        raise JaxcnnError("there is no confusion matrix. Pass what jaxcnn.evaluate gives for a classifier.")
    counts, names = np.asarray(evaluation.confusion), [_short(name) for name in evaluation.classes or ()]
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = 2 + 0.35 * min(len(names), _MOST_NAMED_CLASSES)
    figure = _figure(side, side)
    panel = figure.add_subplot(xlabel="predicted", ylabel="true", title=f"Accuracy {evaluation.accuracy:.1%}")
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MOST_NAMED_CLASSES:
        panel.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
        panel.set_yticks(range(len(names)), names, parse_math=False)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            panel.text(column, row, str(counts[row, column]), color=colour, size=8, ha="center", va="center")
    return figure


def plot_mistakes(
    trained: Trained, data: Dataset | Split | str | os.PathLike[str], *, count: int = 12
) -> "Figure":
    """The wrong predictions that gave the true class the least probability, worst first.

    Of a `Dataset` or a path it takes the test split, or else the validation split. A `Split` has the
    model's labels.
    """
    check_count("count", count)
    if isinstance(data, str | os.PathLike):
        data = load_held_out(data, trained.preprocessing, trained.classes)
    split = data.test or data.validation if isinstance(data, Dataset) else data
    names, labels = trained.classes, split.targets
    if names is None or labels.ndim != 1 or labels.dtype.kind == "f" or not len(labels):
        raise JaxcnnError("this needs a classifier, and held-out examples with one class each.")
    if isinstance(data, Dataset) and data.classes and data.classes != names:
        for name in set(data.classes) - set(names):
            raise unknown("class", name, names)
        labels = np.array([names.index(name) for name in data.classes])[labels]
    if labels.max() >= len(names):
        raise JaxcnnError(f"the label {labels.max()} is not one of the model's {len(names)} classes.")
    scores = np.concatenate([trained.predict(x)[mask] for x, _, mask in split.evaluation_batches(64)])
    said = scores.argmax(-1)
    order = np.argsort(scores[np.arange(len(labels)), labels], kind="stable")
    worst = order[(said != labels)[order]][:count]
    if not len(worst):
        figure = _figure(4, 0.5)
        figure.suptitle(f"No mistakes in {len(labels):,} examples")
        return figure
    ((images, _),) = split.gather(worst[None])
    titles = [
        f"{_short(names[labels[i]])}\nsaid {_short(names[said[i]])} {scores[i].max():.0%}" for i in worst
    ]
    return plot_images(images, titles, columns=6)


def plot_augmented(data: Dataset, augment: Any, *, count: int = 8, draws: int = 3, seed: int = 0) -> "Figure":
    """A row of training images, and under it a row for each draw of `augment`, which is as for `fit`."""
    check_count("count", count)
    check_count("draws", draws)
    ((x, y),) = data.train.gather(data.train.order(count, seed=seed, epoch=0)[:1])
    if isinstance(augment, Augmentation):
        augment = functools.partial(augment, num_classes=len(data.classes) if data.classes else None)
    draw = jax.jit(lambda key: augment(key, x, y)[0])
    rows = [x, *map(draw, jax.random.split(jax.random.key(seed), draws))]
    return plot_images([image for row in rows for image in np.asarray(row)], columns=count)


def _plot_signals(signals: np.ndarray, titles: Sequence[str] | None) -> "Figure":
    _check_panels(len(signals))
    figure = _figure(9, 1.6 * len(signals))
    for index, signal in enumerate(signals):
        panel = figure.add_subplot(len(signals), 1, index + 1)
        panel.plot(signal, linewidth=1)
        panel.set_title(titles[index] if titles else "", fontsize=9, parse_math=False)
    return figure


def _check_panels(count: int) -> None:
    if not 0 < count <= _MOST_PANELS:
        raise JaxcnnError(f"got {count} images but can draw 1 to {_MOST_PANELS}.")


def _unit_range(image: ArrayLike, signed: bool) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)):
        raise ShapeError(f"got shape {image.shape}, but an image is (height, width) with 1 or 3 channels.")
    values = image.astype(np.float32)
    low, high = (0, 255) if image.dtype == np.uint8 else (np.nanmin(values), np.nanmax(values))
    if signed:
        high = max(-low, high) or 1
        low = -high
    return ((values - low) / ((high - low) or 1)).clip(0, 1)


def _short(name: str) -> str:
    name = name if len(name) <= 16 else name.partition(", ")[0]  # ImageNet lists synonyms
    return name if len(name) <= 16 else name[:15] + "…"
