"""Draws recall against speed from the results of `bench.search`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness import RESULTS

COLOURS = {"exhaustive": "#0072B2", "cascade": "#009E73", "bloom": "#D55E00"}


def main() -> None:
    rows = json.loads((RESULTS / "search.json").read_text())["rows"]
    sets = list(dict.fromkeys(row["set"] for row in rows))[:4]
    figure = Figure((11, 3.3), layout="constrained")
    for name, axes in zip(sets, figure.subplots(1, len(sets), squeeze=False)[0], strict=True):
        own = [row for row in rows if row["set"] == name and "top" not in row.get("settings", {})]
        axes.axvline(
            own[0]["pairs_per_second"] / 1e6, color="grey", ls="--", label="FAISS (no masks)"
        )
        for method, colour in COLOURS.items():
            runs = [row for row in own if row["method"] == method]
            points = [
                (r["api_pairs_per_second"] / 1e6, 100 * r["kept"] / r["matches"]) for r in runs
            ]
            axes.plot(*zip(*sorted(points), strict=True), ".-", color=colour, label=method)
            axes.plot(*points[0], "o", color=colour, markersize=9)
        axes.set(title=name, xscale="log", xlim=(0.3, 1000), xlabel="million pairs a second")
        low = min(axes.get_ylim()[0], 90)
        axes.set_ylim(low, 100 + (100 - low) / 20)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("% of exhaustive's matches")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "recall-speed.png", dpi=110)


if __name__ == "__main__":
    main()
