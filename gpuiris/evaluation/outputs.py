"""The files of an evaluation: `results.json`, `results.csv`, `report.html` and `figures/`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import OutputError
from gpuiris.core.files import make_folder, replacing, write_json
from gpuiris.core.templates import Array
from gpuiris.formats.outputs import claim
from gpuiris.formats.tables import Table, write_csv

Results = dict[str, Any]

FIGURES = (
    "loss-and-speed",
    "time-by-size",
    "fnir-one-eye",
    "fnir-two-eyes",
    "ranks",
    "hit-and-penetration",
    "work-and-speed",
    "scores",
)
CURVES = ("roc", "det", "cmc", "cmc_interval", "by_size")  # too long for a row of a table


def _figure_path(folder: Path, name: str) -> Path:
    return folder / "figures" / f"{name}.svg"


def claim_results(folder: Path, overwrite: bool) -> None:
    """Fail now, and not after the work, if the results could not be written."""
    for needed in (folder, folder / "figures"):
        if needed.exists() and not needed.is_dir():
            raise OutputError(f"{needed} is a file, where the results need a folder.")
    paths = [folder / name for name in ("results.json", "results.csv", "report.html")]
    for path in [*paths, *(_figure_path(folder, name) for name in FIGURES)]:
        claim([path], path.suffix, overwrite)


def _cells(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The figures under `value`, each named by its keys joined with dots."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if key not in CURVES:
                yield from _cells(f"{path}.{key}" if path else key, inner)
    elif isinstance(value, list):  # an interval
        yield from zip((f"{path}.low", f"{path}.high"), value, strict=True)
    elif value is not None:
        yield path, value


def _column(cells: list[Any]) -> Array:
    if any(isinstance(cell, str) for cell in cells):
        return np.array(cells, str)  # which is written so that a spreadsheet takes it as text
    return np.array(
        [json.dumps(cell) if isinstance(cell, bool) else cell for cell in cells], object
    )


def results_table(results: Results) -> Table:
    """One row for each system. A figure that a system lacks is an empty cell."""
    shared = {
        "enrolled": results["split"]["enrolled"],
        "failure_to_enrol_rate": results["failures_to_enrol"]["rate"],
    }
    rows = [
        dict(_cells("", row | {"settings": json.dumps(row["settings"])} | shared))
        for row in results["methods"]
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    return Table(**{name: _column([row.get(name) for row in rows]) for name in names})


def write_results(folder: Path, results: Results) -> None:
    # Matplotlib is slow to import.
    from gpuiris.evaluation.figures import draw_figures
    from gpuiris.evaluation.report import render_report

    make_folder(folder / "figures")
    write_json(folder / "results.json", results)
    write_csv(folder / "results.csv", [results_table(results)])
    figures = draw_figures(results)
    texts = {_figure_path(folder, name): svg for name, svg in figures.items()}
    for path, text in (texts | {folder / "report.html": render_report(results, figures)}).items():
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    for name in set(FIGURES) - set(figures):
        _figure_path(folder, name).unlink(missing_ok=True)  # an earlier run's
