"""All that a gallery, and a run, hold on one subject."""

import csv
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.erasure import ERASED
from gpuiris.core.errors import InputError
from gpuiris.core.records import EYE_NAMES, texts
from gpuiris.core.templates import Array
from gpuiris.formats.tables import unescaped
from gpuiris.gallery import Gallery
from gpuiris.gallery.journal import Entry
from gpuiris.gallery.numbering import HELD, Numbered
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.linkage.admission.settling import casefile_of, judging_setup
from gpuiris.linkage.marks.people import locate
from gpuiris.linkage.results.folder import RunFolder

RUN_FACTS = (
    *("time", "user", "version", "method", "settings", "method_settings", "threshold"),
    *("threshold_source", "expected_false_pairs", "decoys", "eyes", "same_side", "searched"),
)
WHOLE_NUMBERS = ("eyes_matched", "shift", "valid_bits", "matching_pairs", "cluster", "group")
FRACTIONS = ("score", "distance", "other_score")


def records_of(records: Numbered, numbers: Array) -> list[dict[str, Any]]:
    labels = records.labels(numbers)
    columns = (texts(labels.ids), texts(EYE_NAMES[labels.eyes]), records.valid_bits(numbers))
    return [
        {"id": record_id, "eye": eye, "valid_bits": int(valid_bits), "number": int(number % HELD)}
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
    removed = [gone for gone, heir in journal.heirs().items() if heir in ids and gone < HELD]
    ids |= {gone: f"record number {gone}" for gone in removed}
    changes = ((entry, list(_events(entry, ids))) for entry in journal.entries)
    return [entry.described() | {"events": events} for entry, events in changes if events]


def marks_on(register: Register, numbers: Array, subject: str) -> list[dict[str, Any]]:
    """Every mark on the people with these records, those that have been overruled included."""
    ends, _ = locate(register.marks, register)
    marked = np.array([[mark.a.name, mark.b.name] for mark in register.marks], object).T
    own = np.where(ends >= 0, np.isin(ends, numbers), marked.reshape(ends.shape) == subject)
    described = []
    for index in np.flatnonzero(own.any(axis=0)).tolist():
        mark, side = register.marks[index], int(own[0, index])
        other = _name(register, ends[side, index]) or marked[side, index]
        time = mark.time or _iso(mark.received / 1e9)
        facts = {"mark": mark.mark, "reviewer": mark.reviewer, "time": time, "note": mark.note}
        described.append({"other": other} | facts)
    return described


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _name(register: Register, number: int) -> str:
    """Of a record's subject, or its heir's; empty if it has none."""
    living = register.living(np.array([number]))
    return "".join(texts(register.records.labels(living[living >= 0]).names))


def _rulings(register: Register, application: int) -> list[dict[str, Any]]:
    entries = {entry.generation: entry for entry in register.journal.entries}
    own = register.rulings[register.rulings.application == application]
    return [
        {name: getattr(entries.get(generation), name, "") for name in ("time", "user", "command")}
        | {
            "decision": decision.decode(),
            "candidate": "" if candidate < 0 else _name(register, candidate) or ERASED,
            "score": None if np.isnan(score) else score,
            "reason": reason.decode(),
        }
        for _, generation, decision, candidate, score, reason in zip(
            *(column.tolist() for column in own.columns().values()), strict=True
        )
    ]


def applications_of(register: Register, numbers: Array) -> tuple[list[Any], list[Any]]:
    """The applications of the people with these records; and those of others who matched them."""
    standing = register.standing(np.arange(len(register.applications)))
    own = np.isin(standing, register.application_of(numbers)) & (standing > 0)
    ends = np.array(
        [register.living(register.matches.probe), register.living(register.matches.gallery)]
    )
    partners = ends[::-1][np.isin(ends, numbers)]
    named = register.rulings.application[
        np.isin(register.living(register.rulings.candidate), numbers)
    ]
    others = np.union1d(register.application_of(partners[partners >= 0]), named)
    others = np.intersect1d(others[~own[others]], register.rulings.application)
    _, with_records = register.records_of(
        np.unique(standing[np.union1d(np.flatnonzero(own), others)])
    )
    if not len(with_records):
        return [], []
    casefile = casefile_of(register, judging_setup(register), with_records)

    def described(applications: Array) -> list[dict[str, Any]]:
        applications = applications[np.isin(standing[applications], with_records)]
        decisions = casefile.decisions_of(casefile.subjects_of(standing[applications]))
        return [
            {
                "application": number,
                "state": State(register.applications.state[number]).name.lower(),
            }
            | {"applied": _iso(register.applications.time[number])}
            | row
            | {"score": None if np.isnan(row["score"]) else row["score"]}
            | {"history": _rulings(register, number)}
            for number, row in zip(applications.tolist(), decisions, strict=True)
        ]

    return described(np.flatnonzero(own)), described(others)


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

    decided, clusters = rows("subjects") or rows("decisions") or rows("cases"), rows("clusters")
    return {
        "path": str(run.path),
        **{name: summary[name] for name in RUN_FACTS if name in summary},
        "decision": decided[0] if decided else None,
        "cluster": clusters[0]["cluster"] if clusters else None,
        **{table: rows(table) for table in ("duplicates", "doubtful", "conflicts", "status")},
    }
