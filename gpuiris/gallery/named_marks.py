"""Reads the marks of format 2, which knew people by name.

Each end of such a mark is a name, whether that is the id of a record with no subject, and the
number of one of the person's records, or -1 for an applicant. An `open` mark only kept the names
of a pair that awaited a reviewer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gpuiris.core.records import Labels, Records, as_labels, texts
from gpuiris.core.scores import Hits
from gpuiris.core.templates import index_in_run
from gpuiris.gallery.marks import MARKED_RECORDS, RESET, UNDO, Mark, MarkedSubject
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register_tables import DIGEST, Matches

if TYPE_CHECKING:
    from gpuiris.gallery.reader import Gallery
    from gpuiris.gallery.register import Register

Name: TypeAlias = tuple[str, bool]  # and whether it is an id

NOT_KEPT = b"release 0.2.0 kept no captures of this applicant"
KEPT_OPEN_PAIRS = 12  # of each applicant


@dataclass(frozen=True)
class NamedMarks:
    """The applicants in `awaiting` have the numbers from `HELD` on. `open_pairs` has a number for
    each of the two people in each `open` mark."""

    marks: list[Mark]
    awaiting: list[Name]
    open_pairs: list[tuple[int, int]]

    def enter_awaiting(self, register: Register) -> None:
        """Give each of those applicants an application with one blank capture, and a match of no
        bits with each of their first candidates. The register must be empty."""
        if not (count := len(self.awaiting)):
            return
        entries = register.journal.entries
        latest = ([entry for entry in entries if entry.admission] or entries)[-1]
        ids = as_labels(name for name, _ in self.awaiting)
        subjects = as_labels("" if by_id else name for name, by_id in self.awaiting)
        blank = Records.blank(count, register.gallery.geometry)
        records = Records(blank.templates, Labels(ids, subjects, blank.labels.eyes))
        time = int(datetime.fromisoformat(latest.time).timestamp())
        applications = register.add(records, np.arange(count), np.zeros(count, DIGEST), time)
        register.set_faults(HELD + np.arange(count), np.full(count, NOT_KEPT))

        earlier, later = np.sort(np.array(self.open_pairs, np.int64).reshape(-1, 2)).T
        hits = Hits.of(later, earlier, *np.zeros((3, len(later)), np.int32))
        hits = hits[np.lexsort((earlier, later))]
        hits = hits[(hits.probe >= HELD) & (index_in_run(hits.probe) < KEPT_OPEN_PAIRS)]
        register.matches = Matches.of(hits, np.zeros(len(hits)))

        if latest.admission:
            threshold, settings = latest.admission["threshold"], dict(latest.admission["scoring"])
            if threshold["fpir"]:
                settings["fpir"] = threshold["fpir"]
            else:
                settings["threshold"] = threshold["value"]
            register.note_search(applications, settings, "either", threshold, mirror=None)


def _numbers_by_name(gallery: Gallery, names: Iterable[Name]) -> dict[Name, list[int]]:
    found: dict[Name, list[int]] = defaultdict(list)
    for column, by_id in (("subjects", False), ("ids", True)):
        numbers = gallery.find(column, as_labels(name for name, kind in names if kind == by_id))
        labels = texts(getattr(gallery.labels(numbers), column))
        for name, number in zip(labels, numbers.tolist(), strict=True):
            found[name, by_id].append(number)
    return found


def read_named_marks(stored: Sequence[dict[str, Any]], gallery: Gallery) -> NamedMarks:
    """`stored` must give each subject's present name."""
    ends = [mark[side] for mark in stored for side in "ab"]
    enrolled = _numbers_by_name(gallery, {(name, by_id) for name, by_id, _ in ends})
    awaiting: dict[Name, int] = {}

    def subject(name: str, by_id: bool, number: int) -> MarkedSubject:
        if (name, by_id) not in enrolled and number < 0:
            number = awaiting.setdefault((name, by_id), HELD + len(awaiting))
        numbers = enrolled.get((name, by_id), [number])[:MARKED_RECORDS]
        return MarkedSubject(tuple(numbers), "" if by_id else name)

    marks, open_pairs = [], []
    for position, mark in enumerate(stored):
        a, b = subject(*mark["a"]), subject(*mark["b"])
        numbered: dict[str, Any] = mark | {"a": a, "b": b, "table": position}
        if mark["mark"] == UNDO:  # it withdrew all the marks before it, and none beside it
            numbered |= {"mark": RESET, "table": -1}
        if mark["mark"] == "open":
            open_pairs.append((a.numbers[0], b.numbers[0]))
        else:
            marks.append(Mark(**numbered))
    return NamedMarks(marks, list(awaiting), open_pairs)
