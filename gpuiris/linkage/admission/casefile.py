"""The findings on some people in the register, and on everyone whom they are linked to."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.marks import SAME
from gpuiris.gallery.numbering import HELD, Excerpt
from gpuiris.gallery.register import Register
from gpuiris.linkage import decisions
from gpuiris.linkage.decisions import DUPLICATE, NOBODY, REVIEW, SOMEONE_ERASED, Grounds
from gpuiris.linkage.evidence.doubts import NO_DOUBT, RECORD_GONE
from gpuiris.linkage.evidence.groups import Groups
from gpuiris.linkage.evidence.status import FairChance, Seen
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.linkage.evidence.weighing import Evidence, scores_of
from gpuiris.linkage.findings import Findings
from gpuiris.linkage.marks.people import locate, sides_seen, with_evidence
from gpuiris.linkage.marks.verdicts import Verdicts
from gpuiris.linkage.rule import DEFAULT_RULE
from gpuiris.linkage.subject_pairs import SubjectPairs
from gpuiris.search.presentations import Presenter
from gpuiris.search.setup import Setup

NAME_TAKEN = b"the name is that of an enrolled subject with other eyes"
ID_TAKEN = b"the id is that of an enrolled record"
ID_TWICE = b"one id is given to two of the captures"
RETURNING = b"already enrolled under this name"
MATCHES_HELD = b"matches an applicant who is held"
MATCHED_ERASED = b"matched a person who has since been removed"
NO_LONGER_HELD = b"what held the applicant is gone"


def _concerned(register: Register, numbers: Array, links: Array) -> Array:
    """The records of these people, and of all whom the (2, count) `links` join them to. The
    enrolled come first, and then the applicants as they stand in line."""
    known = np.union1d(links, numbers)
    person, groups = register.people_of(known), Groups()
    groups.link(*person[np.searchsorted(known, links)])
    linked = np.isin(groups.of(person), groups.of(person[np.searchsorted(known, numbers)]))
    numbers, _ = register.whole_people(known[linked])
    places = register.applications.place[register.application_of(numbers)]
    return numbers[np.argsort(np.where(numbers >= HELD, places, 0), kind="stable")]


class Casefile(Findings):
    """For the people who have the records `numbers`.

    Its records are numbered from 0. Of two subjects, the earlier is the candidate. Only the `held`
    records' subjects get decisions; the others are enrolled.
    """

    def __init__(self, register: Register, setup: Setup, numbers: Array) -> None:
        self.register, stored = register, register.matches
        ends = np.array([register.living(stored.probe), register.living(stored.gallery)])
        marked, by_name = locate(register.marks, register)
        links = np.concatenate([ends, marked], axis=1)
        numbers = _concerned(register, numbers, links[:, (links >= 0).all(axis=0)])
        self.records = records = Excerpt(register.records, numbers)
        self.held = numbers >= HELD
        self._labels = records.labels(np.arange(len(numbers)))
        presenter = Presenter(register.search.get("mirror") if register.search else None)
        subjects = Subjects.in_register(register, numbers, presenter)

        # For each stored match: its two records here, or -1; and whether one is gone for good.
        self.ends, self._bereft = records.rows_of(ends), (ends < 0).any(axis=0)
        rows = np.flatnonzero((self.ends >= 0).all(axis=0))
        gone = (ends != [stored.probe, stored.gallery]).any(axis=0) | (stored.valid == 0)
        hits = replace(stored.hits, probe=self.ends[0], gallery=self.ends[1])
        matches = hits[rows], np.where(gone, RECORD_GONE, stored.doubt)[rows].astype(np.uint8)

        marked = records.rows_of(marked)
        here = np.flatnonzero((marked >= 0).all(axis=0))
        marks = with_evidence([register.marks[index] for index in here], register)
        verdicts = Verdicts(
            marks, subjects.of(marked[:, here]), by_name[here], sides_seen(marks, register)
        )

        self._faults = np.zeros(len(numbers), register.captures.fault.dtype)
        self._faults[self.held] = register.captures.fault[numbers[self.held] - HELD]
        masked = records.valid_bits(np.arange(len(numbers))) < FairChance(setup).least_bits
        flags = np.where(self.held, self._faults != b"", masked) * np.uint8(Seen.TOO_MASKED)
        super().__init__(setup, subjects, [matches], flags, verdicts, DEFAULT_RULE)

    def faults(self, numbers: Array) -> Array:
        return self._faults[numbers]

    def stored_numbers(self, numbers: Array) -> Array:
        return self.records.numbers[numbers]

    def applications(self, numbers: Array) -> Array:
        return self.register.application_of(self.stored_numbers(numbers))

    def subjects_of(self, applications: Array) -> Array:
        """Each application's subject here, held or enrolled."""
        numbers, owners = self.register.records_of(np.unique(applications))
        owners, firsts = np.unique(owners, return_index=True)
        rows = self.records.rows_of(numbers[firsts])
        return self.subjects.of(rows[np.searchsorted(owners, applications)])

    @cached_property
    def applicants(self) -> Array:
        """The subjects who are held, as they stand in line."""
        return np.unique(self.subjects.first[self.held])

    @cached_property
    def every_pair(self) -> SubjectPairs:
        pieces = [pairs.evidence for pairs in self.subject_pairs()]
        return SubjectPairs(Evidence.join(pieces), self.verdicts)

    def _grounds_in_pairs(self) -> Iterator[Grounds]:
        """A match holds the later of two applicants. A doubt holds both."""
        pairs = self.every_pair[~self.every_pair.cleared]
        (of_earlier, of_later), evidence = pairs.grounds(self.scoring), pairs.evidence
        yield of_earlier[of_earlier.decision == REVIEW]

        matching = (of_later.decision == DUPLICATE) & (pairs.marks != SAME)
        one_name = self._labels.names[evidence.a] == self._labels.names[evidence.b]
        returning = matching & one_name & ~self.held[evidence.a]
        # The held one may yet prove to be the impostor. A copy of their bits is a duplicate anyway.
        unsettled = matching & self.held[evidence.a] & (evidence.best.differing > 0)
        reason = np.select([returning, unsettled], [RETURNING, MATCHES_HELD], of_later.reason)
        decision = np.where(unsettled, REVIEW, of_later.decision)
        yield replace(of_later, decision=decision, reason=reason)

        # Two applicants who are surely one person must not get an identity each, even if only one
        # of them matches a third.
        sure = (pairs.marks == SAME) | evidence.both_eyes | ~self.held[evidence.a]
        one_person = Groups()
        one_person.link(evidence.a[sure & pairs.duplicate], evidence.b[sure & pairs.duplicate])
        later = one_person.members != one_person.names
        linked = b"linked to this subject through another applicant"
        yield Grounds.unscored(one_person.members[later], one_person.names[later], REVIEW, linked)
        contradicted = b"marked different, but joined through other pairs"
        for one, other in (self.contradicted, self.contradicted[::-1]):
            yield Grounds.unscored(one, other, REVIEW, contradicted)

    def _grounds_in_erasures(self) -> Grounds:
        """Erasing a person does not clear whoever matched them."""
        stored = self.register.matches
        rows = np.flatnonzero(self._bereft & (self.ends >= 0).any(axis=0) & ~stored.cleared)
        undoubted = (stored.doubt[rows] == NO_DOUBT) & (stored.valid[rows] > 0)
        return Grounds(
            self.subjects.of(self.ends.max(axis=0, initial=-1)[rows]),
            np.where(undoubted, DUPLICATE, REVIEW),
            np.full(len(rows), SOMEONE_ERASED),
            scores_of(stored.hits[rows], self.scoring),
            np.full(len(rows), MATCHED_ERASED),
        )

    def grounds_in_labels(self) -> Iterator[Grounds]:
        """Enrolling these would fuse two people, or repeat an id."""
        register, labels = self.register, self._labels[self.held]
        subject = self.subjects.of(np.flatnonzero(self.held))
        for column, reason in (("subjects", NAME_TAKEN), ("ids", ID_TAKEN)):
            given = getattr(labels, column)
            taken = getattr(register.records.labels(register.find_enrolled(column, given)), column)
            yield Grounds.without_candidate(subject[np.isin(given, taken)], REVIEW, reason)
        order = np.lexsort((labels.ids, subject))
        twice = (labels.ids[order][1:] == labels.ids[order][:-1]) & (np.diff(subject[order]) == 0)
        yield Grounds.without_candidate(subject[order][1:][twice], REVIEW, ID_TWICE)

    def _grounds(self) -> Iterator[Grounds]:
        parts = [*super()._grounds(), self._grounds_in_erasures(), *self.grounds_in_labels()]
        grounds = Grounds.join(parts)
        yield grounds[self.held[grounds.subject]]

    def clear(self) -> Array:
        """The applicants whom nothing holds, less any whose name or id an earlier one has."""
        numbers = self.subjects.records_of(np.setdiff1d(self.applicants, self.decided.subject))
        subject, labels = self.subjects.of(numbers), self._labels[numbers]
        _, firsts, record_id = np.unique(labels.ids, return_index=True, return_inverse=True)
        beaten = (subject[firsts][record_id] < subject) | (
            subject[labels.first_of_subject()] < subject
        )
        return np.setdiff1d(subject, subject[beaten])

    def standing(self, subjects: Array) -> Grounds:
        """These subjects' decisions. Only the enrolled have none, and are `new`."""
        found = decisions.decided(self.decided, subjects)
        waiting = self.held[subjects] & (found.candidate == NOBODY) & (found.reason == b"")
        decision = np.where(waiting, REVIEW, found.decision)
        return replace(
            found, decision=decision, reason=np.where(waiting, NO_LONGER_HELD, found.reason)
        )

    def decisions_of(self, subjects: Array) -> Table:
        return decisions.decisions_table(self.standing(subjects), self.subjects.names, "new")
