"""Pictures of a sweep."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.sweeps.members import Trial
from jaxcnn.training import reports
from jaxcnn.training.metrics import Monitor

MOST_CELLS = 10  # along a side; more numbers than that go into bins


def curves(trials: Sequence[Trial], labels: Sequence[str], metric: str) -> Any:
    """A line for each trial's mean, in a band from its worst seed to its best."""
    figure = reports.new_figure(5 + 0.06 * min(max(map(len, labels)), 80), 3.8)
    panel = figure.subplots()
    for trial, label in zip(trials, labels, strict=False):
        epochs = np.arange(min(len(member.history) for member in trial))
        values = np.array([[m.history[epoch].get(metric) for epoch in epochs] for m in trial], float)
        (line,) = panel.plot(epochs + 1, values.mean(0), ".-", label=reports.literal(label or "every seed"))
        panel.fill_between(epochs + 1, values.min(0), values.max(0), color=line.get_color(), alpha=0.15, lw=0)
    reports.style_by_epoch(panel, metric)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure


def heatmap(
    rows: Sequence[dict[str, Any]],
    known: Iterable[str],
    varied: Sequence[str],
    x: str | None,
    y: str | None,
    monitor: Monitor,
    label: Callable[[Any], str],
) -> Any:
    """The best row's metric in each cell. `rows` come best first."""
    metric, rises = monitor.name, monitor.higher_is_better
    x = x or next((name for name in varied if name != y), None)
    y = y or next((name for name in varied if name != x), None)
    if x is None:
        raise JaxcnnError("a heat map needs a setting with several values. Use curves() for this sweep.")
    for name in {x, y or x} - set(known):
        raise unknown("setting", name, known)
    (columns, x_labels), (lines, y_labels) = (
        _cells([row.get(name, "") for row in rows], label) for name in (x, y or "")
    )
    best: dict[tuple[int, int], dict[str, Any]] = {}
    for row, cell in zip(rows, zip(lines, columns, strict=True), strict=True):
        best.setdefault(cell, row)
    values = np.full((len(y_labels), len(x_labels)), np.nan)
    for cell, row in best.items():
        values[cell] = np.nan if row.get(metric) is None else row[metric]

    figure = reports.new_figure(2 + 0.9 * len(x_labels), 1.4 + 0.6 * len(y_labels))
    panel = figure.subplots()
    image: Any = panel.imshow(values, cmap="viridis" if rises else "viridis_r", aspect="auto", origin="lower")
    for cell, row in best.items():
        text = (
            "diverged"
            if row["diverged"]
            else format(values[cell], ".1%" if reports.is_share(metric) else ".3g")
        )
        text += f"\nepoch {row['epochs_trained']}" * (0 < row["epochs_trained"] < rows[0]["epochs_trained"])
        is_dark = not row["diverged"] and (image.norm(values[cell]) < 0.55) == rises
        panel.text(*cell[::-1], text, ha="center", va="center", size=9, color="white" if is_dark else "black")
    panel.set_xticks(range(len(x_labels)), x_labels)
    panel.set_yticks(range(len(y_labels)), y_labels)
    panel.set(xlabel=reports.literal(x), ylabel=reports.literal(y or ""), title=reports.title(metric))
    return figure


def _cells(values: Sequence[Any], label: Callable[[Any], str]) -> tuple[list[int], list[str]]:
    """Each value's place along a side, and the side's labels."""
    if not all(isinstance(value, int | float) for value in values):
        names = sorted(set(map(label, values)))
        return [names.index(label(value)) for value in values], list(map(reports.literal, names))
    distinct = sorted(set(values))
    if len(distinct) <= MOST_CELLS:
        return [distinct.index(value) for value in values], list(map(label, distinct))
    bins = np.array_split(distinct, MOST_CELLS // 2)
    places = np.searchsorted([numbers[-1] for numbers in bins], values).tolist()
    return places, [f"{numbers[0]:.2g} to\n{numbers[-1]:.2g}" for numbers in bins]
