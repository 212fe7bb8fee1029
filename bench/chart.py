"""Draws the manual's chart from the results of `bench.search`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness import RESULTS

CHART = Path(__file__).parents[1] / "docs" / "recall-speed.png"
COLOURS = {"exhaustive": "#0072B2", "cascade": "#009E73", "bloom": "#D55E00"}


def main() -> None:
    rows = json.loads((RESULTS / "search.json").read_text())["rows"]
    sets = list(dict.fromkeys(row["set"] for row in rows))
    figure = Figure((11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(sets), squeeze=False, sharey=True)[0]
    for name, axes in zip(sets, panels, strict=True):
        peer, *our_rows = (row for row in rows if row["set"] == name)
        axes.axvline(peer["api_rate"] / 1e6, color="grey", ls="--", label="FAISS, no masks")
        for method, colour in COLOURS.items():
            points = [
                (row["api_rate"] / 1e6, 100 - 100 * row["kept"] / row["matches"])
                for row in our_rows
                if row["method"] == method
            ]
            axes.plot(*zip(*sorted(points), strict=True), ".-", color=colour)
            axes.plot(*points[0], "o", color=colour, markersize=8, label=method)
        axes.set(title=name, xscale="log", xlim=(0.2, 1000), xlabel="million pairs a CPU second")
        axes.set_yscale("symlog", linthresh=0.1, linscale=0.5)
        axes.set_ylim(100, -0.04)
        axes.set_yticks([0, 0.1, 1, 10, 50], ["100", "99.9", "99", "90", "50"])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("% of exhaustive's matches")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(CHART, dpi=110)


if __name__ == "__main__":
    main()
