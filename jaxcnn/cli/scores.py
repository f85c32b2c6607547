"""What `jaxcnn evaluate` prints."""

import json
from collections.abc import Mapping
from typing import Any

from jaxcnn.text import printable, text_table
from jaxcnn.training import Evaluation
from jaxcnn.training.reports import describe

MATRIX_CLASSES = 30  # a larger confusion matrix fits no screen
DENSE_CLASSES = 1000  # past this, a cell for each pair would outgrow the data
_IN_OWN_UNITS = "mae", "rmse", "r2"


def as_json(result: Evaluation) -> str:
    """Every figure. `confused` lists the cells of `confusion` that are not zero."""
    tables = {
        "confusion": result.confusion if len(result.classes or ()) <= DENSE_CLASSES else None,
        "confused": result.confused,
    }
    rows = {"per_class": result.per_class, "per_target": result.per_target}
    lists = {name: None if table is None else table.tolist() for name, table in tables.items()}
    return json.dumps({**result.scores, **rows, **lists})


def as_text(result: Evaluation) -> str:
    """The scores, a row for each target or each class that occurs, and the confusion matrix."""
    parts = [printable(f"{result.examples} examples  {describe(result.scores)}")]
    seen = {i: row for i, row in enumerate(result.per_class) if row["f1"] is not None}
    names = {i: f"{i} {row['class']}" for i, row in seen.items()}
    for rows in [row | {"class": names[i]} for i, row in seen.items()], result.per_target:
        if rows:
            parts.append(text_table(list(rows[0]), [[_cell(row, name) for name in rows[0]] for row in rows]))
    if (cells := result.confused) is not None and len(seen) > MATRIX_CLASSES:
        parts.append("The confusion matrix is too large to show; --json gives it.")
    elif cells is not None:
        counts = {(true, said): count for true, said, count in cells.tolist()}
        matrix = [[names[true], *(str(counts.get((true, said), 0)) for said in seen)] for true in seen]
        parts.append(text_table(["true \\ predicted", *map(str, seen)], matrix))
    return "\n\n".join(parts)


def _cell(row: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := row.get(name), float):
        return "-" if value is None else str(value)
    return f"{value:.4g}" if name in _IN_OWN_UNITS else f"{value:.1%}"
