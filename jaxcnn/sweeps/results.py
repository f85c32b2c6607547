"""What a sweep found."""

import collections
import csv
import dataclasses
import functools
import io
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.models.storage import local_path, replace_file
from jaxcnn.sweeps import plots
from jaxcnn.sweeps.members import Member, Ranking, Trial
from jaxcnn.sweeps.space import key
from jaxcnn.text import csv_cell, html_table, text_table
from jaxcnn.training import reports
from jaxcnn.training.scoring import Evaluation

SHOWN_ROWS = 40


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """Models that predict together. `evaluate` scores them so."""

    models: Sequence[Trained]

    def predict(self, images: Any, batch_size: int | None = None) -> Any:
        """The mean of the models' probabilities, or of their values for regression."""
        predictions = [model.predict(images, batch_size) for model in self.models]
        return jax.tree.map(lambda *each: np.mean(each, axis=0), *predictions)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` returns. It prints as a table, and shows as one in Jupyter.

    Attributes:
        trials: for each setting its members, one per seed and fold. Both are by `metric`, best first.
        models: the trained models of the first of `members`: those of the settings that were kept.
        test: the scores of `best` on the test split, which no other member has seen.
    """

    trials: Sequence[Trial]
    ranking: Ranking
    models: Sequence[Trained]
    test: Evaluation | None
    out: Path | None

    @property
    def metric(self) -> str:
        """What the members are ranked by."""
        return self.ranking.monitor.name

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
        """For each setting, best first: its values, and each metric's mean and deviation over its members."""
        rows = []
        for place, trial in enumerate(self.trials, 1):
            diverged = any(member.diverged for member in trial)
            row = {"rank": None if diverged else place, **trial[0].settings}
            for name in self._metrics:
                values: Any = [] if diverged else [self.ranking.row(member).get(name) for member in trial]
                values = [] if None in values else values
                row[name] = statistics.fmean(values) if values else None
                row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
            rows.append(row | {"epochs_trained": min(len(m.history) for m in trial), "diverged": diverged})
        return rows

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `rows`."""
        rows, text = self.rows, io.StringIO()
        for cells in (rows[0], *(row.values() for row in rows)):
            csv.writer(text).writerow(
                c if isinstance(c, int | float | None) else csv_cell(self._label(c)) for c in cells
            )
        replace_file(local_path(path), text.getvalue().encode())

    def curves(self, top: int = 8) -> Any:
        """A matplotlib figure of the metric by epoch for the best settings, with the range over seeds."""
        labels = [
            ", ".join(f"{name} {self._label(t[0].settings[name])}" for name in self._varied)
            for t in self.trials
        ]
        return plots.curves(self.trials[:top], labels, self.metric)

    def heatmap(self, x: str | None = None, y: str | None = None) -> Any:
        """A matplotlib figure of the best metric at each pair of values of two settings."""
        return plots.heatmap(
            self.rows, self.trials[0][0].settings, self._varied, x, y, self.ranking.monitor, self._label
        )

    def save(self, folder: Path) -> None:
        """Write results.csv, the two plots and the best model."""
        self.to_csv(folder / "results.csv")
        if self.models:
            self.best.save(folder / "model")
            replace_file(folder / "curves.png", reports.png(self.curves()))
            if self._varied:
                replace_file(folder / "heatmap.png", reports.png(self.heatmap()))

    def __repr__(self) -> str:
        return text_table(*self._table())

    def _repr_html_(self) -> str:
        return html_table(*self._table())

    @property
    def _metrics(self) -> list[str]:
        return reports.scored([row for member in self.members for row in member.history]) or ["val_loss"]

    @property
    def _varied(self) -> list[str]:
        settings = [trial[0].settings for trial in self.trials]
        return [name for name in settings[0] if len({key(each[name]) for each in settings}) > 1]

    @functools.cached_property
    def _labels(self) -> dict[Any, str]:
        """A text for each value of a setting. Objects that print alike are numbered, in the grid's order."""
        alike = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for trial in sorted(self.trials, key=lambda trial: trial[0].number):
            for name, value in trial[0].settings.items():
                if not isinstance(value, int | float | str | None):
                    alike[name, _text(value)][key(value)] = None
        return {
            each: f"{text} #{place}"
            for (_, text), keys in alike.items()
            for place, each in enumerate(keys, 1)
            if len(keys) > 1
        }

    def _label(self, value: Any) -> str:
        return self._labels.get(key(value)) or _text(value)

    def _table(self) -> tuple[list[str], list[list[str]], str]:
        def score(row: dict[str, Any], name: str) -> str:
            form, spread = ".2%" if reports.is_share(name) else ".4f", row[f"{name}_std"]
            if row[name] is None:
                return "diverged" if row["diverged"] else "-"
            return f"{row[name]:{form}}" + ("" if spread is None else f" ± {spread:{form}}")

        names, metrics, hidden = (
            list(self.trials[0][0].settings),
            self._metrics,
            len(self.trials) - SHOWN_ROWS,
        )
        cells = [
            [
                str(row["rank"] or "-"),
                *(self._label(row[name]) for name in names),
                *(score(row, name) for name in metrics),
                str(row["epochs_trained"]),
            ]
            for row in self.rows[:SHOWN_ROWS]
        ]
        notes = [f"{hidden} more settings are in the CSV."] * (hidden > 0)
        notes += [f"The best on the test split: {reports.describe(self.test.scores)}"] if self.test else []
        return ["rank", *names, *metrics, "epochs"], cells, " ".join(notes)


def _text(value: Any) -> str:
    return getattr(value, "__name__", None) or (f"{value:.6g}" if isinstance(value, float) else str(value))
