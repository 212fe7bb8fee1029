"""Reads the marks of format 2, which knew people by name.

Each end of such a mark is a name, whether that is the id of a record with no subject, and the
number of one of the person's records, or -1 for an applicant. An `open` mark only kept the names
of a pair that awaited a reviewer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from gpuiris.core.records import as_labels, texts
from gpuiris.gallery.marks import MARKED_RECORDS, RESET, UNDO, Mark, MarkedSubject
from gpuiris.gallery.numbering import HELD

if TYPE_CHECKING:
    from gpuiris.gallery.reader import Gallery

Name: TypeAlias = tuple[str, bool]  # and whether it is an id


@dataclass(frozen=True)
class NamedMarks:
    """The applicants in `awaiting` have the numbers from `HELD` on. `open_pairs` has a number for
    each of the two people in each `open` mark."""

    marks: list[Mark]
    awaiting: list[Name]
    open_pairs: list[tuple[int, int]]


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
