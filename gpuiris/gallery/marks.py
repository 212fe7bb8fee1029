"""A reviewer's marks, as galleries and runs store them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpuiris.core.erasure import Redactor

SAME, DIFFERENT, UNSURE, UNDO, RESET = MARKS = ("same", "different", "unsure", "undo", "reset")
MARKED_RECORDS = 8  # of each subject, that a mark refers to


class MarkedSubject(NamedTuple):
    """One of the two people whom a mark is about, known by the `numbers` of their records. The
    first is the record whose match the reviewer saw.

    `name` is their subject when they were marked, and is empty if they had none. It counts only
    where those records have been divided between subjects, or have all been removed by id.
    """

    numbers: tuple[int, ...]
    name: str

    def led_by(self, number: int) -> MarkedSubject:
        others = (other for other in self.numbers if other != number)
        return MarkedSubject((number, *others)[:MARKED_RECORDS], self.name)


@dataclass(frozen=True)
class Mark:
    """`time` is the reviewer's own. `received` is when a command read the mark, in nanoseconds,
    from the `line` of its `table`-th table.

    `seen` is the evidence that the reviewer had: the normalised scores of the best matching eyes
    and of the other eyes. Formats 1 and 2 did not keep it.
    """

    a: MarkedSubject
    b: MarkedSubject
    mark: str
    reviewer: str = ""
    time: str = ""
    note: str = ""
    received: int = 0
    table: int = 0
    line: int = 0
    seen: tuple[float, float] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Mark:
        a, b = (MarkedSubject(tuple(stored[side][0]), stored[side][1]) for side in "ab")
        return cls(**{**stored, "a": a, "b": b, "seen": stored["seen"] and tuple(stored["seen"])})

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def marks_without(
    marks: Iterable[Mark],
    erased: Container[int],
    heirs: Mapping[int, int],
    names: Container[str],
    redactor: Redactor,
) -> list[Mark]:
    """Less the marks on the people who had the `erased` numbers or one of the erased `names`,
    and with nothing of them in the other marks. `heirs` is as in the journal."""

    def remaining(subject: MarkedSubject) -> MarkedSubject | None:
        numbers = tuple(number for number in subject.numbers if number not in erased)
        name = "" if subject.name in names else subject.name
        has_records = any(heirs.get(number, number) >= 0 for number in numbers)
        return MarkedSubject(numbers, name) if has_records or (numbers and name) else None

    ends = ((mark, remaining(mark.a), remaining(mark.b)) for mark in marks)
    return [
        replace(mark, a=a, b=b, note=redactor.redact(mark.note)) for mark, a, b in ends if a and b
    ]
