"""What reviewers' marks come to, for each pair of subjects."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from gpuiris.core.records import as_labels, texts
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import Mark, MarkedSubject, marks_renamed
from gpuiris.linkage.review.content import history_text
from gpuiris.linkage.subjects import Subjects

SAME, DIFFERENT, UNSURE, UNDO = MARKS = ("same", "different", "unsure", "undo")
DISPUTED = "disputed"
# `admit` stores this for an applicant that it holds back, so that `decide` knows the name.
OPEN = "open"


def _moment(mark: Mark) -> tuple[float, int]:
    """Marks count in the order of their times. One with no time dates from when it was received."""
    received = mark.received / 1e9
    try:
        return min(datetime.fromisoformat(mark.time).timestamp(), received), mark.received
    except (ValueError, OverflowError):  # there is none, or a spreadsheet has rewritten it
        return received, mark.received


def standing(marks: Sequence[Mark]) -> list[Mark]:
    """Of the marks on one pair, each reviewer's latest, unless an `undo` has come since.

    Two files that are given together, with neither reviewers nor times, both stand.
    """
    marks = [mark for mark in marks if mark.mark != OPEN]
    undone = max((_moment(mark) for mark in marks if mark.mark == UNDO), default=(-math.inf, 0))
    latest: dict[str, tuple[float, int]] = {}
    for mark in marks:
        latest[mark.reviewer] = max(_moment(mark), latest.get(mark.reviewer, undone))
    return [
        mark
        for mark in marks
        if mark.mark != UNDO and _moment(mark) == latest[mark.reviewer] >= undone
    ]


@dataclass(frozen=True)
class Verdict:
    """`mark` is same, different, unsure or disputed. `marks` are those that it rests on."""

    mark: str
    marks: tuple[Mark, ...]

    @classmethod
    def of(cls, marks: Sequence[Mark]) -> "Verdict | None":
        """A reviewer who is unsure does not dispute one who has decided."""
        counted = standing(marks)
        decided = {mark.mark for mark in counted} - {UNSURE}
        if not counted:
            return None
        value = DISPUTED if len(decided) > 1 else min(decided, default=UNSURE)
        return cls(value, tuple(counted))

    @property
    def reviewers(self) -> str:
        return "; ".join(sorted({mark.reviewer for mark in self.marks} - {""}))

    @property
    def history(self) -> str:
        marks = sorted(self.marks, key=_moment)
        return history_text((mark.reviewer, mark.mark, _moment(mark)[0]) for mark in marks)

    @property
    def notes(self) -> str:
        return "; ".join(
            f"{mark.reviewer or 'A reviewer'}: {mark.mark}"
            + (f" ({mark.note})" if mark.note else "")
            for mark in self.marks
            if mark.note or self.mark == DISPUTED
        )


def locate(gallery: Gallery, marks: Iterable[Mark]) -> dict[tuple[str, bool], int]:
    """A record's number for each (name, by_id) in the marks that is in the gallery."""
    marked = {name for mark in marks for name in mark.pair}
    located: dict[tuple[str, bool], int] = {}
    for column, by_id in (("subjects", False), ("ids", True)):
        numbers = gallery.find(column, as_labels(name for name, kind in marked if kind == by_id))
        names = texts(getattr(gallery.labels(numbers), column))
        for name, number in zip(names, numbers.tolist(), strict=True):
            located.setdefault((name, by_id), number)
    return located


class Verdicts:
    """The verdicts on pairs of subjects. `subject_of` gives a number to each (name, by_id)."""

    def __init__(self, marks: Sequence[Mark], subject_of: Mapping[tuple[str, bool], int]) -> None:
        by_pair: dict[tuple[int, int], list[Mark]] = defaultdict(list)
        for mark in marks:
            ends = sorted({subject_of[name] for name in mark.pair if name in subject_of})
            if len(ends) == 2:
                by_pair[ends[0], ends[1]].append(mark)
        self.by_pair = {
            pair: verdict for pair in sorted(by_pair) if (verdict := Verdict.of(by_pair[pair]))
        }
        self._keys = np.append(pair_keys(*self.pairs()), np.uint64(np.iinfo(np.uint64).max))
        verdicts = self.by_pair.values()
        text = np.dtypes.StringDType()
        self._columns = {
            "mark": np.array([*(verdict.mark for verdict in verdicts), ""], "U9"),
            "reviewer": np.array([*(verdict.reviewers for verdict in verdicts), ""], text),
            "note": np.array([*(verdict.notes for verdict in verdicts), ""], text),
            "history": np.array([*(verdict.history for verdict in verdicts), ""], text),
        }

    @classmethod
    def in_gallery(cls, marks: Sequence[Mark], subjects: Subjects) -> "Verdicts":
        located = locate(subjects.gallery, marks)
        numbers = subjects.of(np.array(list(located.values()), np.int64))
        return cls(marks, dict(zip(located, numbers.tolist(), strict=True)))

    def pairs(self, mark: str | None = None) -> Array:
        """(2, count): the pairs with this verdict, or with any, in order."""
        listed = [pair for pair, verdict in self.by_pair.items() if mark in (None, verdict.mark)]
        return np.array(listed, np.int64).reshape(-1, 2).T

    def column(self, name: str, a: Array, b: Array) -> Array:
        """The "mark", "reviewer" or "note" of each pair of subjects a < b; empty if it has none."""
        keys = pair_keys(a, b)
        rows = np.searchsorted(self._keys, keys)
        return self._columns[name][np.where(self._keys[rows] == keys, rows, -1)]


def pair_keys(a: Array, b: Array) -> Array:
    """One integer for each pair of enrolment numbers, which sorts as the pairs do."""
    keys: Array = a.astype(np.uint64) << 32 | b.astype(np.uint64)
    return keys


def carried_forward(marks: Sequence[Mark], gallery: Gallery, generation: int) -> tuple[Mark, ...]:
    """The marks of a run that was made at the gallery's `generation`, with the subjects' present
    names, and less those on people and records that have been erased.

    A subject that only has no record just now keeps its marks, since it may be recaptured.
    """
    if not marks:
        return ()
    journal = gallery.journal()
    for entry in journal.entries:
        if entry.generation > generation:
            marks = marks_renamed(marks, entry.renamed)
    located, erased = locate(gallery, marks), journal.erased_people()

    def current(subject: MarkedSubject) -> MarkedSubject | None:
        number = located.get((subject.name, subject.by_id))
        if subject.number in erased or (subject.by_id and number is None):
            return None
        return subject if number is None else subject._replace(number=number)

    updated = ((mark, current(mark.a), current(mark.b)) for mark in marks)
    return tuple(replace(mark, a=a, b=b) for mark, a, b in updated if a and b)


def from_format_1(stored: Sequence[Any], gallery: Gallery) -> list[Mark]:
    """Format 1 of a run kept two enrolment numbers and whether they are the same person."""
    heirs = gallery.journal().heirs()

    def subject(number: int) -> MarkedSubject | None:
        number = heirs.get(number, number)
        if not 0 <= number < gallery.end:
            return None
        labels = gallery.labels(np.array([number]))
        name = labels.names[0].decode()
        return MarkedSubject(name, not labels.subjects[0], number) if name else None

    named = ((subject(a), subject(b), SAME if same else DIFFERENT) for a, b, same in stored)
    return [Mark(a, b, mark, received=order) for order, (a, b, mark) in enumerate(named) if a and b]
