"""Pictures. Each function returns a matplotlib `Figure`, which Jupyter shows; none of them uses pyplot."""

import functools
import json
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxcnn.analysis.attribution import grad_cam
from jaxcnn.analysis.taps import activations, unpack
from jaxcnn.checks import check_count
from jaxcnn.data import VOID, Augmentation, Dataset, read_image
from jaxcnn.data.task import numbered
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.models import Trained
from jaxcnn.models.batching import files_in
from jaxcnn.models.masks import palette
from jaxcnn.models.storage import local_path
from jaxcnn.training import Run, reports

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 256
MOST_NAMED_CLASSES = 30
new_figure = functools.partial(reports.new_figure, dpi=90)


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
    figure = new_figure(side * columns, (side + 0.22 * lines) * rows)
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
        titles = [f"{short(trained.classes[i])} {row[i]:.0%}" for i, row in zip(labels, scores, strict=True)]
    return plot_examples(batch, titles, heat, cmap="turbo", vmin=0, vmax=1, alpha=0.45)


def plot_masks(
    images: Any,
    masks: Sequence[ArrayLike],
    classes: Sequence[str] | None = None,
    *,
    titles: Sequence[str] | None = None,
    columns: int = 4,
) -> "Figure":
    """Each image or file under its mask of class indices, with a legend of the `classes` that appear.

    Void pixels stay uncovered. A volume is drawn as the slice with the most pixels outside the first class.
    """
    from matplotlib.patches import Patch

    given = files_in(images) if isinstance(images, str | os.PathLike) else images
    images = [
        read_image(image) if isinstance(image, str | os.PathLike) else np.asarray(image) for image in given
    ]
    labels = [np.asarray(mask) for mask in masks]
    sides = [image.shape[: mask.ndim] for image, mask in zip(images, labels, strict=False)]
    if len(images) != len(labels) or sides != [mask.shape for mask in labels]:
        raise ShapeError("each image needs a mask of its own size. Pass a list of each, as masks gives them.")
    _check_panels(len(labels))
    found = sorted({label for mask in labels for label in np.unique(mask).tolist()} - {VOID})
    names = classes or numbered(int(max(found, default=0)) + 1)
    for label in (label for label in found if label not in range(len(names))):
        raise JaxcnnError(f"a mask holds {label}, which is none of the {len(names)} classes. Void is {VOID}.")
    colours = np.vstack([np.column_stack([palette(len(names)) / 255, [0.55] * len(names)]), np.zeros(4)])
    images = [image.reshape(*mask.shape, -1) for image, mask in zip(images, labels, strict=True)]
    figure = plot_examples(
        images, titles, labels, columns, lambda mask: colours[mask.astype(int)], interpolation="nearest"
    )
    if 0 < len(found) <= MOST_NAMED_CLASSES:
        keys = [Patch(color=colours[int(label)], label=short(names[int(label)])) for label in found]
        legend = figure.legend(handles=keys, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(found) / 4))
        figure.set_figwidth(max(figure.get_figwidth(), 5))
    return figure


def plot_examples(
    examples: Any,
    titles: Sequence[str] | None,
    maps: Any = None,
    columns: int = 6,
    colour: Callable[[np.ndarray], np.ndarray] = np.asarray,
    **style: Any,
) -> "Figure":
    """Signals, images or volumes with any channels, each under the `colour` of its map if there are maps."""
    shown, overlays = [], []
    for index, example in enumerate(examples):
        overlay = None if maps is None else maps[index]
        if example.ndim == 4:
            depth = len(example) // 2 if overlay is None else overlay.clip(0, 1).sum((1, 2)).argmax()
            example, overlay = example[depth], None if overlay is None else overlay[depth]
        has_bands = example.ndim == 3 and example.shape[-1] not in (1, 3)
        shown.append(example.mean(-1, keepdims=True) if has_bands else example)
        overlays.append(overlay)
    is_signal = bool(shown) and shown[0].ndim < 3
    figure = _plot_signals(shown, titles) if is_signal else plot_images(shown, titles, columns=columns)
    for panel, overlay in zip(figure.axes, overlays, strict=True):
        if overlay is not None:
            if is_signal:
                style |= {"extent": (-0.5, len(overlay) - 0.5, *panel.get_ylim()), "aspect": "auto"}
            panel.imshow(colour(np.atleast_2d(overlay)), **style)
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


def plot_augmented(data: Dataset, augment: Any, *, count: int = 8, draws: int = 3, seed: int = 0) -> "Figure":
    """A row of training images, and under it a row for each draw of `augment`, which is as for `fit`."""
    check_count("count", count)
    check_count("draws", draws)
    ((x, y),) = data.train.gather(data.train.order(count, seed=seed, epoch=0)[:1])
    if isinstance(augment, Augmentation):
        augment = functools.partial(augment, num_classes=len(data.classes) if data.classes else None)
    draw = jax.jit(lambda key: augment(key, x, y))
    rows = [(x, y), *jax.device_get(list(map(draw, jax.random.split(jax.random.key(seed), draws))))]
    images = [image for row, _ in rows for image in row]
    if data.task.kind != "segmentation":
        return plot_examples(images, None, columns=count)
    # Mixing gives each class's share of a pixel, and a void pixel none.
    masks = [np.where(y.any(-1), y.argmax(-1), VOID) if y.dtype.kind == "f" else y for _, y in rows]
    return plot_masks(images, [mask for row in masks for mask in row], data.classes, columns=count)


def _plot_signals(signals: Sequence[np.ndarray], titles: Sequence[str] | None) -> "Figure":
    _check_panels(len(signals))
    figure = new_figure(9, 1.6 * len(signals))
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


def short(name: str) -> str:
    """A name that fits over a small panel."""
    name = name if len(name) <= 16 else name.partition(", ")[0]  # ImageNet lists synonyms
    return name if len(name) <= 16 else name[:15] + "…"
