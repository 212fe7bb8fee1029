"""Reads the tables of marks that the review page saves, or that a reviewer types."""

import math
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import among, as_labels
from gpuiris.core.subject_names import loose_spellings
from gpuiris.core.templates import Array
from gpuiris.formats.sheets import read_sheet
from gpuiris.gallery.marks import MARKED_RECORDS, MARKS, RESET, UNDO, Mark, MarkedSubject
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.linkage.marks.people import likeness, locate, with_evidence
from gpuiris.linkage.marks.verdicts import own_time, parse_time, standing

# What a page says that the reviewer saw: a record of each subject, and the two eyes' scores.
_EVIDENCE = re.compile(r"(\d{1,15})~(\d{1,15}) at (\d\.\d+) and (\d\.\d+)")
# A spreadsheet writes a long number with an exponent, or keeps only its first 15 digits.
_ROUNDED = re.compile(r"\d+([.,]\d+)?e\+?\d+|\d{15}0+", re.IGNORECASE)
CLOCK_SLACK = 24 * 3600  # seconds; a typed time may be a bare date, or in another zone
LIKE = 0.02  # beyond the threshold; two people who score worse are not what a mark is about

Row = dict[str, str]
_Pair = tuple[MarkedSubject, MarkedSubject]


def evidence_text(a: Array, b: Array, scores: Array) -> Array:
    """The column `evidence`, for the records `a` and `b` and their (pairs, 2) scores."""
    rows = zip(a.tolist(), b.tolist(), scores.clip(0, 1).tolist(), strict=True)
    texts = [f"{one}~{other} at {best:.4f} and {second:.4f}" for one, other, (best, second) in rows]
    return np.array(texts, np.dtypes.StringDType())


@dataclass(frozen=True)
class SheetMarks:
    """`known` counts the rows that were stored before, and are not among the `marks`. `skipped`
    has a note for each row whose subject is no longer in the gallery."""

    marks: list[Mark]
    known: int
    skipped: list[str]


@dataclass(eq=False)
class _Person:
    """An enrolled subject or a held applicant. `names` has their former names too."""

    name: str
    subject: str
    names: set[str]
    numbers: list[int]

    def marked(self) -> MarkedSubject:
        return MarkedSubject(tuple(self.numbers[:MARKED_RECORDS]), self.subject)


