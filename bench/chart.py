"""Draws the manual's charts from the results of `bench.search` and `bench.everything`."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.harness import RESULTS

DOCS = Path(__file__).parents[1] / "docs"
STYLES = {
    "exhaustive": ("#0072B2", "o"),
    "cascade": ("#009E73", "o"),
    "bloom": ("#D55E00", "o"),
    "beacon": ("#CC79A7", "s"),
    "wavelet": ("#E69F00", "^"),
    "kmeans": ("#56B4E9", "D"),
    "bwt": ("#555555", "v"),
}


def _rows(name: str) -> list[dict[str, Any]]:
    return list(json.loads((RESULTS / f"{name}.json").read_text())["rows"])


def _save(figure: Figure, name: str) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=8, frameon=False)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
    figure.savefig(DOCS / f"{name}.png", dpi=110)


def recall_against_speed() -> None:
    rows = [row for row in _rows("search") if "top" not in row.get("settings", {})]
    sets = list(dict.fromkeys(row["set"] for row in rows))[:4]
    figure = Figure((11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(sets), squeeze=False, sharey=True)[0]
    for name, axes in zip(sets, panels, strict=True):
        peer, *our_rows = (row for row in rows if row["set"] == name)
        axes.axvline(peer["pairs_per_second"] / 1e6, color="grey", ls="--", label="FAISS, no masks")
        for method, (colour, marker) in STYLES.items():
            runs = [row for row in our_rows if row["method"] == method]
            points = [
                (r["api_pairs_per_second"] / 1e6, 100 - 100 * r["kept"] / r["matches"])
                for r in runs
            ]
            if points:
                axes.plot(*zip(*sorted(points), strict=True), ".-", color=colour)
                axes.plot(*points[0], marker, color=colour, markersize=8, label=method)
        axes.set(title=name, xscale="log", xlim=(0.3, 1500), xlabel="million pairs a second")
        axes.set_yscale("symlog", linthresh=0.1, linscale=0.5)
        axes.set_ylim(100, -0.04)
        axes.set_yticks([0, 0.1, 1, 10, 50], ["100", "99.9", "99", "90", "50"])
        axes.xaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("% of exhaustive's matches")
    _save(figure, "recall-speed")


def time_against_work() -> None:
    rows = [row for row in _rows("everything") if row["verb"] == "identify"]
    sets = list(dict.fromkeys(row["set"] for row in rows))
    figure = Figure((11, 3.6), layout="constrained")
    for name, axes in zip(sets, figure.subplots(1, len(sets), sharey=True), strict=True):
        for method, (colour, marker) in STYLES.items():
            points = [
                (row["templates"] * row["probes"], row["command_seconds"])
                for row in rows
                if (row["set"], row["method"], row["backend"]) == (name, method, "cpu")
            ]
            if points:
                pairs, seconds = zip(*points, strict=True)
                axes.plot(pairs, seconds, marker, color=colour, label=method, alpha=0.8)
        axes.set(title=name, xscale="log", yscale="log", xlabel="probes x templates")
        axes.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
        axes.minorticks_off()
    figure.axes[0].set_ylabel("seconds of a whole identify")
    _save(figure, "time-work")


if __name__ == "__main__":
    recall_against_speed()
    time_against_work()
