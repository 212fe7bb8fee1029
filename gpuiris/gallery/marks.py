"""A reviewer's marks, as galleries and runs store them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpuiris.core.erasure import Redactor


class MarkedSubject(NamedTuple):
    """A subject's name; or, if `by_id`, the id of a record that has no subject.

    Marks go by name, so they outlast the removal of any or all of the subject's records. `number`
    is one of those records when the mark was last used. The journal tells from it whether the
    person has been erased.
    """

    name: str
    by_id: bool
    number: int


@dataclass(frozen=True)
class Mark:
    """`time` is the reviewer's own. `received` is when a command read the mark, in nanoseconds."""

    a: MarkedSubject
    b: MarkedSubject
    mark: str
    reviewer: str = ""
    time: str = ""
    note: str = ""
    received: int = 0

    @property
    def pair(self) -> frozenset[tuple[str, bool]]:
        return frozenset((subject.name, subject.by_id) for subject in (self.a, self.b))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Mark:
        subjects: dict[str, Any] = {side: MarkedSubject(*stored[side]) for side in "ab"}
        return cls(**stored | subjects)

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def marks_without(
    marks: Iterable[Mark], subjects: set[str], ids: set[str], redactor: Redactor
) -> list[Mark]:
    """Less the marks on erased subjects and records, and with their names out of the notes."""

    def erased(subject: MarkedSubject) -> bool:
        return subject.name in (ids if subject.by_id else subjects)

    return [
        replace(mark, note=redactor.redact(mark.note))
        for mark in marks
        if not erased(mark.a) and not erased(mark.b)
    ]


def marks_renamed(marks: Iterable[Mark], new_names: Mapping[str, str]) -> list[Mark]:
    def renamed(subject: MarkedSubject) -> MarkedSubject:
        if subject.by_id or subject.name not in new_names:
            return subject
        return subject._replace(name=new_names[subject.name])

    return [replace(mark, a=renamed(mark.a), b=renamed(mark.b)) for mark in marks]