class _Directory:
    """The people whom some rows may mean. Cells have lost their padding, and so do labels here."""

    def __init__(self, register: Register, rows: Sequence[Row]) -> None:
        self._register = register
        self._erased = register.journal.erased_people()
        names = {row[f"subject_{side}"] for row in rows for side in "ab"}
        names |= {unicodedata.normalize("NFC", name) for name in names}  # as subjects are stored
        ids = {row.get(f"id_{side}", "") for row in rows for side in "ab"}
        relabelled = [each for entry in register.journal.entries for each in entry.relabelled]
        pointed_at = sorted(
            {number for row in rows for side in "ab" for number in self._pointed_at(row, side)}
            | {number for number, subject, _ in relabelled if subject.strip() in names}
        )
        living = register.living(np.array(pointed_at, np.int64))
        self._living = dict(zip(pointed_at, living.tolist(), strict=True))
        self._by_number: dict[int, _Person] = {}
        self._by_id: dict[str, list[_Person]] = defaultdict(list)
        self._read_people(np.union1d(self._labelled(names, ids), living[living >= 0]))
        for number, subject, _ in relabelled:
            if person := self._by_number.get(self._living.get(number, -1)):
                person.names.add(subject.strip())
        self._by_name: dict[str, list[_Person]] = defaultdict(list)
        people = list(dict.fromkeys(self._by_number.values()))
        spellings = loose_spellings(as_labels(person.name for person in people)).tolist()
        self._by_spelling = dict(zip(spellings, people, strict=True))
        for person in people:
            for name in person.names:
                self._by_name[name].append(person)

    def _labelled(self, names: set[str], ids: set[str]) -> Array:
        """The records with one of these ids, or of these names however spelled."""
        wanted_names = np.unique(loose_spellings(as_labels(names)))
        wanted_ids, found = np.unique(as_labels(ids)), []
        for first, labels in self._register.all_labels():
            listed = among(loose_spellings(labels.names), wanted_names)
            listed |= among(np.strings.strip(labels.ids), wanted_ids)
            found.append(first + np.flatnonzero(listed & (labels.ids != b"")))
        return np.concatenate(found)

    def _read_people(self, numbers: Array) -> None:
        numbers, firsts = self._register.whole_people(numbers)
        labels = self._register.records.labels(numbers)
        for row, (number, first) in enumerate(zip(numbers.tolist(), firsts.tolist(), strict=True)):
            subject, record_id = labels.subjects[row].decode(), labels.ids[row].decode().strip()
            name = subject.strip() or record_id
            person = self._by_number.get(first) or _Person(name, subject, {name}, [])
            person.numbers.append(number)
            self._by_number[number] = person
            self._by_id[record_id].append(person)

    def _pointed_at(self, row: Row, side: str) -> list[int]:
        """The record that a page's row was about, or one of the application that a row names."""
        if evidence := _EVIDENCE.fullmatch(row.get("evidence", "")):
            return [int(evidence[1 if side == "a" else 2])]
        if application := self._application(row, side):
            standing = self._register.standing(np.array([application]))
            return [*self._register.records_of(standing)[0][:1].tolist()] or [-1]
        return []

    def _application(self, row: Row, side: str) -> int:
        cell = row.get(f"application_{side}", "")
        number = int(cell) if cell.isdecimal() and len(cell) < 16 else 0
        return number if number < len(self._register.applications) else 0

    def people(self, row: Row, side: str, where: str) -> list[_Person]:
        """Whom one side of a row may mean; nobody, if that person has been removed."""
        name, record_id = row[f"subject_{side}"], row.get(f"id_{side}", "")
        if not self._by_name[name]:
            name = unicodedata.normalize("NFC", name)
        named, with_id = self._by_name[name], self._by_id[record_id]
        for number in self._pointed_at(row, side):
            person = self._by_number.get(self._living[number])
            # A superseded application may have had another name, which is no longer kept.
            state = self._register.applications.state[self._application(row, side)]
            if person and (name in person.names or state == State.SUPERSEDED):
                return [person]
            if not person and (not 0 <= number < HELD or number in self._erased):
                return []
            if person and not with_id:  # only an id could show that the table is another gallery's
                with_id = [person]
        if with_id and not (named := [person for person in named if person in with_id]):
            raise InputError(
                f"{where}: its id or application is of the subject {with_id[0].name!r}, not "
                f"{name!r}. Keep names as text, with their zeros and all their digits."
            )
        if not named:
            self._require_removed(name, where)
        named = [person for person in named if person.name == name] or named
        if row.get(f"application_{side}") == "":  # as a page writes it for an enrolled subject
            named = [person for person in named if person.numbers[0] < HELD] or named
        unknown_id = "" if with_id else record_id
        return [person for person in named if not self._came_later(person, row, unknown_id)]

    def _came_later(self, person: _Person, row: Row, unknown_id: str) -> bool:
        """Whether a row is about an earlier application under the person's name, which is gone:
        it has the id of a record that is not there, or is dated well before they applied."""
        applications = self._register.applications
        (application,) = self._register.application_of(np.array(person.numbers[:1]))
        if not application or self._first_gone >= application:
            return False
        ids = loose_spellings(self._register.records.labels(np.array(person.numbers)).ids)
        mangled = _ROUNDED.fullmatch(unknown_id) or loose_spellings(as_labels([unknown_id])) in ids
        marked = parse_time(row.get("time", "")) or 0
        early = applications.time[1:].min() <= marked < applications.time[application] - CLOCK_SLACK
        return bool(early or (unknown_id and not mangled))

    @cached_property
    def _first_gone(self) -> float:
        """The first application that has been superseded or erased."""
        gone = self._register.in_state(State.SUPERSEDED, State.ERASED)[1:]
        return min(gone[:1].tolist(), default=math.inf)

    def _require_removed(self, name: str, where: str) -> None:
        """Nothing says who has been removed. So refuse whatever looks like a mistake instead."""
        register, fault = self._register, f"{where}: the subject {name!r} is not in the gallery"
        if near := self._by_spelling.get(loose_spellings(as_labels([name]))[0]):
            raise InputError(f"{fault}, but {near.name!r} is. Keep names exactly as spelled.")
        if _ROUNDED.fullmatch(name):
            raise InputError(
                f"{fault}, and looks like a number that a spreadsheet has rounded. Keep names as "
                "text, or give the table as the review page saved it."
            )
        erasures = any(entry.erasure for entry in register.journal.entries)
        if not erasures and len(register.gallery) == register.gallery.end:
            raise InputError(f"{fault}.")

    def _matching(self, pairs: list[_Pair]) -> list[_Pair]:
        """The register has the matches of applicants. Those of the enrolled are in runs."""
        register, stored = self._register, self._register.matches
        assert register.search is not None
        ends = np.array([register.living(stored.probe), register.living(stored.gallery)])
        scores, _ = likeness([(a.numbers, b.numbers) for a, b in pairs], register)
        alike = scores[:, 0] <= register.search["threshold"]["value"] + LIKE
        return [
            (a, b)
            for (a, b), is_alike in zip(pairs, alike, strict=True)
            if is_alike or (np.isin(ends, a.numbers) & np.isin(ends, b.numbers)[::-1]).any()
        ]

    def as_seen(self, person: MarkedSubject, row: Row, side: str) -> MarkedSubject:
        """Led by the record that a page showed, if that is the person's."""
        for number in self._pointed_at(row, side) if row.get("evidence") else ():
            shown = self._by_number.get(self._living[number])
            if shown and person.numbers[0] in shown.numbers:
                return person.led_by(self._living[number])
        return person

    def pair(self, ones: list[_Person], others: list[_Person], where: str) -> list[MarkedSubject]:
        """Among namesakes, a mark is about the two who match. Empty if both are one person."""
        distinct = {frozenset(pair): pair for pair in product(ones, others) if len(set(pair)) == 2}
        pairs = [(a.marked(), b.marked()) for a, b in distinct.values()]
        if len(pairs) > 1 and self._register.search:
            matching = self._matching(pairs)
            enrolled = [(a, b) for a, b in pairs if max(*a.numbers, *b.numbers) < HELD]
            pairs = matching or enrolled or pairs
        if len(pairs) > 1:
            name = (ones if len(ones) > 1 else others)[0].name
            raise InputError(
                f"{where}: the subject {name!r} is ambiguous. Give id_a and id_b, or an "
                "applicant's number, which `gpuiris show` has, as application_a or application_b."
            )
        return list(pairs[0]) if pairs else []


