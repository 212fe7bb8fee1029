"""A batch of applicants, and which of them the register knows already."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
import xxhash

from gpuiris.core.records import LEFT, RIGHT, Records
from gpuiris.core.templates import Array
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import DIGEST, State, capture_digests

FRESH, ERASED = 0, -1  # in place of an application's number


@dataclass(frozen=True)
class Applicants:
    """`applicant` is each record's index into `digests`, which cover the labels and the bits."""

    records: Records
    applicant: Array
    digests: Array

    @classmethod
    def of(cls, records: Records) -> Self:
        """A record that is given twice counts once."""
        labels = records.labels
        columns = (capture_digests(records.templates), labels.ids, labels.subjects, labels.eyes)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        digests = np.array([xxhash.xxh3_128_digest(repr(row).encode()) for row in rows], DIGEST)
        once = np.sort(np.unique(digests, return_index=True)[1])
        if len(once) < len(records):
            records, digests = records[once], digests[once]
        _, applicant = np.unique(records.labels.first_of_subject(), return_inverse=True)
        order = np.lexsort((digests, applicant))
        starts = np.flatnonzero(np.diff(applicant[order], prepend=-1))
        each = [xxhash.xxh3_128_digest(own.tobytes()) for own in np.split(digests[order], starts)]
        return cls(records, applicant, np.array(each[1:], DIGEST))

    def only(self, chosen: Array) -> Self:
        """The applicants for whom `chosen` is true."""
        if chosen.all():
            return self
        rows = chosen[self.applicant]
        applicant = (chosen.cumsum() - 1)[self.applicant[rows]]
        return type(self)(self.records[rows], applicant, self.digests[chosen])

    def one_eyed(self) -> Array:
        """Who gave a single capture, or only captures that are labelled as one side."""
        captures = np.zeros((len(self.digests), 3), np.int64)
        np.add.at(captures, (self.applicant, self.records.labels.eyes), 1)
        total = captures.sum(axis=1)
        one_eye: Array = (total == 1) | (captures[:, [LEFT, RIGHT]].max(axis=1) == total)
        return one_eye

    def applications(self, register: Register, allow_erased: bool) -> Array:
        """The application that stands for each one's repeat; or else FRESH, or ERASED."""
        stored = register.applications.digest
        repeated = np.flatnonzero(np.isin(stored, self.digests))
        latest = dict(zip(stored[repeated].tolist(), repeated.tolist(), strict=True))
        found = np.array([latest.get(digest, FRESH) for digest in self.digests.tolist()], np.int64)
        found = register.standing(found)
        _, with_records = register.records_of(np.unique(found))
        erased = (found > 0) & ~np.isin(found, with_records)
        erased[self.applicant[register.was_erased(self.records.templates)]] |= True
        erased &= ~np.isin(found, with_records)
        found[erased] = FRESH if allow_erased else ERASED
        self._enter_those_of_format_2(register, found)
        return found

    def _enter_those_of_format_2(self, register: Register, found: Array) -> None:
        """Format 2 kept no applications. But its journal says which records `admit` enrolled."""
        entries = [e for e in register.journal.entries if e.admission and "stamp" in e.admission]
        if not entries:
            return
        gallery, rows = register.gallery, np.flatnonzero(found[self.applicant] == FRESH)
        given = self.records[rows]
        numbers = gallery.find("ids", given.labels.ids)
        edges = np.ravel([entry.enrolled for entry in entries])
        numbers = numbers[np.searchsorted(edges, numbers, "right") % 2 == 1]
        enrolled = zip(
            gallery.ids(numbers), capture_digests(gallery.templates(numbers)), strict=True
        )
        number_of = dict(zip(enrolled, numbers.tolist(), strict=True))
        captures = zip(given.labels.ids, capture_digests(given.templates), strict=True)
        record_of = {
            applicant: number_of[capture]
            for applicant, capture in zip(self.applicant[rows].tolist(), captures, strict=True)
            if capture in number_of
        }
        known, time = list(record_of), datetime.fromisoformat(entries[-1].time).timestamp()
        found[known] = added = register.add(given[:0], rows[:0], self.digests[known], int(time))
        register.applications.state[added], register.applications.count[added] = State.ENROLLED, 1
        register.applications.first[added] = list(record_of.values())
