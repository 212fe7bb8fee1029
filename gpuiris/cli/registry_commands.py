"""The commands of a registry's daily work: applicants, marks, corrections and audits."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import gpuiris
from gpuiris.cli import options as shared
from gpuiris.cli import registry_reports, reports

NOT_VERIFIED = 3  # the exit status; 1 is an error, and 2 a wrong command line

Subject = Annotated[str, Argument(help="A subject's name.")]


def admit(
    gallery: shared.GalleryPath,
    inputs: shared.Inputs,
    output: shared.RunPath,
    labels: shared.Labels = None,
    eyes: shared.Eyes = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Decide, but enrol nobody.")] = False,
    overwrite: shared.Overwrite = False,
    allow_erased: shared.AllowErased = False,
    format: shared.Format = None,
    id_from: shared.IdFrom = "stem",
    encoder: shared.Encoder = None,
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
    """Decide on each applicant, and enrol the new ones. It is safe to repeat."""
    result = gpuiris.admit(
        gallery,
        *inputs,
        output=output,
        labels=labels,
        eyes=eyes,
        dry_run=dry_run,
        overwrite=overwrite,
        allow_erased=allow_erased,
        format=format,
        id_from=id_from,
        encoder=encoder,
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
    registry_reports.admission(result)
    print(f"See {output / 'decisions.csv'} and {output / 'review.html'}.")


def cases(
    gallery: shared.GalleryPath, output: shared.RunPath, overwrite: shared.Overwrite = False
) -> None:
    """List every open application, of any night, with pages to review them on."""
    registry_reports.cases(gpuiris.cases(gallery, output, overwrite=overwrite))
    print(f"See {output / 'cases.csv'} and {output / 'review.html'}.")


def decide(
    gallery: shared.GalleryPath,
    marks: Annotated[
        list[Path] | None, Argument(help="Tables that the review pages saved.")
    ] = None,
) -> None:
    """Store reviewers' marks in the gallery, and enrol the applicants whom they clear."""
    registry_reports.decided(gpuiris.decide(gallery, *marks or ()))


def verify(
    gallery: shared.GalleryPath,
    subject: Subject,
    inputs: shared.Inputs,
    format: shared.Format = None,
    id_from: shared.IdFrom = "stem",
    encoder: shared.Encoder = None,
    allow_mismatch: shared.AllowMismatch = False,
    backend: shared.Backend = None,
    max_shift: shared.MaxShift = None,
    score: shared.Score = None,
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
) -> None:
    """Check that captures are of one enrolled person. The exit status is 0 only on a match."""
    result = gpuiris.verify(
        gallery,
        subject,
        *inputs,
        format=format,
        id_from=id_from,
        encoder=encoder,
        allow_mismatch=allow_mismatch,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
    )
    registry_reports.verification(result)
    if not result:
        raise typer.Exit(NOT_VERIFIED)


def relabel(
    gallery: shared.GalleryPath,
    table: Annotated[Path, Argument(help="A CSV table of id, and a new subject or eye.")],
) -> None:
    """Correct records' subjects and eyes, all or nothing."""
    registry_reports.relabelled(gpuiris.relabel(gallery, table))


def show(
    gallery: shared.GalleryPath,
    subject: Subject,
    run: Annotated[Path | None, Option(help="The folder of a dedup or an admit.")] = None,
    as_json: shared.Json = False,
) -> None:
    """A subject's records, applications, history and marks, and why a run flagged them."""
    report = reports.as_json if as_json else registry_reports.subject
    report(gpuiris.show(gallery, subject, run=run))


def log(gallery: shared.GalleryPath, as_json: shared.Json = False) -> None:
    """List every change to a gallery, with its time, user, inputs and counts."""
    (reports.as_json if as_json else registry_reports.journal)(gpuiris.log(gallery))
