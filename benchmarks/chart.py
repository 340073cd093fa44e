"""`python -m benchmarks.chart FIGURES.json CHART.png` draws what `--figures` wrote."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

CHARTED = ("1 mm head", "512x512x600 trunk", "total --fast")


def draw(figures, target):
    rows = json.loads(Path(figures).read_text())
    panels = [sorted((r for r in rows if r["job"].startswith(job)), key=lambda r: r["seconds"]) for job in CHARTED]
    panels = [panel for panel in panels if panel]
    figure = Figure((9, 0.3 * sum(map(len, panels)) + 0.6 * len(panels)), layout="constrained")
    for axes, panel in zip(
        figure.subplots(len(panels), height_ratios=list(map(len, panels)), squeeze=False)[:, 0], panels, strict=True
    ):
        colours = ["#1665a8" if row["contender"].startswith("slabseg") else "#a9adb3" for row in panel]
        bars = axes.barh([row["contender"] for row in panel], [row["seconds"] for row in panel], color=colours)
        seconds = [f"{row['seconds']:,.0f}" if row["seconds"] > 99 else f"{row['seconds']:.3g}" for row in panel]
        axes.bar_label(
            bars, [f" {s} s{', extrapolated' * ('extrapolated' in row)}" for s, row in zip(seconds, panel, strict=True)]
        )
        axes.set_title(panel[0]["job"], loc="left", fontsize=10, weight="bold")
        axes.set(xticks=[], xlim=(0, 1.4 * panel[-1]["seconds"]))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    figure.supxlabel(f"{rows[0]['cpu']}. Shorter is faster.", fontsize=9)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    draw(*sys.argv[1:])
