"""The commands that measure and predict: `demo`, `evaluate` and `plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gpuiris
from gpuiris.cli import options as shared
from gpuiris.cli import reports, research_reports
from gpuiris.search.settings import assignments, parse_number


def demo(
    folder: Annotated[Path, Argument(help="A new folder for the data and the results.")],
    count: Annotated[int, Option(help="Templates to generate.")] = 20_000,
    backend: shared.Backend = "auto",
) -> None:
    """Generate templates, enrol them, de-duplicate them with each method, and evaluate those."""
    reports.table(gpuiris.demo(folder, count, backend))
    print(f"See {folder / 'exhaustive/duplicates.csv'} and {folder / 'evaluation/report.html'}.")


def evaluate(
    inputs: shared.Inputs,
    output: shared.RunPath,
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            help="NAME or NAME:SETTING=VALUE,...; may be repeated. Default: cascade, bloom. "
            "Where FAISS is installed, 'faiss' is a name too.",
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(help="Try each value of a setting.", metavar="NAME=V1,V2")
    ] = None,
    distractors: Annotated[
        Path | None, Option(help="Templates of other people, to enrol too.")
    ] = None,
    enrolled: Annotated[
        int | None,
        Option(
            help="The gallery's size. Filled from --distractors, or else from the input itself."
        ),
    ] = None,
    merge_labels: Annotated[
        bool, Option("--merge-labels", help="Make one eye of those that match across labels.")
    ] = False,
    splits: Annotated[
        int | None, Option(help="How often to split the subjects. Default: 4, or 2 if large.")
    ] = None,
    seed: Annotated[int, Option(help="Decides the splits.")] = 0,
    format: shared.Format = None,
    id_from: shared.IdFrom = "stem",
    labels: shared.Labels = None,
    skip_bad: shared.SkipBad = False,
    overwrite: shared.Overwrite = False,
    backend: shared.Backend = "auto",
    max_shift: shared.MaxShift = 16,
    score: shared.Score = "normalised",
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
) -> None:
    """Say which method to use: compare them with exhaustive search on labelled templates."""
    swept = {
        name: [parse_number(value) for value in values.split(",")]
        for name, values in assignments(sweep or ()).items()
    }
    results = gpuiris.evaluate(
        *inputs,
        method=methods or None,
        sweep=swept,
        output=output,
        distractors=distractors,
        enrolled=enrolled,
        merge_labels=merge_labels,
        splits=splits,
        seed=seed,
        format=format,
        id_from=id_from,
        labels=labels,
        skip_bad=skip_bad,
        overwrite=overwrite,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
    )
    research_reports.evaluation(results)
    print(f"\nSee {output / 'report.html'}, with results.csv, results.json and figures/ beside it.")


def plan(
    templates: Annotated[
        int | None, Argument(help="The size of the gallery, in templates.")
    ] = None,
    people: Annotated[int | None, Option(help="Its size in people, with two eyes each.")] = None,
    nightly: Annotated[
        int | None, Option(help="People who apply each night. Default: one in a thousand.")
    ] = None,
    sample: Annotated[
        Path | None, Option(help="A gallery or file from your encoder. Default: synthetic.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        Option("--method", help="May be repeated. Default: cascade, bloom, sieve."),
    ] = None,
    thesis: Annotated[bool, Option("--thesis", help="Add the thesis's model of forests.")] = False,
    rows: Annotated[int, Option(help="Of the synthetic sample.")] = 20,
    columns: Annotated[int, Option(help="Of the synthetic sample.")] = 512,
    as_json: shared.Json = False,
    backend: shared.Backend = "auto",
    max_shift: shared.MaxShift = 16,
    score: shared.Score = "normalised",
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
    options: shared.Set = None,
) -> None:
    """Predict each method's memory, time and misses for a gallery that does not exist yet."""
    made = gpuiris.plan(
        templates,
        people=people,
        nightly=nightly,
        method=methods or None,
        sample=sample,
        rows=rows,
        columns=columns,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        options=shared.method_options(options),
    )
    (reports.as_json if as_json else research_reports.plan)(made)
    if thesis and not as_json:
        research_reports.forests(made)
