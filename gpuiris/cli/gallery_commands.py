"""The commands that change or describe a gallery."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import gpuiris
from gpuiris.cli import options as shared
from gpuiris.cli import reports
from gpuiris.methods import METHODS


def enroll(
    gallery: shared.GalleryPath,
    inputs: shared.Inputs,
    format: shared.Format = None,
    id_from: shared.IdFrom = "stem",
    labels: shared.Labels = None,
    encoder: shared.Encoder = None,
    skip_bad: shared.SkipBad = False,
    allow_mismatch: shared.AllowMismatch = False,
    min_valid: Annotated[
        float, Option(help="List and leave out records with no larger share of valid bits.")
    ] = 0.0,
    replace: Annotated[
        bool, Option("--replace", help="Put each record in place of the one that has its id.")
    ] = False,
    prefix: Annotated[str, Option(help="Text to put in front of every id and subject.")] = "",
    same_subjects: Annotated[
        bool,
        Option(
            "--same-subjects", help="Subjects of one name are one person, whatever their eyes show."
        ),
    ] = False,
    allow_erased: shared.AllowErased = False,
) -> None:
    """Create a gallery or append to it, all or nothing."""
    enrolment = gpuiris.enroll(
        gallery,
        *inputs,
        format=format,
        id_from=id_from,
        labels=labels,
        encoder=encoder,
        skip_bad=skip_bad,
        allow_mismatch=allow_mismatch,
        min_valid=min_valid,
        replace=replace,
        prefix=prefix,
        same_subjects=same_subjects,
        allow_erased=allow_erased,
    )
    reports.enrolment(enrolment)


def remove(
    gallery: shared.GalleryPath,
    ids: Annotated[list[str] | None, Argument(help="The records' ids.")] = None,
    subject: Annotated[
        list[str] | None, Option(help="Erase this person whole, marks and all; may be repeated.")
    ] = None,
    application: Annotated[
        list[int] | None, Option(help="Erase this held application; may be repeated.")
    ] = None,
    held_before: Annotated[
        str | None, Option(metavar="DATE", help="Erase the held applications that are older.")
    ] = None,
    scrub: Annotated[
        list[Path] | None, Option(help="Erase them from this result too; may be repeated.")
    ] = None,
    scrub_all: Annotated[
        bool, Option("--scrub-all", help="Erase them from every result made from the gallery.")
    ] = False,
) -> None:
    """Erase records or people from a gallery and its indexes, all or nothing."""
    if not (ids or subject or application or held_before or scrub or scrub_all):
        raise typer.BadParameter("Give records' ids, --subject, --application or --held-before.")
    removed = gpuiris.remove(
        gallery,
        ids or (),
        subject=subject or (),
        application=application or (),
        held_before=held_before,
        scrub=scrub or (),
        scrub_all=scrub_all,
    )
    reports.removal(removed)


def export(
    gallery: shared.GalleryPath, output: shared.Archive, overwrite: shared.Overwrite = False
) -> None:
    """Write a gallery's templates and labels to a plain .npz file."""
    print(f"Wrote {gpuiris.export(gallery, output, overwrite):,} templates to {output}.")


def info(
    gallery: shared.GalleryPath,
    verify: Annotated[bool, Option("--verify", help="Check every checksum.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Describe a gallery."""
    (reports.as_json if as_json else reports.fields)(gpuiris.info(gallery, verify))


def index(
    gallery: shared.GalleryPath,
    method: Annotated[
        str, Option(help=", ".join(name for name in METHODS if METHODS[name].indexed))
    ] = "cascade",
    backend: shared.Backend = None,
    max_shift: shared.MaxShift = None,
    score: shared.Score = None,
    threshold: shared.Threshold = None,
    fpir: shared.Fpir = None,
    recall: shared.Recall = None,
    options: shared.Set = None,
) -> None:
    """Build or rebuild a method's index. Its --set and --recall become the gallery's defaults."""
    fitted = gpuiris.index(
        gallery,
        method=method,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        recall=recall,
        options=shared.method_options(options),
    )
    reports.fields(fitted)


def repair(
    gallery: shared.GalleryPath,
    drop_missing: Annotated[
        bool, Option("--drop-missing", help="Give up what no file can supply, and save the rest.")
    ] = False,
) -> None:
    """Check a gallery, and rebuild what is damaged or out of date. No removed record comes back."""
    reports.repair(gpuiris.repair(gallery, drop_missing=drop_missing))
