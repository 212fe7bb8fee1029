"""Reads the marks and the coverage of runs in formats 1 and 2."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.records import texts
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import DIFFERENT, SAME
from gpuiris.gallery.named_marks import read_named_marks
from gpuiris.gallery.register import Register
from gpuiris.search.checkpoint import Checkpoint


def _of_format_1(stored: list[Any], register: Register) -> list[dict[str, Any]]:
    """Format 1 kept two enrolment numbers, and whether they are of the same person."""

    def named(number: int) -> tuple[str, bool, int]:
        living = register.living(np.array([number]))
        labels = register.gallery.labels(living.clip(0))
        return labels.names[0].decode(), not labels.subjects[0], int(living[0])

    return [
        {"a": named(a), "b": named(b), "mark": SAME if same else DIFFERENT, "received": order}
        for order, (a, b, same) in enumerate(stored)
    ]


def _of_format_2(stored: list[Any], register: Register, generation: int) -> list[dict[str, Any]]:
    """With the subjects' present names."""
    renames = [e.renamed for e in register.journal.entries if e.generation > generation]

    def renamed(name: str, by_id: bool, number: int) -> tuple[str, bool, int]:
        for new_names in () if by_id else renames:
            name = new_names.get(name, name)
        return name, by_id, number

    return [mark | {side: renamed(*mark[side]) for side in "ab"} for mark in stored]


def _unlisted(status: Path, summary: dict[str, Any] | None, gallery: Gallery) -> Array:
    """The records that are missing from `status.csv`. Format 1 has no other note of them."""
    if not status.exists() or (summary and summary["counts"]["templates"] == gallery.end):
        return gallery.removed()
    with status.open(encoding="utf-8-sig", newline="") as stream:
        listed = {row[0].lstrip("'") for row in csv.reader(stream) if row}
    ids = texts(gallery.labels().ids)
    return np.flatnonzero([not name or name.lstrip("'") not in listed for name in ids])


def bring_up_to_date(
    checkpoint: Checkpoint, gallery: Gallery, folder: Path, summary: dict[str, Any] | None
) -> None:
    """In memory. `folder` and `summary` are the run's."""
    record, register = checkpoint.record, Register.latest(gallery)
    covered = gallery.as_of(tuple(record["stamp"]))
    if checkpoint.format == 1:
        named = _of_format_1(record["rule"]["marks"], register)
        unlisted = _unlisted(folder / "status.csv", summary, covered)
        checkpoint.uncovered = np.union1d(checkpoint.uncovered, unlisted)
    else:
        named = _of_format_2(record["rule"]["marks"], register, record["generation"])
    gone = register.journal.erased_people() | {-1}
    named = [mark for mark in named if gone.isdisjoint(mark[side][2] for side in "ab")]
    marks = [mark.to_json() for mark in read_named_marks(named, register.gallery).marks]
    generation = record.get("generation", 0)
    rule = record["rule"] | {"marks": marks, "evasion": False}
    checkpoint.record = {**record, "rule": rule, "generation": generation}
