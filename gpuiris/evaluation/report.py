"""The evaluation as one page that needs no network."""

import io
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from gpuiris.core.files import replacing

Results = dict[str, Any]

COLOURS = ("#222222", "#009E73", "#D55E00", "#0072B2", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "os^Dv"


def _style(number: int) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": MARKERS[number // len(COLOURS) % len(MARKERS)],
    }


def _points(axes: Axes, results: Results, place: Callable[[Results], tuple[float, float]]) -> None:
    for number, method in enumerate(results["methods"]):
        axes.plot(*place(method), **_style(number))
        axes.annotate(str(number + 1), place(method), xytext=(5, 4), textcoords="offset points")
    axes.margins(0.12)


def _lines(axes: Axes, results: Results, line: Callable[[Results], Any], **options: Any) -> None:
    for number, method in enumerate(results["methods"]):
        axes.plot(
            *np.transpose(line(method)), **_style(number), markersize=3, label=number + 1, **options
        )
    axes.legend(ncols=-(-len(results["methods"]) // 6), fontsize="small")


def _scores(axes: Axes, results: Results) -> None:
    histograms = np.array(results["verification"]["codes"]["histograms"])
    edges = np.linspace(0, 1, histograms.shape[1] + 1)
    for counts, label, colour in zip(
        histograms, ("same eye", "different eyes"), COLOURS[1:], strict=False
    ):
        axes.stairs(counts / counts.sum(), edges, fill=True, alpha=0.6, label=label, color=colour)
    axes.axvline(
        results["methods"][0]["operating_point"]["threshold"], color="k", ls="--", label="threshold"
    )
    axes.set(title="Scores of iris codes", xlabel="score", ylabel="share of pairs", yscale="log")
    axes.set_xlim(0, max(0.55, edges[np.flatnonzero(histograms.sum(axis=0))[-1] + 1]))
    axes.legend(loc="upper left", fontsize="small")


def _roc(axes: Axes, results: Results) -> None:
    least = 0.5 / results["split"]["impostor"]
    _lines(
        axes,
        results,
        lambda m: [(max(x, least), 100 * y) for x, y in m["roc"]],
        drawstyle="steps-post",
    )
    axes.axvspan(least, 6 * least, color="grey", alpha=0.15, lw=0)
    axes.set(
        title="Identification (shaded: too few impostors)",
        xlabel="FPIR",
        ylabel="TPIR, %",
        xscale="log",
    )


def _cmc(axes: Axes, results: Results) -> None:
    _lines(axes, results, lambda m: [(rank, 100 * y) for rank, y in enumerate(m["cmc"], 1)])
    axes.set(
        title="Mate within a rank",
        xlabel="rank",
        ylabel="genuine probes, %",
        xticks=[1, 5, 10, 15, 20],
    )


def _penetration(axes: Axes, results: Results) -> None:
    axes.set(
        title="Hit against penetration",
        xlabel="penetration rate",
        ylabel="hit rate, %",
        xscale="log",
    )
    _points(axes, results, lambda m: (max(m["penetration_rate"], 1e-7), 100 * m["hit_rate"]))


def _cost(axes: Axes, results: Results) -> None:
    axes.set(
        title="Bit comparisons against time",
        xlabel="F, counted",
        ylabel="probes a second",
        xscale="log",
        yscale="log",
    )
    _points(axes, results, lambda m: (m["workload_fraction"], m["probes_per_second"]))


def _growth(axes: Axes, results: Results) -> None:
    _lines(
        axes,
        results,
        lambda m: [(p["enrolled"], 1e6 * p["seconds"]) for p in m["workload"]["by_size"]],
    )
    axes.set(
        title="Time by gallery size",
        xlabel="enrolled",
        ylabel="microseconds a probe",
        xscale="log",
        yscale="log",
    )


def _drawn(draw: Callable[[Axes, Results], None], results: Results) -> Markup:
    figure, text = Figure((4.6, 3.4), layout="constrained"), io.StringIO()
    axes = figure.subplots()
    draw(axes, results)
    axes.grid(alpha=0.25)
    axes.xaxis.set_minor_formatter(NullFormatter())
    with matplotlib.rc_context({"svg.hashsalt": draw.__name__}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def write_report(path: Path, results: Results) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = lambda share: f"{100 * share:.2f}"
    environment.filters["short"] = lambda value: (
        f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.3g}"
    )
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    plots = [_drawn(draw, results) for draw in (_roc, _cmc, _penetration, _cost, _growth, _scores)]
    colours = [_style(number)["color"] for number in range(len(results["methods"]))]
    with replacing(path) as draft:
        draft.write_text(page.render(results, plots=plots, colours=colours), encoding="utf-8")