def _pair_of_each(marks: list[Mark], register: Register) -> list[frozenset[int]]:
    ends, _ = locate(marks, register)
    people = np.full(ends.shape, -1)
    people[ends >= 0] = register.people_of(ends[ends >= 0])
    return list(map(frozenset, people.T.tolist()))


def _is_known(mark: Mark, stored: list[Mark], beside: list[Mark]) -> bool:
    """A row with a time is known if it was ever stored. One without is known if it still stands,
    and no row `beside` it says otherwise."""
    if mark.time:
        content = (mark.mark, mark.reviewer, own_time(mark) or mark.time)
        return any(
            (old.mark, old.reviewer, own_time(old) or old.time) == content
            and mark.note in ("", old.note)
            for old in stored
        )
    content = (mark.mark, mark.reviewer, mark.note)
    return not any(_overrule_each_other(mark, other) for other in beside) and any(
        (old.mark, old.reviewer, old.note) == content for old in standing(stored)
    )


def _overrule_each_other(one: Mark, other: Mark) -> bool:
    withdrawing = {one.mark, other.mark} & {UNDO, RESET}
    return one.mark != other.mark and bool(one.reviewer == other.reviewer or withdrawing)


def _unknown(read: list[tuple[str, Mark]], stored: list[Mark], register: Register) -> list[Mark]:
    """Those of the marks, each with its place in a table, that add to the `stored` ones."""
    pairs = _pair_of_each([*stored, *(mark for _, mark in read)], register) if read else []
    old_marks, new_marks = defaultdict(list), defaultdict(list)
    for pair, mark in zip(pairs, stored, strict=False):
        old_marks[pair].append(mark)
    for pair, (_, mark) in zip(pairs[len(stored) :], read, strict=True):
        new_marks[pair].append(mark)
    unknown = []
    for pair, (where, mark) in zip(pairs[len(stored) :], read, strict=True):
        if _is_known(mark, old_marks[pair], new_marks[pair]):
            continue
        rivals = old_marks[pair] + new_marks[pair]
        if mark.time and not own_time(mark) and any(_overrule_each_other(mark, m) for m in rivals):
            raise InputError(
                f"{where}: the time {mark.time!r} cannot be read, and decides which of the marks "
                "on this pair stands. Write it as 2027-01-31T09:30:00Z, or leave it out."
            )
        old_marks[pair].append(mark)
        unknown.append(mark)
    return unknown


def read_marks(paths: Sequence[PathLike], register: Register, stored: list[Mark]) -> SheetMarks:
    rows = [
        (table, line, row)
        for table, path in enumerate(paths)
        for line, row in read_sheet(Path(path), ("subject_a", "subject_b", "mark"))
        if row["mark"]
    ]
    if not rows:
        return SheetMarks([], 0, [])
    directory, received = _Directory(register, [row for *_, row in rows]), time.time_ns()
    read, skipped = [], []
    for table, line, row in rows:
        where, value = f"{paths[table]}, line {line}", row["mark"].lower()
        if value not in MARKS:
            raise InputError(f"{where}: a mark is one of {', '.join(MARKS)}; not {row['mark']!r}.")
        if not row["subject_a"] or not row["subject_b"]:
            raise InputError(f"{where}: a mark needs both subject_a and subject_b.")
        ones, others = (directory.people(row, side, where) for side in "ab")
        if not ones or not others:
            name = row["subject_b" if ones else "subject_a"]
            skipped.append(f"{where}: {name!r} is no longer in the gallery, or has applied anew.")
        elif pair := directory.pair(ones, others, where):
            evidence = _EVIDENCE.fullmatch(row.get("evidence", ""))
            seen = (float(evidence[3]), float(evidence[4])) if evidence else None
            reviewer, own, note = (row.get(name, "") for name in ("reviewer", "time", "note"))
            a, b = directory.as_seen(pair[0], row, "a"), directory.as_seen(pair[1], row, "b")
            mark = Mark(a, b, value, reviewer, own, note, received, table, line, seen)
            read.append((where, mark))
        else:
            skipped.append(f"{where}: both subjects are {ones[0].name!r}.")
    unknown = _unknown(read, stored, register)
    return SheetMarks(with_evidence(unknown, register), len(read) - len(unknown), skipped)
