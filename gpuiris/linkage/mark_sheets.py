"""Reads the tables of marks that the review page saves, or that a reviewer types."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import among, as_labels
from gpuiris.core.templates import Array
from gpuiris.formats.sheets import read_sheet
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import Mark, MarkedSubject
from gpuiris.linkage.marks import MARKS, UNDO


@dataclass(frozen=True)
class SheetMarks:
    """`skipped` has a note for each row whose subject is no longer in the gallery."""

    marks: list[Mark]
    skipped: list[str]


@dataclass(frozen=True)
class _Record:
    id: str
    subject: MarkedSubject


def _records_named(
    gallery: Gallery, names: Iterable[str], spelling: Callable[[Array], Array]
) -> dict[str, list[_Record]]:
    """The records of the subjects that have one of `names`, when both are put in `spelling`."""
    wanted = np.unique(spelling(as_labels(names)))
    found: dict[str, list[_Record]] = {}
    for segment in gallery.segments() if len(wanted) else ():
        labels = segment.labels()
        spelled = spelling(labels.names)
        for row in np.flatnonzero(among(spelled, wanted) & (labels.ids != b"")).tolist():
            record_id, name = labels.ids[row].decode(), labels.subjects[row].decode()
            subject = MarkedSubject(name or record_id, not name, segment.first + row)
            found.setdefault(spelled[row].decode(), []).append(_Record(record_id, subject))
    return found


def _without_zeros(names: Array) -> Array:
    """Names as they are after a spreadsheet has taken them for numbers."""
    stripped: Array = np.strings.strip(names)
    return np.strings.lstrip(stripped, b"0")


class _Lookup:
    def __init__(self, gallery: Gallery, names: set[str]) -> None:
        self._exact = _records_named(gallery, names, np.strings.strip)
        for mark in gallery.marks():  # applicants, and subjects that wait to be recaptured
            for subject in (mark.a, mark.b):
                self._exact.setdefault(subject.name.strip(), [_Record("", subject)])
        self._near = _records_named(gallery, names - self._exact.keys(), _without_zeros)
        # Nothing says who has been removed. But where nobody has, an unknown name is a mistake.
        entries = gallery.journal().entries
        changed = any(entry.relabelled or entry.erasure for entry in entries)
        self._any_gone = changed or len(gallery) < gallery.end

    def subject(self, row: dict[str, str], side: str, where: str) -> MarkedSubject | None:
        """None for a subject that has been removed. `id_a` or `id_b` settles an ambiguous name."""
        name, record_id = row[f"subject_{side}"], row.get(f"id_{side}", "")
        records = self._exact.get(name, [])
        if not records:
            if near := self._near.get(name.lstrip("0")):
                raise InputError(
                    f"{where}: the subject {name!r} is not in the gallery, but "
                    f"{near[0].subject.name!r} is. Keep names as text, with their zeros."
                )
            if not self._any_gone:
                raise InputError(f"{where}: the subject {name!r} is not in the gallery.")
            return None
        records = [record for record in records if record.id.strip() == record_id] or records
        if len({(record.subject.name, record.subject.by_id) for record in records}) > 1:
            raise InputError(f"{where}: the subject {name!r} is ambiguous. Give id_{side}.")
        return records[0].subject


def read_marks(paths: Sequence[PathLike], gallery: Gallery) -> SheetMarks:
    """Within one file, a reviewer's last row on a pair counts, and so does an `undo` before it."""
    rows = [
        (number, f"{path}, line {line}", row)
        for number, path in enumerate(paths)
        for line, row in read_sheet(Path(path), ("subject_a", "subject_b", "mark"))
        if row["mark"]
    ]
    lookup = _Lookup(gallery, {row[f"subject_{side}"] for *_, row in rows for side in "ab"})
    received = time.time_ns()
    marks: dict[tuple[int, str, frozenset[tuple[str, bool]], bool], Mark] = {}
    skipped = []
    for file_number, where, row in rows:
        value, reviewer = row["mark"].lower(), row.get("reviewer", "")
        value = UNDO if value == "reset" else value
        if value not in MARKS:
            raise InputError(f"{where}: a mark is one of {', '.join(MARKS)}; not {row['mark']!r}.")
        a, b = (lookup.subject(row, side, where) for side in "ab")
        if a is None or b is None:
            name = row["subject_a" if a is None else "subject_b"]
            skipped.append(f"{where}: the subject {name!r} is no longer in the gallery.")
        elif (a.name, a.by_id) == (b.name, b.by_id):
            skipped.append(f"{where}: both subjects are {a.name!r}.")
        else:
            mark = Mark(a, b, value, reviewer, row.get("time", ""), row.get("note", ""), received)
            marks.pop((file_number, reviewer, mark.pair, False), None)
            marks[file_number, reviewer, mark.pair, value == UNDO] = mark
    return SheetMarks(list(marks.values()), skipped)
