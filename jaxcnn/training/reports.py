"""Showing a run: the progress bar, a line per epoch, the curves and TensorBoard logs."""

import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxcnn.errors import JaxcnnError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]  # one epoch's metrics
TITLES = {"loss": "Loss", "val_loss": "Validation loss", "val_accuracy": "Validation accuracy"}


def progress_bar(verbose: bool) -> Any:
    """A rich `Progress` that draws only in a terminal or a notebook. Its console takes the lines to keep."""
    from rich import progress
    from rich.console import Console

    class InNotebook(progress.Progress):
        """Redraws one output in place. Rich's own way needs ipywidgets."""

        def start(self) -> None:
            from IPython.display import display

            self.output = display({"text/plain": ""}, raw=True, display_id=True)

        def update(self, *task: Any, **changes: Any) -> None:
            super().update(*task, **changes)
            self.output.update(self)

        def stop(self) -> None:
            self.output.update({"text/plain": ""}, raw=True)

    in_notebook = verbose and Console().is_jupyter
    plain: Row = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
    console = Console(quiet=not verbose, force_jupyter=False, **plain)
    return (InNotebook if in_notebook else progress.Progress)(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not (verbose and console.is_terminal),
    )


def show_epoch(
    bar: Any, title: str, steps: int | None, epoch: Callable[[Callable[[int], None]], Row]
) -> None:
    """Run an epoch under the bar, and leave a line with its metrics."""
    task = bar.add_task(title, total=steps)
    row = epoch(lambda done: bar.update(task, completed=done))
    bar.remove_task(task)
    bar.console.print(f"{title}  {describe(row)}")


def describe(metrics: Row) -> str:
    """Metrics on one line.

    >>> describe({"epoch": 1, "train_loss": 0.51234, "val_accuracy": 0.9, "seconds": 3.21})
    'train_loss 0.5123  val_accuracy 90.00%  seconds 3.2'
    """
    formats = {"accuracy": ".2%", "top5": ".2%", "seconds": ".1f", "loss": "#.4g"}
    return "  ".join(
        f"{name} {value:{formats[kind]}}"
        for name, value in metrics.items()
        if value is not None and (kind := name.rpartition("_")[2]) in formats
    )


def curves(history: Sequence[Row]) -> "Figure":
    """A plot of the losses and, for a classifier, the validation accuracy."""
    metrics = ["loss"] if history[-1]["val_accuracy"] is None else ["loss", "val_accuracy"]
    figure = new_figure(4.8 * len(metrics), 3.6)
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    epochs = [row["epoch"] for row in history]
    lines = [("train_loss", "training", "C0"), ("val_loss", "validation", "C1"), ("val_accuracy", None, "C1")]
    for name, label, colour in lines:
        if history[-1][name] is not None:
            values = [row[name] for row in history]
            panels[int(name == "val_accuracy")].plot(epochs, values, ".-", color=colour, label=label)
    for panel, metric in zip(panels, metrics, strict=True):
        style_by_epoch(panel, metric)
    panels[0].legend(frameon=False)
    return figure


def new_figure(width: float, height: float, dpi: int = 130) -> "Figure":
    """An empty figure of this size in inches, which Jupyter shows."""
    from matplotlib.figure import Figure  # without pyplot, which would choose a backend for the process

    figure: Any = Figure(figsize=(width, height), dpi=dpi, layout="constrained")
    figure._repr_png_ = functools.partial(png, figure)  # Jupyter's own hook comes only with pyplot
    return figure


def style_by_epoch(panel: Any, metric: str) -> None:
    """Give a panel the title and axes of one of `TITLES` against the epoch."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    panel.set(title=TITLES[metric], xlabel="epoch")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.3)
    if metric == "val_accuracy":
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def png(figure: "Figure") -> bytes:
    """A figure as the content of a PNG file."""
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def tensorboard_writer(folder: Path) -> Any:
    """A writer whose events replace those of earlier processes in `folder`."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise JaxcnnError("TensorBoard logs need tensorboardX: pip install 'jaxcnn[tensorboard]'.") from None
    return SummaryWriter(str(folder), purge_step=0)
