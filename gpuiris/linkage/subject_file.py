"""All that a gallery, and a run, hold on one subject."""

import csv
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpuiris.core.errors import InputError
from gpuiris.core.records import EYE_NAMES, texts
from gpuiris.core.templates import Array
from gpuiris.formats.tables import unescaped
from gpuiris.gallery import Gallery
from gpuiris.gallery.journal import Entry
from gpuiris.linkage.marks import OPEN
from gpuiris.linkage.run_folder import RunFolder

RUN_FACTS = (
    *("time", "user", "version", "method", "settings", "method_settings", "threshold"),
    *("threshold_source", "expected_false_pairs", "decoys", "eyes", "same_side", "searched"),
)
WHOLE_NUMBERS = ("eyes_matched", "shift", "valid_bits", "matching_pairs", "cluster", "group")
FRACTIONS = ("score", "distance", "other_score")


def records_of(gallery: Gallery, numbers: Array) -> list[dict[str, Any]]:
    labels = gallery.labels(numbers)
    columns = (texts(labels.ids), texts(EYE_NAMES[labels.eyes]), gallery.valid_bits(numbers))
    return [
        {"id": record_id, "eye": eye, "valid_bits": int(valid_bits), "number": int(number)}
        for record_id, eye, valid_bits, number in zip(*columns, numbers, strict=True)
    ]


def _events(entry: Entry, ids: dict[int, str]) -> Iterator[str]:
    """What one change did to the records with these numbers."""
    for number, record_id in ids.items():
        if number in range(*entry.enrolled):
            yield f"enrolled {record_id}"
    for number, subject, eye in entry.relabelled:
        if number in ids:
            yield f"relabelled {ids[number]}, from subject {subject!r} and eye {eye!r}"
    for number in entry.removed:
        if number in ids:
            yield f"removed {ids[number]}"


def history_of(gallery: Gallery, numbers: Array) -> list[dict[str, Any]]:
    """The changes to these records, and to those of the subject that have been removed."""
    journal = gallery.journal()
    ids = dict(zip(numbers.tolist(), texts(gallery.ids(numbers)), strict=True))
    ids |= {gone: f"record number {gone}" for gone, heir in journal.heirs().items() if heir in ids}
    changes = ((entry, list(_events(entry, ids))) for entry in journal.entries)
    return [entry.described() | {"events": events} for entry, events in changes if events]


def marks_on(gallery: Gallery, subject: str) -> list[dict[str, Any]]:
    """Every mark that the gallery keeps, those that have been overruled included."""
    return [
        {
            "other": mark.b.name if mark.a.name == subject else mark.a.name,
            "mark": mark.mark,
            "reviewer": mark.reviewer,
            "time": mark.time
            or datetime.fromtimestamp(mark.received / 1e9, UTC).isoformat(timespec="seconds"),
            "note": mark.note,
        }
        for mark in gallery.marks()
        if subject in (mark.a.name, mark.b.name) and mark.mark != OPEN
    ]


def _value(column: str, cell: str) -> Any:
    if column in (*WHOLE_NUMBERS, *FRACTIONS):
        return (int if column in WHOLE_NUMBERS else float)(cell) if cell else None
    return cell == "true" if column == "swapped" else unescaped(cell)


def _rows_naming(path: Path, names: set[str], columns: tuple[str, ...]) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return [
            {column: _value(column, cell) for column, cell in row.items()}
            for row in csv.DictReader(stream)
            if any(unescaped(row.get(column, "")) in names for column in columns)
        ]


def found_by(run: RunFolder, gallery: Gallery, subject: str) -> dict[str, Any]:
    """The run's settings, and the rows of its tables that name the subject, now or formerly."""
    summary = run.read_summary()
    if summary is None:
        raise InputError(f"{run.path} is not the folder of a finished run.")
    names = {subject} | gallery.journal().former_names({subject})

    def rows(table: str) -> list[dict[str, Any]]:
        return _rows_naming(run.path / f"{table}.csv", names, ("subject", "subject_a", "subject_b"))

    decided, clusters = rows("subjects") or rows("decisions"), rows("clusters")
    return {
        "path": str(run.path),
        **{name: summary[name] for name in RUN_FACTS if name in summary},
        "decision": decided[0] if decided else None,
        "cluster": clusters[0]["cluster"] if clusters else None,
        **{table: rows(table) for table in ("duplicates", "doubtful", "conflicts", "status")},
    }
