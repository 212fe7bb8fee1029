"""Rebuilds the register, so that it agrees with the records that are left.

An application that has lost any part is given up whole. The register then forgets it, so that it
can be sent again. One whose captures are known to have left is never held again.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from gpuiris.core.records import Labels, texts
from gpuiris.core.templates import Array
from gpuiris.gallery import register_tables
from gpuiris.gallery.manifest import Origin
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register_tables import (
    DIGEST,
    Applications,
    Captures,
    Matches,
    Rulings,
    State,
    Table,
    Tombstones,
    open_files,
    read_table,
)
from gpuiris.gallery.salvage import Salvaged, SuspectFile
from gpuiris.gallery.staging import STAGING
from gpuiris.gallery.store import Store
from gpuiris.gallery.survey import Losses, Survey, foreign


def _table(kind: type[Table], found: Salvaged) -> tuple[Table, Array]:
    """A table, and which of its rows can be trusted."""
    names = [name for name in found.arrays if name.startswith(f"{kind.__name__.lower()}.")]
    table = read_table(kind, [Store({name: found.arrays[name] for name in names})])
    return table, np.all([found.trusted[name] for name in names], axis=0)


def _forgotten(numbers: Array) -> Applications:
    return Applications.new(numbers, np.zeros(len(numbers), DIGEST), 0, State.ERASED)


def _padded(applications: Applications, count: int) -> Applications:
    return Applications.join([applications, _forgotten(np.arange(len(applications), count))])


class RegisterRepair:
    """The newest version of each of the register's files, less the rows that are damaged."""

    def __init__(self, survey: Survey, losses: Losses) -> None:
        self._survey, self._losses = survey, losses
        self._versions: dict[int, list[SuspectFile]] = defaultdict(list)
        for file in survey.of_kind("register"):
            if file.origin is None:
                raise foreign(file.path)
            self._versions[file.origin.part].append(file)
        self._flawless: list[str] = []
        blank = open_files(survey.folder, ())
        self._captures, self._matches = (
            read_table(Captures, blank[:1]),
            read_table(Matches, blank[:1]),
        )
        self._rulings = read_table(Rulings, blank[:1])
        self._tombstones = read_table(Tombstones, blank[:1])
        self._applications = read_table(Applications, blank[1:])
        self._trusted_captures = np.zeros(0, bool)
        self._search: Any = None
        self._read_first_file()
        self._read_applications()

    def _newest(self, part: int) -> Salvaged | None:
        survey, versions = self._survey, self._versions[part]
        age = survey.age(versions[-1].name) if versions else 0
        if part < len(survey.known.register) and age < survey.known.generation:
            self._losses.causes.append(survey.absence(survey.known.register[part]))
        if not versions:
            return None
        found = versions[-1].read()
        if found.flawless:
            self._flawless.append(versions[-1].name)
        elif not all(rows.all() for rows in found.trusted.values()):
            tables = {name.split(".")[0] for name, rows in found.trusted.items() if not rows.all()}
            self._losses.causes.append(
                f"{versions[-1].path.name} is damaged in its {' and '.join(sorted(tables))}."
            )
        return found

    def _read_first_file(self) -> None:
        if not (found := self._newest(0)):
            return
        self._search = self._versions[0][-1].note
        self._captures, self._trusted_captures = _table(Captures, found)
        self._captures.application[~self._trusted_captures] = 0
        matches, trusted = _table(Matches, found)
        self._matches = matches[trusted]
        rulings, trusted = _table(Rulings, found)
        self._rulings = rulings[trusted]
        self._tombstones, trusted = _table(Tombstones, found)
        if not trusted.all():  # a damaged digest does no harm, and those beside it still serve
            versions = (_table(Tombstones, file.read())[0] for file in self._versions[0])
            self._tombstones = Tombstones(np.unique(Tombstones.join(versions).digest))

    def _read_applications(self) -> None:
        parts = max(len(self._survey.known.register), max(self._versions) + 1)
        for part in range(1, parts):
            first = (part - 1) * register_tables.FILE_APPLICATIONS
            if found := self._newest(part):
                run, trusted = _table(Applications, found)
                rows = np.flatnonzero(~trusted)
                for name, column in _forgotten(first + rows).columns().items():
                    run.columns()[name][rows] = column
                earlier = _padded(self._applications, first)[:first]
                self._applications = Applications.join([earlier, run])
        named = (
            self._captures.application,
            self._rulings.application,
            self._applications.successor,
        )
        count = 1 + max(int(numbers.max(initial=0)) for numbers in named)
        self._applications = _padded(self._applications, count)

    def numbers_given_out(self) -> Array:
        """Records' numbers that the register refers to, and that must never be used again."""
        applications, matches = self._applications, self._matches
        last_held = HELD + np.arange(len(self._captures))[-1:]
        enrolled = (applications.first + applications.count - 1)[applications.count > 0]
        return np.concatenate([enrolled, last_held, matches.probe, matches.gallery])

    def erased_unrecorded(self) -> tuple[Array, int]:
        """The digests of the captures that were erased after the known manifest, as far as they
        can be told from earlier ones; and the age of the file that has them."""
        survey, versions = self._survey, self._versions[0]
        before = [file for file in versions if file.name in survey.known.register]
        age = survey.age(versions[-1].name) if versions else 0
        knows_earlier = before or (survey.known.generation and not survey.known.register)
        if age <= survey.known.generation or not knows_earlier:
            return np.empty(0, DIGEST), 0
        digests = self._tombstones.digest
        for file in before:
            digests = np.setdiff1d(digests, _table(Tombstones, file.read())[0].digest)
        return digests, age

    def reconcile(self, held: Labels) -> Array:
        """Agree with the `held` captures. Returns the rows of those that must go."""
        applications, losses, extra = (
            self._applications,
            self._losses,
            len(held) - len(self._captures),
        )
        unowned = Captures(np.zeros(extra, np.int64), np.zeros(extra, "S1"))
        self._captures = Captures.join([self._captures, unowned])
        owners, live = self._captures.application, held.ids != b""
        unknown = live & ~np.append(self._trusted_captures, np.zeros(extra, bool))
        lost = np.isin(HELD + np.arange(len(held)), list(losses.numbers))

        def having(rows: Array) -> Array:
            return np.isin(np.arange(len(applications)), owners[rows])

        # An application's captures stand together, so one beside damaged rows may lack a part.
        damaged = np.flatnonzero(unknown[: len(self._trusted_captures)])
        beside = np.concatenate([damaged - 1, damaged + 1]).clip(0, max(len(held) - 1, 0))
        is_held = applications.state <= State.CLOSED
        departed = is_held & having(~live & ~lost)
        given_up = is_held & ~departed & (having(lost) | having(beside) | ~having(live))
        # A capture's application may also be in a part of the register that is lost.
        unknown |= live & (owners > 0) & (applications.time[owners] == 0)
        going = ~(is_held & ~departed & ~given_up)[owners]
        if len(rows := np.flatnonzero(live & (unknown | given_up[owners]))):
            losses.numbers |= set((HELD + rows).tolist())
            losses.applicants += texts(held.names[rows])
        if len(rows) or given_up.any():
            losses.causes.append("Some held applications are incomplete, and must be sent again.")

        self._matches = self._matches[
            ~self._matches.touching(HELD + np.flatnonzero(going & (live | (owners > 0))))
        ]
        owners[going], self._captures.fault[going] = 0, b""
        applications.state[departed | given_up] = State.ERASED
        self._rulings = self._rulings[applications.state[self._rulings.application] != State.ERASED]
        self._forget(given_up | self._enrolled_and_lost() | (departed & ~applications.has_bits))
        return np.flatnonzero(going & live)

    def _enrolled_and_lost(self) -> Array:
        lost, first = np.array(sorted(self._losses.numbers)), self._applications.first
        count = self._applications.count
        within = np.searchsorted(lost, first + count) - np.searchsorted(lost, first)
        wholly: Array = (count > 0) & (within == count)
        return wholly

    def _forget(self, forgotten: Array) -> None:
        """So that these applications, and those that they superseded, are not taken for repeats."""
        applications = self._applications
        while (more := forgotten[applications.successor] & ~forgotten).any():
            forgotten |= more
        applications.digest[forgotten] = b""

    def write(self, origin: Origin) -> tuple[str, ...]:
        if len(self._applications) == 1 and not len(self._tombstones) and not len(self._captures):
            return ()
        return register_tables.write_files(
            self._survey.folder / STAGING,
            (self._captures, self._matches, self._rulings, self._tombstones),
            self._applications,
            self._search,
            self._flawless,
            origin,
        )
