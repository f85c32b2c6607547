"""Showing a run: the progress bar, a line per epoch, the curves and TensorBoard logs."""

import functools
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxcnn.errors import JaxcnnError
from jaxcnn.text import printable
from jaxcnn.training.metrics import METRICS, Row, built_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


def say(bar: Any, text: str) -> None:
    """Leave lines above the bar."""
    bar.console.print("\n".join(map(printable, text.split("\n"))))


def describe(metrics: Row) -> str:
    """Metrics on one line.

    >>> describe({"epoch": 1, "train_loss": 0.51234, "val_accuracy": 0.9, "seconds": 3.21})
    'train_loss 0.5123  val_accuracy 90.00%  seconds 3.2'
    """
    return "  ".join(
        f"{name} {value:{number_format(name)}}"
        for name, value in metrics.items()
        if value is not None and name not in ("epoch", "examples")
    )


def number_format(name: str) -> str:
    """How a metric's value is printed."""
    return ".1f" if name == "seconds" else ".2%" if is_share(name) else "#.4g"


def is_share(name: str) -> bool:
    """Whether a metric runs from 0 to 1, and is shown as a percentage."""
    return bool((metric := built_in(name)) and metric.is_share)


def title(name: str) -> str:
    """A heading for a column of a history.

    >>> title("val_iou"), title("val_age_mae"), title("loss")
    ('Validation IoU', 'Validation age_mae', 'Loss')
    """
    if not name.startswith("val_"):
        return name.capitalize()
    metric = METRICS.get(name := name.removeprefix("val_"))
    return literal(f"Validation {metric.title if metric else name}")


def literal(text: str) -> str:
    """A user's text for matplotlib, which would read dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")


def scored(history: Sequence[Row]) -> list[str]:
    """The validation metrics that have a value in some row, the loss last."""
    names = (name for row in history for name, value in row.items() if value is not None)
    return sorted(dict.fromkeys(name for name in names if name.startswith("val_")), key="val_loss".__eq__)


def curves(history: Sequence[Row]) -> "Figure":
    """A plot of the losses, and one of each validation metric."""
    names = scored(history)
    metrics = ["loss", *(name for name in names if name != "val_loss")]
    rows = math.ceil(len(metrics) / 3)
    columns = math.ceil(len(metrics) / rows)
    figure = new_figure(4.8 * columns, 3.6 * rows)
    panels = {metric: figure.add_subplot(rows, columns, place) for place, metric in enumerate(metrics, 1)}
    epochs = [row["epoch"] for row in history]
    for name in "train_loss", *names:
        colour, label = ("C0", "training") if name == "train_loss" else ("C1", "validation")
        values: Any = [row.get(name) for row in history]
        panels.get(name, panels["loss"]).plot(epochs, values, ".-", color=colour, label=label)
    for metric, panel in panels.items():
        style_by_epoch(panel, metric)
    panels["loss"].legend(frameon=False)
    return figure


def new_figure(width: float, height: float, dpi: int = 130) -> "Figure":
    """An empty figure of this size in inches, which Jupyter shows."""
    from matplotlib.figure import Figure  # without pyplot, which would choose a backend for the process

    figure: Any = Figure(figsize=(width, height), dpi=dpi, layout="constrained")
    figure._repr_png_ = functools.partial(png, figure)  # Jupyter's own hook comes only with pyplot
    return figure


def style_by_epoch(panel: Any, metric: str) -> None:
    """Give a panel the title and axes of a metric against the epoch."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    panel.set(title=title(metric), xlabel="epoch")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.3)
    if is_share(metric):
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
