"""The register: every application, with the captures, matches and history of those held."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuiris.core.columns import looked_up
from gpuiris.core.erasure import Redactor
from gpuiris.core.files import PathLike
from gpuiris.core.records import Labels, Records, among, as_labels, texts
from gpuiris.core.templates import Array, Templates, index_in_run
from gpuiris.gallery.documents import read_document
from gpuiris.gallery.journal import Journal
from gpuiris.gallery.marks import Mark, MarkedSubject
from gpuiris.gallery.named_marks import read_named_marks
from gpuiris.gallery.numbering import HELD, Chained, InMemory
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.register_tables import (
    Applications,
    Captures,
    Matches,
    Rulings,
    State,
    Tombstones,
    capture_digests,
    open_files,
    read_table,
)


def _sorted_items(mapping: dict[int, int]) -> Array:
    """(2, count): the keys in order, and their values."""
    return np.array(sorted(mapping.items()), np.int64).reshape(-1, 2).T


class Register:
    """One snapshot's register and marks. Changes stay in memory until a `Writer` commits them.

    Until then the new records are in `enrolling` and `holding`, under the numbers that they will
    have, and `departed` has the heir of each stored capture that has left, or -1. `search` has the
    latest applicants' `settings` and `threshold`, the encoder's `mirror`, and the settings and
    rule on eyes of all the `searches`.
    """

    def __init__(self, gallery: Gallery) -> None:
        manifest = gallery.manifest
        self.gallery, self.held = gallery, gallery.held()
        self._files = open_files(gallery.path, manifest.register)
        self.journal = Journal()
        if manifest.journal:
            self.journal, _ = Journal.read(gallery.path / manifest.journal)
        self.search: dict[str, Any] | None = self._files[0].note
        self.enrolling = self.holding = Records.blank(0, gallery.geometry)
        self.departed: dict[int, int] = {}
        self._heirs = self._stored_heirs = _sorted_items(self.journal.heirs())
        stored = read_document(gallery.path / manifest.marks) if manifest.marks else {"marks": []}
        if isinstance(stored, list):
            named = read_named_marks(stored, gallery)
            self.marks = named.marks
            named.enter_awaiting(self)
        else:
            self.marks = [Mark.from_json(mark) for mark in stored["marks"]]

    @classmethod
    def latest(cls, gallery: PathLike | Gallery) -> Register:
        """For a reader, under whom a writer may replace the files."""
        gallery = gallery if isinstance(gallery, Gallery) else Gallery(gallery)
        while True:
            snapshot = gallery.latest()
            try:
                return cls(snapshot)
            except FileNotFoundError:
                if gallery.latest().manifest == snapshot.manifest:
                    raise

    # The tables, each read when it is first needed

    @cached_property
    def applications(self) -> Applications:
        return read_table(Applications, self._files[1:])

    @cached_property
    def captures(self) -> Captures:
        return read_table(Captures, self._files[:1])

    @cached_property
    def matches(self) -> Matches:
        return read_table(Matches, self._files[:1])

    @cached_property
    def rulings(self) -> Rulings:
        return read_table(Rulings, self._files[:1])

    @cached_property
    def tombstones(self) -> Tombstones:
        return read_table(Tombstones, self._files[:1])

    # Records

    @property
    def records(self) -> Chained:
        """The enrolled records and the held ones."""
        return Chained(
            {
                0: self.gallery,
                self.gallery.end: InMemory(self.enrolling),
                HELD: self.held,
                HELD + self.held.end: InMemory(self.holding),
            }
        )

    def all_labels(self) -> Iterator[tuple[int, Labels]]:
        """In runs, each with its first number."""
        yield from ((segment.first, segment.labels()) for segment in self.gallery.segments())
        yield from ((HELD + segment.first, segment.labels()) for segment in self.held.segments())
        yield HELD + self.held.end, self.holding.labels

    def find_enrolled(self, column: str, wanted: Array) -> Array:
        """As `Gallery.find`."""
        new = among(getattr(self.enrolling.labels, column), np.unique(wanted[wanted != b""]))
        return np.append(self.gallery.find(column, wanted), self.gallery.end + np.flatnonzero(new))

    def find_held(self, column: str, wanted: Array) -> Array:
        """The held numbers, in order, whose "ids", "subjects" or "names" are among `wanted`."""
        new = among(getattr(self.holding.labels, column), np.unique(wanted[wanted != b""]))
        rows = np.append(self.held.find(column, wanted), self.held.end + np.flatnonzero(new))
        numbers: Array = HELD + rows[self.captures.application[rows] > 0]
        return numbers

    def people_of(self, numbers: Array) -> Array:
        """For each record, the least of `numbers` that is of its enrolled subject or its held
        application. A held applicant is another person than an enrolled namesake."""
        distinct, indexes = np.unique(numbers, return_inverse=True)
        enrolled, held = distinct[distinct < HELD], distinct[distinct >= HELD]
        applications = self.captures.application[held - HELD]  # in order, as `held` is
        firsts = [
            enrolled[self.records.labels(enrolled).first_of_subject()],
            held[np.searchsorted(applications, applications)],
        ]
        return np.concatenate(firsts)[indexes]

    def whole_people(self, numbers: Array) -> tuple[Array, Array]:
        """All the records, in order, of the people who have these; and each one's first."""
        enrolled, held = numbers[numbers < HELD], numbers[numbers >= HELD]
        named = self.find_enrolled("subjects", self.records.labels(enrolled).subjects)
        held = self.captures_of(self.captures.application[held - HELD])
        numbers = np.append(np.union1d(enrolled, named), held)
        return numbers, self.people_of(numbers)

    def living(self, numbers: Array) -> Array:
        """Each record if it is still there, and else its heir, or -1."""
        while not np.array_equal(inherited := looked_up(numbers, *self._heirs), numbers):
            numbers = inherited
        # A run or a page may be newer than a gallery that has been restored from a backup.
        exists = numbers < self.gallery.end + len(self.enrolling)
        exists |= (numbers >= HELD) & (numbers < HELD + len(self.captures))
        # Format 1 kept no journal of its removals.
        rows = np.flatnonzero(exists & (numbers >= 0) & (numbers < self.gallery.end))
        exists[rows] = self.gallery.valid_bits(numbers[rows]) > 0
        return np.where(exists, numbers, -1)

    def was_erased(self, templates: Templates) -> Array:
        """Which of these very captures were an erased person's."""
        if not len(self.tombstones):
            return np.zeros(len(templates), bool)
        return among(capture_digests(templates), self.tombstones.digest)

    # Applications

    def in_state(self, *states: State) -> Array:
        return np.flatnonzero(np.isin(self.applications.state, states))

    def captures_of(self, applications: Array) -> Array:
        """The numbers, in order, of these applications' held captures."""
        wanted = applications[applications > 0]
        return HELD + np.flatnonzero(np.isin(self.captures.application, wanted))

    def records_of(self, applications: Array) -> tuple[Array, Array]:
        """These applications' living records, held or enrolled, and each one's application."""
        held = self.captures_of(applications)
        owners = np.repeat(applications, self.applications.count[applications])
        enrolled = self.living(self.applications.first[owners] + index_in_run(owners))
        numbers = np.append(enrolled, held)
        owners = np.append(owners, self.captures.application[held - HELD])
        return numbers[numbers >= 0], owners[numbers >= 0]

    def application_of(self, numbers: Array) -> Array:
        """The application that each record came in; 0 for one that was enrolled without."""
        found = np.zeros(numbers.shape, np.int64)
        held = numbers >= HELD
        found[held] = self.captures.application[numbers[held] - HELD]
        first, count = self.applications.first, self.applications.count
        enrolled = np.flatnonzero(count)
        if len(enrolled):
            enrolled = enrolled[np.argsort(first[enrolled], kind="stable")]
            nearest = enrolled[np.searchsorted(first[enrolled], numbers, "right") - 1]
            within = (numbers >= first[nearest]) & (numbers < first[nearest] + count[nearest])
            found[within] = nearest[within]
        return found

    def standing(self, applications: Array) -> Array:
        """Each application, or the newest that has superseded it."""
        while (successors := self.applications.successor[applications]).any():
            applications = np.where(successors > 0, successors, applications)
        return applications

    # Changes

    def add(self, records: Records, applicant: Array, digests: Array, time: int) -> Array:
        """Open an application for each of `digests`, and return their numbers. `applicant` is
        each record's index into `digests`."""
        numbers = len(self.applications) + np.arange(len(digests))
        added = Applications.new(numbers, digests, time, State.OPEN)
        added.has_bits[applicant[records.templates.valid_bits > 0]] = True
        self.applications = Applications.join([self.applications, added])
        captures = Captures(numbers[applicant], np.zeros(len(records), "S1"))
        self.captures = Captures.join([self.captures, captures])
        self.holding = Records.join([self.holding, records]) if len(self.holding) else records
        return numbers

    def note_search(
        self,
        applications: Array,
        settings: dict[str, Any],
        eyes: str,
        threshold: dict[str, Any],
        mirror: str | None,
    ) -> None:
        """Keep how these applications were searched. Held applicants' scores stay of one kind."""
        search = self.search or {"searches": []}
        searches = search["searches"]
        if [settings, eyes] not in searches:
            searches = [*searches, [settings, eyes]]
        self.applications.searched_as[applications] = searches.index([settings, eyes])
        others_held = len(np.setdiff1d(self.in_state(State.OPEN, State.CLOSED), applications))
        if not (self.search and others_held and search["settings"]["score"] != settings["score"]):
            search = search | {"settings": settings, "threshold": threshold}
        self.search = search | {"searches": searches, "mirror": mirror or search.get("mirror")}

    def set_faults(self, numbers: Array, faults: Array) -> None:
        column = self.captures.fault.astype(np.result_type(self.captures.fault, faults))
        column[numbers - HELD] = faults
        self.captures = replace(self.captures, fault=column)

    def drop_unusable_bits(self) -> None:
        """Of a new capture that is unusable, keep only the labels, unless it has matched."""
        numbers = HELD + self.held.end + np.arange(len(self.holding))
        matched = np.isin(numbers, [self.matches.probe, self.matches.gallery])
        rows = np.flatnonzero((self.captures.fault[numbers - HELD] != b"") & ~matched)
        if len(rows):
            self.holding = Records(self.holding.blanked(rows).templates, self.holding.labels)

    def forget_matches_with_erased(self, applications: Array) -> None:
        matches = self.matches
        bereft = (self.living(matches.probe) < 0) | (self.living(matches.gallery) < 0)
        self.matches = matches[~(bereft & matches.touching(self.captures_of(applications)))]

    def _release(self, numbers: Array, heirs: Array) -> None:
        """Keep these held captures no longer."""
        self.captures.application[numbers - HELD] = 0
        self.captures.fault[numbers - HELD] = b""
        self._set_departed(self.departed | dict(zip(numbers.tolist(), heirs.tolist(), strict=True)))

    def _set_departed(self, departed: dict[int, int]) -> None:
        self.departed = departed
        heirs = np.concatenate([self._stored_heirs, _sorted_items(departed)], axis=1)
        self._heirs = heirs[:, np.argsort(heirs[0])]

    def supersede(self, older: Array, newer: Array, same_person: Array, lasting: Array) -> None:
        """Each of `newer` stands in place of one of `older`, which is in order. It takes over the
        marks, the place in line and the matches that are `lasting`, where it is known to be of the
        `same_person`."""
        numbers, new_numbers = self.captures_of(older), self.captures_of(newer)
        # A capture's heir is of the same side, where there is one.
        successors = np.unique(newer)
        heir = np.zeros((len(successors), 3), np.int64)
        owners = np.searchsorted(successors, self.application_of(new_numbers))
        heir[owners] = new_numbers[:, None]
        heir[owners, self.records.labels(new_numbers).eyes] = new_numbers
        index = np.searchsorted(older, self.application_of(numbers))
        heirs = heir[np.searchsorted(successors, newer[index]), self.records.labels(numbers).eyes]
        heirs = np.where(same_person[index], heirs, -1)
        applications = self.applications
        np.minimum.at(
            applications.place, newer[same_person], applications.place[older[same_person]]
        )
        applications.state[older], applications.successor[older] = State.SUPERSEDED, newer
        matches = self.matches
        own = self.application_of(matches.probe) == self.application_of(matches.gallery)
        inherited = lasting & ~own & ~matches.touching(numbers[heirs < 0])
        self.matches = matches[~matches.touching(numbers) | inherited]
        self._release(numbers, heirs)

    def enrol(self, applications: Array) -> None:
        """Enrol these applications' usable captures, and give up the others."""
        numbers = self.captures_of(applications)
        owners, usable = self.application_of(numbers), self.captures.fault[numbers - HELD] == b""
        new_numbers = self.gallery.end + len(self.enrolling) + np.cumsum(usable) - 1
        enrolled, firsts, counts = np.unique(owners[usable], return_index=True, return_counts=True)
        self.applications.state[enrolled] = State.ENROLLED
        self.applications.first[enrolled] = new_numbers[usable][firsts]
        self.applications.count[enrolled] = counts
        records = self.records
        moved = Records(records.templates(numbers[usable]), records.labels(numbers[usable]))
        self.enrolling = Records.join([self.enrolling, moved]) if len(self.enrolling) else moved
        self._release(numbers, np.where(usable, new_numbers, self.applications.first[owners]))
        self._renumber(numbers[usable], new_numbers[usable])
        self.close_gaps()

    def _renumber(self, old: Array, new: Array) -> None:
        """`old` is in order."""
        matches = self.matches
        probe, gallery = (looked_up(end, old, new) for end in (matches.probe, matches.gallery))
        self.matches = replace(matches, probe=probe, gallery=gallery)

    def close_gaps(self) -> None:
        """Forget the new captures that have left already, so that they are never stored."""
        first_new = HELD + self.held.end
        old = first_new + np.arange(len(self.holding))
        kept = self.captures.application[self.held.end :] > 0
        if kept.all():
            return
        new = np.where(kept, first_new + np.cumsum(kept) - 1, self.living(old))
        new = np.where(kept, new, looked_up(new, old[kept], new[kept]))

        def renumbered(numbers: Iterable[int]) -> list[int]:
            return [int(new[n - first_new]) if n >= first_new else n for n in numbers]

        def moved(subject: MarkedSubject) -> MarkedSubject:
            return subject._replace(numbers=tuple(renumbered(subject.numbers)))

        self._renumber(old, new)
        self.rulings = replace(self.rulings, candidate=looked_up(self.rulings.candidate, old, new))
        self.marks = [
            replace(mark, a=moved(mark.a), b=moved(mark.b))
            if max(*mark.a.numbers, *mark.b.numbers) >= first_new
            else mark
            for mark in self.marks
        ]
        stored = [number for number in self.departed if number < first_new]
        heirs = renumbered(self.departed[number] for number in stored)
        self._set_departed(dict(zip(stored, heirs, strict=True)))
        self.captures = self.captures[np.append(np.ones(self.held.end, bool), kept)]
        self.holding = self.holding[kept]

    def erase(self, applications: Array, enrolled: Array) -> None:
        """Erase these applications and the earlier ones that they superseded, and remember the
        captures that they and the `enrolled` records had by their digests.

        Whoever matched these people and was not cleared stays held.
        """
        held = self.captures_of(applications)
        numbers = np.append(enrolled, held)
        everyone = np.arange(len(self.applications))
        gone = np.flatnonzero(np.isin(self.standing(everyone), applications[applications > 0]))
        self.applications.state[gone] = State.ERASED
        # A digest of labels alone would confirm a guess at the name.
        self.applications.digest[gone[~self.applications.has_bits[gone]]] = b""
        self.rulings = self.rulings[~np.isin(self.rulings.application, gone)]
        matches = self.matches
        ends = np.array([self.living(matches.probe), self.living(matches.gallery)])
        is_erased = np.isin(ends, numbers)
        # An impostor may have sent the very capture of someone who stays enrolled.
        copied = (matches.differing == 0) & (matches.valid > 0)
        copied &= ((ends >= 0) & (ends < HELD) & ~is_erased).any(axis=0)
        templates = self.records.templates(np.append(enrolled, np.setdiff1d(held, ends[:, copied])))
        digests = capture_digests(templates[templates.valid_bits > 0])
        self.tombstones = Tombstones(np.union1d(self.tombstones.digest, digests))
        # The enrolled stand before every applicant in line, and a match holds only the later.
        places = np.where(ends >= HELD, self.applications.place[self.application_of(ends)], 0)
        holds_other = np.where(is_erased[0], places[0] < places[1], places[1] < places[0])
        remembered = holds_other & ~is_erased.all(axis=0) & ~matches.cleared
        self.matches = matches[~is_erased.any(axis=0) | remembered]
        self._release(held, np.full(len(held), -1))

    def redact(self, redactor: Redactor) -> None:
        """A fault may quote the name of a file."""

        def redacted(column: Array) -> Array:
            distinct, indexes = np.unique(column, return_inverse=True)
            return as_labels(redactor.redact_all(texts(distinct)))[indexes]

        self.captures = replace(self.captures, fault=redacted(self.captures.fault))
        self.rulings = replace(self.rulings, reason=redacted(self.rulings.reason))
