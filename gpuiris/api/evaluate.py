"""`evaluate`: methods side by side with the exhaustive baseline."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import PathLike, make_folder, write_json
from gpuiris.evaluation.dataset import Dataset
from gpuiris.evaluation.entries import parse_entries
from gpuiris.evaluation.experiment import Design, run_experiment
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, read_records
from gpuiris.formats.outputs import claim
from gpuiris.methods import USUAL_METHODS
from gpuiris.search.settings import Settings

MAX_LABELLED = 200_000


def _claim_results(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file. Name a folder for the results.")
    claim([folder / "results.json"], ".json", overwrite)
    claim([folder / "report.html"], ".html", overwrite)


@verb
def evaluate(
    *inputs: Input,
    output: PathLike | None = None,
    methods: Sequence[str] = USUAL_METHODS,
    sweep: Mapping[str, Sequence[float]] | None = None,
    distractors: Input | None = None,
    enrolled: int | None = None,
    merge_labels: bool = False,
    seed: int = 0,
    format: str | None = None,
    id_from: str = "stem",
    labels: PathLike | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
) -> dict[str, Any]:
    """Split labelled templates, run each method, and return what `results.json` holds.

    A method is a name, or "name:setting=value,...". `sweep` gives settings several values.
    `enrolled` is the number of eyes in the gallery, filled up with `distractors`; by default all.
    """
    settings = Settings.from_keywords(
        backend=backend, max_shift=max_shift, score=score, threshold=threshold, fpir=fpir
    )
    entries = parse_entries([methods] if isinstance(methods, str) else methods, sweep or {})
    require_number("seed", seed, 0, 1 << 31, whole=True)
    if enrolled is not None:
        require_number("enrolled", enrolled, 2, math.inf, whole=True)
    if output is not None:
        _claim_results(Path(output), overwrite)
    dataset = Dataset.from_labels(
        read_records(inputs, InputOptions(format, id_from, labels, skip_bad=skip_bad), MAX_LABELLED)
    )
    templates = dataset.records.templates
    filling = templates[:0]
    if distractors is not None:
        filling = read_records([distractors], InputOptions(skip_bad=skip_bad)).templates
    if filling.geometry != templates.geometry:
        raise InputError(
            f"The distractors are {filling.geometry}, but the input is {templates.geometry}."
        )
    design = Design(enrolled, merge_labels, seed)
    report = run_experiment(dataset, filling, entries, design, settings)
    if output is not None:
        from gpuiris.evaluation.report import write_report

        make_folder(Path(output))
        write_json(Path(output, "results.json"), report)
        write_report(Path(output, "report.html"), report)
    return report
