"""Pictures of what a model gets wrong."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcnn.analysis.plots import MOST_NAMED_CLASSES, new_figure, plot_examples, plot_masks, short
from jaxcnn.checks import check_count
from jaxcnn.data import VOID, Dataset, Heads, SeveralInputs, Split, Task, held_out, load_held_out
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained, batching
from jaxcnn.training import Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS = 500  # along each side, which is about the figure's pixels


def plot_confusion(evaluation: Evaluation) -> "Figure":
    """The confusion matrix. A cell's colour is its share of the true class, and its text the count.

    Where counts are too long, as for pixels, the text is the share. Past 500 classes a cell has several.
    """
    if (cells := getattr(evaluation, "confused", None)) is None:
        raise JaxcnnError("there is no confusion matrix. Pass what jaxcnn.evaluate gives for a classifier.")
    names = [short(name) for name in evaluation.classes or ()]
    size = min(len(names), _MOST_CELLS)
    counts = np.zeros((size, size), np.int64)
    np.add.at(counts, tuple(cells[:, :2].T * size // len(names)), cells[:, 2])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side, edges = 2 + 0.35 * min(len(names), MOST_NAMED_CLASSES), (-0.5, len(names) - 0.5)
    figure = new_figure(side, side)
    panel = figure.add_subplot(xlabel="predicted", ylabel="true", title=f"Accuracy {evaluation.accuracy:.1%}")
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(*edges, edges[1], edges[0]))
    if len(names) <= MOST_NAMED_CLASSES:
        panel.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
        panel.set_yticks(range(len(names)), names, parse_math=False)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            text = f"{shares[row, column]:.0%}" if counts.max() > 9999 else str(counts[row, column])
            panel.text(column, row, text, color=colour, size=8, ha="center", va="center")
    return figure


def plot_mistakes(
    trained: Trained, data: Dataset | Split | str | os.PathLike[str], *, count: int | None = None
) -> "Figure":
    """The `count` worst predictions, by default 12, or 4 masks.

    Those are the wrong ones that gave the truth the least probability, the values that are furthest off, or
    the masks with the most wrong pixels, each under the true one. Of a `Dataset` or a path it takes the test
    split, or else the validation split. A `Split` has the model's labels.
    """
    task, steps = trained.task, trained.preprocessing
    count = (4 if task.kind == "segmentation" else 12) if count is None else count
    check_count("count", count)
    if isinstance(task, Heads) or isinstance(steps, SeveralInputs):
        raise JaxcnnError("this needs a model with one input and one head. Plot what predict gives instead.")
    if isinstance(data, str | os.PathLike):
        data = load_held_out(data, steps, task)
    split = held_out(data, steps, task) if isinstance(data, Dataset) else data
    if not len(split):
        raise JaxcnnError("there is no held-out example. Load the data with a validation split.")
    batches = split.evaluation_batches(min(len(split), batching.size_for(None, steps.example())))
    errors = np.concatenate([_errors(task, trained.predict(x), y)[real] for x, y, real in batches])
    order = np.argsort(-errors, kind="stable")
    worst = order[errors[order] > 0][:count]
    if not len(worst):
        figure = new_figure(4, 0.5)
        figure.suptitle(f"No mistakes in {len(split):,} examples")
        return figure
    ((x, y),) = split.gather(worst[None])
    said = trained.predict(x)
    if task.kind != "segmentation":
        return plot_examples(x, [_title(task, *pair) for pair in zip(said, y, strict=True)])
    titles = ["true"] * len(worst) + [f"{share:.0%} wrong" for share in errors[worst]]
    return plot_masks([*x, *x], [*y, *said.argmax(-1)], task.classes, titles=titles, columns=len(worst))


def _errors(task: Task, said: np.ndarray, true: np.ndarray) -> np.ndarray:
    """How bad each prediction is, or 0 if it is right."""
    has_labels = task.kind in ("classification", "segmentation")
    if true.size != (said[..., 0] if has_labels else said).size or (
        has_labels and true.max() >= task.outputs
    ):
        raise JaxcnnError(
            f"these targets, of shape {true.shape}, do not fit the model's task: {task.describe()}."
        )
    if task.kind == "segmentation":
        wrong, judged = (part.reshape(len(true), -1) for part in (said.argmax(-1) != true, true != VOID))
        return (wrong & judged).sum(1) / np.maximum(judged.sum(1), 1)
    if task.kind == "classification":
        surprise = 1 - np.log(said[np.arange(len(true)), true].astype(float).clip(1e-300))
        return np.where(said.argmax(-1) != true, surprise, 0)
    gaps = np.abs(_gaps(task, said, true)).reshape(len(true), -1)
    return np.where(gaps >= 0.5, gaps, 0).max(1) if task.kind == "multilabel" else np.square(gaps).mean(1)


def _gaps(task: Task, said: np.ndarray, true: np.ndarray) -> np.ndarray:
    return task.standardise(said) - task.standardise(true.reshape(said.shape))


def _title(task: Task, said: np.ndarray, true: np.ndarray) -> str:
    def name(index: Any) -> str:
        return short(task.names[index % task.outputs]) if task.names else f"output{index}"

    if task.kind == "classification":
        return f"{name(true)}\nsaid {name(said.argmax())} {said.max():.0%}"
    gaps = _gaps(task, said, true).ravel()
    if task.kind == "multilabel":
        missed, extra = [f"missed {name(gaps.argmin())}"], [f"said {name(gaps.argmax())}"]
        return "\n".join(missed * int(gaps.min() <= -0.5) + extra * int(gaps.max() >= 0.5))
    index = np.abs(gaps).argmax()
    return f"{name(index)} {true.flat[index]:.3g}\nsaid {said.flat[index]:.3g}"
