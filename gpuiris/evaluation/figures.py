"""The plots of an evaluation, as SVG.

Methods often give the same curve or point. So each row is drawn thinner and smaller than the one
before, with hollow markers, and is named in a legend below the plot and never inside it.
"""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from gpuiris.evaluation.workload import cost_curve

Results = dict[str, Any]
Legend = dict[str, Artist]

# Okabe and Ito's colours, which the colour-blind can tell apart, after a grey for the baseline.
COLOURS = ("#8a8a8a", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP<>"
MAX_NAMED = 16  # with more rows, a method's rows share one style and one name in the legend
WIDTH, PLOT_HEIGHT, LEGEND_LINE = 5.6, 2.6, 0.19  # inches
LEGEND_CHARACTERS = 72
STYLE: dict[Any, Any] = {"font.size": 9, "svg.fonttype": "none", "text.parse_math": False}


@dataclass(frozen=True)
class Series:
    """How one row is drawn. `depth` falls from 1 for the first style to 0 for the last."""

    row: Results
    name: str
    number: int
    depth: float

    @property
    def colour(self) -> str:
        return COLOURS[self.number % len(COLOURS)]

    def markers(self, smallest: float, largest: float) -> dict[str, Any]:
        # A colour that comes round again gets another marker.
        marker = MARKERS[(self.number + self.number // len(COLOURS)) % len(MARKERS)]
        size = smallest + self.depth * (largest - smallest)
        return {"color": self.colour, "marker": marker, "markersize": size, "fillstyle": "none"}


def _series(rows: Sequence[Results]) -> list[Series]:
    names = [row["label" if len(rows) <= MAX_NAMED else "method"] for row in rows]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return [
        Series(row, name, numbers[name], 1 - numbers[name] / max(1, len(numbers) - 1))
        for row, name in zip(rows, names, strict=True)
    ]


def colours(rows: Sequence[Results]) -> list[str]:
    return [series.colour for series in _series(rows)]


def _points(axes: Axes, results: Results, point_of: Callable[[Results], Any]) -> Legend:
    """A row whose point has a None is left out."""
    legend: Legend = {}
    for series in _series(results["methods"]):
        x, y = point_of(series.row)
        if x is not None and y is not None:
            style = series.markers(6, 15)
            legend[series.name] = axes.plot(x, y, linestyle="none", markeredgewidth=1.6, **style)[0]
    axes.margins(0.12)
    return legend


def _lines(
    axes: Axes, results: Results, line_of: Callable[[Results], Any], **options: Any
) -> Legend:
    """A row with no line is left out."""
    legend: Legend = {}
    for series in _series(results["methods"]):
        if line := line_of(series.row):
            # Long curves carry their markers at different points.
            step = len(line) // 4 if len(line) > 12 else 1
            style = series.markers(5, 10) | options | {"linewidth": 1 + 4 * series.depth**1.5}
            style["markevery"] = (series.number % step, step)
            legend[series.name] = axes.plot(*np.transpose(line), **style)[0]
    return legend


def _log_scale(axes: Axes, *which: str) -> None:
    """With plain numbers at the ticks. Call it after the data is drawn."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        low, high = axes.get_xlim() if name == "x" else axes.get_ylim()
        if high < 10 * low:
            low, high = low / 1.6, high * 1.6
            axes.set(**{f"{name}lim": (low, high)})
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 150 * low else (1,)))
        axis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")
        )
        axis.set_minor_locator(NullLocator())


def _loss_and_speed(axes: Axes, results: Results) -> Legend:
    def point_of(row: Results) -> tuple[float, float | None]:
        return row["speed_up"], None if row["matches_lost"] is None else 100 * row["matches_lost"]

    for series in _series(results["methods"]):
        if series.row["matches_lost"] is not None:
            low, high = series.row["matches_lost_interval"]
            axes.vlines(series.row["speed_up"], 100 * low, 100 * high, series.colour, lw=1)
    legend = _points(axes, results, point_of)
    axes.axvline(1, color="#bbbbbb", linestyle=":", zorder=0)
    axes.set(
        title="Matches lost against speed-up: lower right is better",
        xlabel="speed-up over exhaustive search",
        ylabel="matches lost, %, with 95% interval",
    )
    _log_scale(axes, "x")
    return legend


def _time_by_size(axes: Axes, results: Results) -> Legend:
    def line_of(row: Results) -> list[tuple[float, float]]:
        return [(point["enrolled"], 1e6 * point["seconds"]) for point in cost_curve(row)]

    legend = _lines(axes, results, line_of)
    size = results["split"]["enrolled"]
    legend[f"the table's size, {size:,}"] = axes.axvline(size, color="black", linestyle=":", lw=1)
    axes.set(
        title="Time by gallery size: an index is faster below the grey line",
        xlabel="enrolled",
        ylabel="microseconds a probe",
    )
    _log_scale(axes, "x", "y")
    return legend


def _fnir(axes: Axes, results: Results, eyes: str, title: str) -> Legend:
    curves = [row["irex"][eyes]["det"] for row in results["methods"] if row["irex"][eyes]]
    # An FPIR of zero is drawn at half of one false match, since the scale has no zero.
    one_error = min((fpir for curve in curves for fpir, _ in curve if fpir), default=1)

    def line_of(row: Results) -> list[tuple[float, float]]:
        curve = row["irex"][eyes]["det"] if row["irex"][eyes] else []
        return [(100 * max(fpir, one_error / 2), 100 * fnir) for fpir, fnir in curve]

    legend = _lines(axes, results, line_of, drawstyle="steps-post")
    if legend:
        shade = axes.axvspan(50 * one_error, min(100, 300 * one_error), color="#eeeeee", zorder=0)
        legend["too few impostors to tell"] = shade
        axes.set(
            title=f"FNIR against FPIR, {title}: lower is better",
            xlabel="FPIR: impostors' searches that match, %",
            ylabel="FNIR: mates missed, %",
        )
        top = 1.1 * axes.get_ylim()[1]
        axes.set_ylim(-0.04 * top, top)
        _log_scale(axes, "x")
    return legend


def _ranks(axes: Axes, results: Results) -> Legend:
    axes.set(
        title="Mate within a rank, whatever its score",
        xlabel="rank",
        ylabel="genuine probes, %",
        xticks=[1, 5, 10, 15, 20],
    )
    return _lines(
        axes, results, lambda row: [(rank, 100 * share) for rank, share in enumerate(row["cmc"], 1)]
    )


def _hit_and_penetration(axes: Axes, results: Results) -> Legend:
    legend = _points(
        axes, results, lambda row: (max(100 * row["penetration_rate"], 1e-5), 100 * row["hit_rate"])
    )
    axes.set(
        title="Hit rate against penetration: upper left is better",
        xlabel="penetration: candidates' share of the gallery, %",
        ylabel="hit rate: mate among the candidates, %",
    )
    _log_scale(axes, "x")
    return legend


def _work_and_speed(axes: Axes, results: Results) -> Legend:
    legend = _points(axes, results, lambda row: (row["workload_fraction"] or None, row["speed_up"]))
    axes.set(
        title="Speed against bit comparisons",
        xlabel="F: share of exhaustive search's bit comparisons",
        ylabel="speed-up over exhaustive search",
    )
    _log_scale(axes, "x", "y")
    return legend


def _scores(axes: Axes, results: Results) -> Legend:
    histograms = np.array(results["verification"]["codes"]["histograms"])
    edges = np.linspace(0, 1, histograms.shape[1] + 1)
    legend: Legend = {}
    for number, name in enumerate(("same eye", "different eyes")):
        shares = histograms[number] / histograms[number].sum()
        legend[name] = axes.stairs(shares, edges, fill=True, alpha=0.6, color=COLOURS[3 + number])
    threshold = results["methods"][0]["operating_point"]["threshold"]
    legend[f"threshold {threshold:g}"] = axes.axvline(threshold, color="black", linestyle="--")
    axes.set(title="Scores of pairs of iris codes", xlabel="score", ylabel="share of pairs")
    axes.set_xlim(0, max(0.55, edges[np.flatnonzero(histograms.sum(axis=0))[-1] + 1]))
    _log_scale(axes, "y")
    return legend


def _svg(name: str, draw: Callable[[Axes, Results], Legend], results: Results) -> str | None:
    """None if there is nothing to show. Margins are fixed, as measuring the text is slow."""
    figure = Figure()
    axes = figure.add_subplot()
    legend = draw(axes, results)
    if not legend:
        return None
    axes.grid(alpha=0.25)
    labels = [textwrap.fill(label, LEGEND_CHARACTERS) for label in legend]
    columns = max(1, min(3, LEGEND_CHARACTERS // (max(map(len, labels)) + 7)))
    lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    below = 0.6 + LEGEND_LINE * lines
    height = below + PLOT_HEIGHT + 0.35
    figure.set_size_inches(WIDTH, height)
    axes.set_position((0.14, below / height, 0.83, PLOT_HEIGHT / height))
    figure.legend(
        list(legend.values()),
        labels,
        loc="upper center",
        bbox_to_anchor=(0.53, (below - 0.45) / height),
        ncols=columns,
        frameon=False,
        markerscale=0.75,
    )
    text, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Format", "Type"))
    with matplotlib.rc_context({"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text
        figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()


def draw_figures(results: Results) -> dict[str, str]:
    """The figures that these results allow, by the names of their files."""
    plots: dict[str, Callable[[Axes, Results], Legend]] = {
        "loss-and-speed": _loss_and_speed,
        "time-by-size": _time_by_size,
        "fnir-one-eye": partial(_fnir, eyes="one_eye", title="one eye"),
        "fnir-two-eyes": partial(_fnir, eyes="two_eyes", title="two eyes"),
        "ranks": _ranks,
        "hit-and-penetration": _hit_and_penetration,
        "work-and-speed": _work_and_speed,
        "scores": _scores,
    }
    with matplotlib.rc_context(STYLE):
        drawn = {name: _svg(name, draw, results) for name, draw in plots.items()}
    return {name: svg for name, svg in drawn.items() if svg}
