"""Takes erased people and records out of results that were written earlier."""

import csv
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.extras import require
from gpuiris.core.progress import log
from gpuiris.core.records import Labels, as_text, texts
from gpuiris.core.scores import Hits
from gpuiris.formats.sheets import read_sheet
from gpuiris.formats.tables import (
    Table,
    status_path,
    table_suffix,
    table_writer,
    unescaped,
)
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import marks_without
from gpuiris.gallery.register import Register
from gpuiris.gallery.stored_file import StoredFile
from gpuiris.linkage.admission.results import write_admission
from gpuiris.linkage.admission.settling import casefile_of, judging_setup
from gpuiris.linkage.dedup.deduplication import Deduplication
from gpuiris.linkage.dedup.run import current_rule, rule_record
from gpuiris.linkage.dedup.run_leads import leads_of_run
from gpuiris.linkage.results.erased import LABEL_COLUMNS, Erased
from gpuiris.linkage.results.folder import TABLES, RunFolder, command_of
from gpuiris.search.checkpoint import ADMISSION, Checkpoint
from gpuiris.search.coverage import touching
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup

MARK_COLUMNS = ("subject_a", "subject_b", "mark")


def claim_for_scrubbing(path: Path, gallery: Gallery) -> AbstractContextManager[None]:
    """Check that `path` is a result that can be scrubbed, and return the lock to hold on it."""
    if path.is_file() and status_path(path).is_file():
        table_writer(table_suffix(path))
        return nullcontext()
    checkpoint = Checkpoint.load(RunFolder(path).state) if path.is_dir() else None
    if checkpoint is None:
        raise InputError(
            f"{path} is not a run's folder, or the hits of `identify`. Nothing was removed."
        )
    if "stamp" in checkpoint.record:
        gallery.as_of(tuple(checkpoint.record["stamp"]))  # refuses another gallery's run
    return RunFolder(path).claimed(TABLES[command_of(checkpoint.record)], may_replace=True)


def _read_table(path: Path) -> Table:
    """One of our own tables. Every column of a CSV file comes as text."""
    text = np.dtypes.StringDType()
    if table_suffix(path) == ".parquet":
        stored = require("pyarrow.parquet", "parquet").read_table(path)
        columns = {name: stored[name].to_numpy() for name in stored.column_names}
        is_text = {name for name, column in columns.items() if column.dtype == object}
        return Table(**columns | {name: columns[name].astype(text) for name in is_text})
    with path.open(encoding="utf-8-sig", newline="") as stream:
        header, *rows = csv.reader(stream)
    cells = np.array(rows, object).reshape(len(rows), len(header)).T
    # Labels are escaped again when they are written. Numbers, such as -3, must stay as they are.
    return Table(
        **{
            name: np.array([*map(unescaped, column)], text) if name in LABEL_COLUMNS else column
            for name, column in zip(header, cells, strict=True)
        }
    )


def _scrub_hits(path: Path, erased: Erased) -> None:
    status = _read_table(status_path(path))
    if "subject" in status.columns:
        erased = erased.with_records_in(status)
    for file, table in ((path, _read_table(path)), (status_path(path), status)):
        table_writer(table_suffix(file))(file, [erased.taken_from(table)])


def _redacted(summary: dict[str, Any], erased: Erased) -> dict[str, Any]:
    redact = erased.redactor.redact
    scrubbed = summary | {"inputs": erased.redactor.redact_all(summary.get("inputs", ()))}
    for name in summary.keys() & {"skipped", "ignored"}:
        scrubbed[name] = [[redact(text) for text in row] for row in summary[name]]
    return scrubbed


