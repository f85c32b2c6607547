"""`python -m benchmarks.chart` draws docs/images/speed.png from the tables in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"own loop": "#1f5fa8", "fit": "#7fb2e5"}

# The first table of each precision: its rows' names, and the times in the own loop, in fit and in PyTorch.
tables: dict[str, list[tuple[str, ...]]] = {}
page = (DOCS / "performance.md").read_text("utf-8")
for dtype, table in re.findall(r"(?s)\| training step, (\w+) \| own loop(.*?)\| geometric", page):
    tables.setdefault(dtype, re.findall(r"(?m)^\| (\w+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) ", table))

figure = Figure((8, 2.6 * len(tables)), layout="constrained")
for axes, (dtype, rows) in zip(figure.subplots(len(tables), squeeze=False).flat, tables.items(), strict=True):
    for column, (label, colour) in enumerate(COLOURS.items(), 1):
        speeds = [float(row[3]) / float(row[column]) for row in rows]
        places = [i + 0.4 * (column - 1.5) for i in range(len(rows))]
        bars = axes.bar(places, speeds, 0.4, label=f"jaxcnn, {label}", color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="#d9541e", linewidth=1, label="PyTorch")
    axes.set_xticks(range(len(rows)), [row[0].replace("_", "\n") for row in rows], fontsize=9)
    peer = "in float32" if dtype == "float32" else "of either precision"
    axes.set_title(f"{dtype}, beside PyTorch's best mode {peer}", fontsize=10)
    axes.set_ylabel("relative training speed")
    axes.spines[["top", "right"]].set_visible(False)
figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
figure.savefig(DOCS / "images/speed.png", dpi=110)
