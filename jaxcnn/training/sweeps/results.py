"""What a sweep found."""

import csv
import dataclasses
import io
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.models.storage import replace_file
from jaxcnn.text import csv_cell, html_table, text_table
from jaxcnn.training import reports
from jaxcnn.training.evaluation import Evaluation
from jaxcnn.training.sweeps import plots
from jaxcnn.training.sweeps.members import Member, Trial

SHOWN_ROWS = 40


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """Models that predict together."""

    models: Sequence[Trained]

    def predict(self, images: Any, batch_size: int | None = None) -> np.ndarray:
        """The mean of the models' class probabilities, or of their outputs for regression."""
        return np.mean([model.predict(images, batch_size) for model in self.models], axis=0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` returns. It prints as a table, and shows as one in Jupyter.

    Attributes:
        trials: for each setting its members, one per seed. Both are in order of `metric`, best first.
        models: the trained models of the first of `members`: those of the settings that were kept.
        test: the scores of `best` on the test split, which no other member has seen.
    """

    trials: Sequence[Trial]
    metric: str
    models: Sequence[Trained]
    test: Evaluation | None
    out: Path | None

    @property
    def members(self) -> list[Member]:
        """Every member, best first."""
        return [member for trial in self.trials for member in trial]

    @property
    def best(self) -> Trained:
        """The best member of the best setting."""
        if not self.models:
            raise JaxcnnError("every setting diverged, so none is best. Try lower learning rates.")
        return self.models[0]

    def ensemble(self, count: int = 3) -> Ensemble:
        """The first `count` of `members`, predicting together."""
        if not 1 <= count <= len(self.models):
            raise JaxcnnError(
                f"{len(self.models)} members have their weights, so an ensemble cannot have {count}. "
                "Ask for fewer, or sweep with a larger keep."
            )
        return Ensemble(self.models[:count])

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each setting, best first: its values, and each metric's mean and deviation over seeds."""
        rows = []
        for place, trial in enumerate(self.trials, 1):
            diverged = any(member.diverged for member in trial)
            row = {"rank": None if diverged else place, **trial[0].settings}
            for name in self._metrics:
                values = [] if diverged else [member.history[-1][name] for member in trial]
                row[name] = statistics.fmean(values) if values else None
                row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
            rows.append(row | {"epochs_trained": min(len(m.history) for m in trial), "diverged": diverged})
        return rows

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `rows`."""
        rows, text = self.rows, io.StringIO()
        for cells in (rows[0], *(row.values() for row in rows)):
            csv.writer(text).writerow(
                c if isinstance(c, int | float | None) else csv_cell(_label(c)) for c in cells
            )
        replace_file(Path(path).expanduser(), text.getvalue().encode())

    def curves(self, top: int = 8) -> Any:
        """A matplotlib figure of the metric by epoch for the best settings, with the range over seeds."""
        labels = [
            ", ".join(f"{name} {_label(t[0].settings[name])}" for name in self._varied) for t in self.trials
        ]
        return plots.curves(self.trials[:top], labels, self.metric)

    def heatmap(self, x: str | None = None, y: str | None = None) -> Any:
        """A matplotlib figure of the best metric at each pair of values of two settings."""
        return plots.heatmap(self.rows, self.trials[0][0].settings, self._varied, x, y, self.metric, _label)

    def save(self, folder: Path) -> None:
        """Write results.csv, the two plots, the best model and its test scores."""
        self.to_csv(folder / "results.csv")
        if self.models:
            self.best.save(folder / "model")
            replace_file(folder / "curves.png", reports.png(self.curves()))
            if self._varied:
                replace_file(folder / "heatmap.png", reports.png(self.heatmap()))
        if self.test:
            replace_file(folder / "test.json", json.dumps(self.test.scores).encode())

    def __repr__(self) -> str:
        return text_table(*self._table())

    def _repr_html_(self) -> str:
        return html_table(*self._table())

    @property
    def _metrics(self) -> list[str]:
        scored = any(m.history and m.history[0]["val_accuracy"] is not None for m in self.members)
        return ["val_accuracy"] * scored + ["val_loss"]

    @property
    def _varied(self) -> list[str]:
        settings = [trial[0].settings for trial in self.trials]
        return [name for name in settings[0] if len({repr(each[name]) for each in settings}) > 1]

    def _table(self) -> tuple[list[str], list[list[str]], str]:
        def score(row: dict[str, Any], name: str) -> str:
            form, spread = ".2%" if name == "val_accuracy" else ".4f", row[f"{name}_std"]
            if row["diverged"]:
                return "diverged"
            return f"{row[name]:{form}}" + ("" if spread is None else f" ± {spread:{form}}")

        names, metrics, hidden = (
            list(self.trials[0][0].settings),
            self._metrics,
            len(self.trials) - SHOWN_ROWS,
        )
        cells = [
            [
                str(row["rank"] or "-"),
                *(_label(row[name]) for name in names),
                *(score(row, name) for name in metrics),
                str(row["epochs_trained"]),
            ]
            for row in self.rows[:SHOWN_ROWS]
        ]
        notes = [f"{hidden} more settings are in the CSV."] * (hidden > 0)
        notes += [f"The best on the test split: {reports.describe(self.test.scores)}"] if self.test else []
        return ["rank", *names, *metrics, "epochs"], cells, " ".join(notes)


def _label(value: Any) -> str:
    return getattr(value, "__name__", None) or (f"{value:.6g}" if isinstance(value, float) else str(value))
