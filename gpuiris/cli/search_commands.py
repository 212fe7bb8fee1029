"""The commands that search, compare and run jobs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import gpuiris
from gpuiris.api.jobfile import run_steps
from gpuiris.cli import options as shared
from gpuiris.cli import reports
from gpuiris.cli.registry_reports import BY_COMMAND
from gpuiris.search.settings import assignments


def identify(
    gallery: shared.GalleryPath,
    probes: shared.Inputs,
    output: Annotated[
        Path, Option("--output", "-o", help="The .csv or .parquet file for the hits.")
    ],
    top: Annotated[
        int | None, Option(help="Each probe's K best, matching or not.", metavar="K")
    ] = None,
    overwrite: shared.Overwrite = False,
    resume: shared.Resume = False,
    format: shared.Format = None,
    id_from: shared.IdFrom = "stem",
    labels: shared.Labels = None,
    encoder: shared.Encoder = None,
    skip_bad: shared.SkipBad = False,
    allow_mismatch: shared.AllowMismatch = False,
    method: shared.Method = None,
    backend: shared.Backend = None,
    max_shift: shared.MaxShift = None,
    score: shared.Score = None,
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
    recall: shared.Recall = None,
    options: shared.Set = None,
    audit: shared.Audit = None,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Search a gallery for each probe."""
    found = gpuiris.identify(
        gallery,
        *probes,
        output=output,
        top=top,
        overwrite=overwrite,
        resume=resume,
        format=format,
        id_from=id_from,
        labels=labels,
        encoder=encoder,
        skip_bad=skip_bad,
        allow_mismatch=allow_mismatch,
        method=method,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        recall=recall,
        options=shared.method_options(options),
        audit=audit,
        workers=workers,
        scheduler=scheduler,
    )
    reports.identification(found)


def dedup(
    gallery: shared.GalleryPath,
    output: shared.RunPath,
    since: Annotated[
        Path | None, Option(help="An earlier run: search only what was enrolled after it.")
    ] = None,
    eyes: shared.Eyes = None,
    same_side: shared.SameSide = None,
    evasion: Annotated[
        bool, Option("--evasion", help="Search each eye upside down and mirrored too.")
    ] = False,
    parquet: shared.Parquet = False,
    overwrite: shared.Overwrite = False,
    resume: shared.Resume = False,
    method: shared.Method = None,
    backend: shared.Backend = None,
    max_shift: shared.MaxShift = None,
    score: shared.Score = None,
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
    recall: shared.Recall = None,
    options: shared.Set = None,
    audit: shared.Audit = None,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Find the people who are enrolled more than once."""
    result = gpuiris.dedup(
        gallery,
        output,
        since=since,
        eyes=eyes,
        same_side=same_side,
        evasion=evasion,
        parquet=parquet,
        overwrite=overwrite,
        resume=resume,
        method=method,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        recall=recall,
        options=shared.method_options(options),
        audit=audit,
        workers=workers,
        scheduler=scheduler,
    )
    reports.deduplication(result)


def recluster(
    gallery: shared.GalleryPath,
    run: Annotated[Path, Argument(help="A finished run of dedup.")],
    output: shared.RunPath,
    threshold: Annotated[float | None, Option(help="A stricter threshold than the run's.")] = None,
    marks: Annotated[
        list[Path] | None, Option(help="A table that the review page saved; may be repeated.")
    ] = None,
    eyes: shared.Eyes = None,
    same_side: shared.SameSide = None,
    parquet: shared.Parquet = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write a run's tables again, at a stricter threshold or by another rule, with no search."""
    result = gpuiris.recluster(
        gallery,
        run,
        output,
        threshold=threshold,
        marks=marks,
        eyes=eyes,
        same_side=same_side,
        parquet=parquet,
        overwrite=overwrite,
    )
    reports.deduplication(result)


def compare(
    items: Annotated[list[str], Argument(help="Two template files; or a gallery and two ids.")],
    run: Annotated[Path | None, Option(help="Judge two ids as this run of dedup did.")] = None,
    format: shared.Format = None,
    max_shift: shared.MaxShift = None,
    score: shared.Score = None,
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
    as_json: shared.Json = False,
) -> None:
    """Explain one pair: its score at each shift, and where the two agree."""
    if len(items) not in (2, 3):
        raise typer.BadParameter("Give two template files, or a gallery and two ids.")
    gallery = items[0] if len(items) == 3 else None
    pair = gpuiris.compare(
        items[-2],
        items[-1],
        gallery,
        run=run,
        format=format,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
    )
    (reports.as_json if as_json else reports.comparison)(pair)


def run(
    job: Annotated[Path, Argument(help="A TOML job file.")],
    var: Annotated[
        list[str] | None, Option(help="Fills ${NAME} in the file.", metavar="NAME=VALUE")
    ] = None,
) -> None:
    """Run the steps of a job file."""
    for command, result in run_steps(job, assignments(var or ())):
        if result is not None:
            BY_COMMAND[command](result)


def doctor() -> None:
    """Say which backends work, and why one does not."""
    for name, (works, detail) in gpuiris.doctor().items():
        print(f"{name}: {'works' if works else 'does not work'}: {detail}")
