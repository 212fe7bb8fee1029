"""The evaluation as one page that needs no network."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from gpuiris.evaluation import finding
from gpuiris.evaluation.figures import colours


def _short(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.3g}"


def render_report(results: dict[str, Any], figures: Mapping[str, str]) -> str:
    """`figures` are SVG documents, in which Matplotlib has escaped all text."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "percent": finding.percent,
        "times": finding.times,
        "break_even": finding.break_even_text,
        "index_size": finding.index_size_text,
        "build": finding.build_text,
        "short": _short,
        "count": "{:,}".format,
    }
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return page.render(
        results,
        figures={name: Markup(svg[svg.index("<svg") :]) for name, svg in figures.items()},
        colours=colours(results["methods"]),
        max_loss=finding.MAX_LOSS,
        min_speed_up=finding.MIN_SPEED_UP,
    )