def _scrub_admission(
    folder: RunFolder, record: Mapping[str, Any], gallery: Gallery, erased: Erased
) -> Erased:
    """The tables record one night's decisions, and only lose rows. The pages are derived again."""
    shutil.rmtree(folder.scratch, ignore_errors=True)
    summary, path = folder.read_summary(), folder.state / ADMISSION
    if summary is None:  # it was killed, and repeating it writes everything again
        folder.withdraw_results()
        path.unlink(missing_ok=True)
        return erased
    register, stored = Register.latest(gallery), StoredFile(path, "Repeat `admit`.").open()
    tables = {name: _read_table(folder.path / f"{name}.csv") for name in folder.held_tables() or ()}
    applications, given = np.empty(0, np.int64), []
    if "token" in record and not summary.get("dry_run"):
        numbers, ids, names = (stored.read(name) for name in ("numbers", "ids", "names"))
        gone = np.isin(numbers, list(register.journal.erased_people()))
        gone |= erased.is_subject(as_text(names))
        erased = Erased(erased.ids | {*texts(ids[gone])}, erased.subjects | {*texts(names[gone])})
        gone |= np.isin(as_text(ids), list(erased.ids))
        given = [(numbers[~gone], Labels(ids[~gone], names[~gone], np.zeros((~gone).sum(), "u1")))]
        standing = np.unique(register.standing(stored.read("applications")))
        applications = np.unique(register.records_of(standing)[1])
    if "status" in tables:
        erased = erased.with_records_in(tables["status"])
    tables = {name: erased.taken_from(table) for name, table in tables.items()}
    casefile = casefile_of(register, judging_setup(register), applications)
    record, summary = {"token": ""} | dict(record), _redacted(summary, erased)
    write_admission(folder, casefile, applications, tables, summary, record, given)
    return erased


def _scrub_run(folder: RunFolder, gallery: Gallery, erased: Erased) -> None:
    """The tables are derived again, so that clusters and decisions hold without the person."""
    checkpoint, summary = folder.checkpoint(gallery), folder.read_summary()
    assert checkpoint is not None
    parquet = (folder.path / "pairs.parquet").exists()
    setup = Setup.restore(gallery, checkpoint.record, Settings())
    removed = setup.gallery.removed()
    rule = current_rule(checkpoint.record, gallery)
    marks = marks_without(
        rule.marks, (), gallery.journal().heirs(), erased.subjects, erased.redactor
    )
    rule = replace(rule, marks=tuple(marks))
    checkpoint.set_uncovered(np.union1d(checkpoint.uncovered, removed))
    checkpoint.set_record({**checkpoint.record, **rule_record(rule, gallery)})

    def without_removed(_: range, hits: Hits) -> Hits | None:
        stale = touching(hits, removed)
        return hits[~stale] if stale.any() else None

    checkpoint.revise(without_removed)
    # A run that is unfinished, or lacks records that have come back, has no true tables to write.
    if summary is None or len(checkpoint.uncovered) > len(removed):
        folder.withdraw_results()
        log.warning(f"{folder.path} has no tables until it is finished with --resume.")
        return
    summary = {"time": "", "user": ""} | _redacted(summary, erased)
    Deduplication(leads_of_run(setup, checkpoint.record), checkpoint, summary, folder.path).write(
        folder, parquet
    )


def _saved_marks(folder: Path) -> Iterator[tuple[Path, Table]]:
    """The tables of marks that reviewers have saved in a run's folder."""
    ours = RunFolder(folder).held_tables() or ()
    for path in folder.rglob("*.csv"):
        if path.parent == folder and path.stem in ours:
            continue
        try:
            rows = [row for _, row in read_sheet(path, MARK_COLUMNS)]
        except InputError:
            continue
        if rows:
            text = np.dtypes.StringDType()
            names = filter(None, rows[0])
            yield (
                path,
                Table(**{name: np.array([row[name] for row in rows], text) for name in names}),
            )


def scrub_result(path: Path, gallery: Gallery, erased: Erased) -> None:
    """The records have been removed from `gallery`, and `path` has been claimed."""
    if path.is_file():
        _scrub_hits(path, erased)
        return
    folder = RunFolder(path)
    checkpoint = Checkpoint.load(folder.state)
    if checkpoint and "admission" in checkpoint.record:
        erased = _scrub_admission(folder, checkpoint.record, gallery, erased)
    else:
        _scrub_run(folder, gallery, erased)
    for sheet, table in _saved_marks(path):
        kept = ~erased.in_rows(table)
        columns = {name: column[kept] for name, column in table.columns.items()}
        notes = columns.get("note", np.empty(0, "U1")).tolist()
        redacted = erased.redactor.redact_all(notes)
        if redacted != notes:
            columns["note"] = np.array(redacted)
        if redacted != notes or not kept.all():
            table_writer(".csv")(sheet, [Table(**columns)])
