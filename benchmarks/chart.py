"""`python -m benchmarks.chart` draws docs/images/speed.png from the training table in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
table = (DOCS / "performance.md").read_text("utf-8").split("| training step |")[1].split("| geometric")[0]
rows = re.findall(r"^\| (\w+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) .*?\| ([\d.]+) ", table, re.MULTILINE)

figure = Figure((8, 3.4), layout="constrained")
axes = figure.subplots()
bars = {"jaxcnn, own loop": (1, "#1f5fa8"), "jaxcnn, fit": (2, "#7fb2e5"), "Flax": (4, "#b0b0b0")}
for place, (label, (column, colour)) in enumerate(bars.items(), -1):
    speeds = [float(row[3]) / float(row[column]) for row in rows]
    drawn = axes.bar([i + 0.28 * place for i in range(len(rows))], speeds, 0.28, label=label, color=colour)
    axes.bar_label(drawn, fmt="%.1f", fontsize=7)
axes.axhline(1, color="#d9541e", linewidth=1, label="PyTorch, best mode")
axes.set_xticks(range(len(rows)), [row[0].replace("_", "\n") for row in rows], fontsize=9)
axes.set_ylabel("training speed, relative to PyTorch")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig(DOCS / "images/speed.png", dpi=110)
