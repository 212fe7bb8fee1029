"""The tables of the register, and their files.

The first file holds what concerns the applications that are or were held. Each further one holds
a run of all the applications, so that a night's change rewrites only a few of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from gpuiris.core.columns import Columns
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery.manifest import RESTORE, Origin
from gpuiris.gallery.store import Store
from gpuiris.gallery.stored_file import StoredFile

FILE_APPLICATIONS = 1 << 16
DIGEST = "S16"

Table = TypeVar("Table", bound=Columns)


class State(IntEnum):
    """Of an application. The first two are *held*; a reviewer has confirmed a closed duplicate."""

    OPEN = 0
    CLOSED = 1
    ENROLLED = 2
    SUPERSEDED = 3
    ERASED = 4


@dataclass(frozen=True)
class Applications(Columns):
    """Row n is application n. Row 0 is never used, so that 0 can mean none.

    `digest` covers the labels and bits as they were given, and `has_bits` says whether any of those
    was valid. `time` is in seconds. `place` is
    the applicant's place in line: the number of their first application. `successor` is the one
    that has superseded this. Once enrolled, it has `count` enrolment numbers from `first` on.
    `searched_as` is an index into the register's `searches`.
    """

    digest: Array
    has_bits: Array
    time: Array
    state: Array
    place: Array
    successor: Array
    first: Array
    count: Array
    searched_as: Array

    @classmethod
    def new(cls, numbers: Array, digests: Array, time: int, state: State) -> Applications:
        def each(value: int, dtype: type = np.int64) -> Array:
            return np.full(len(numbers), value, dtype)

        return cls(
            digests.astype(DIGEST),
            has_bits=each(False, bool),
            time=each(time),
            state=each(state, np.uint8),
            place=numbers.astype(np.int64),
            successor=each(0),
            first=each(0),
            count=each(0, np.int32),
            searched_as=each(0, np.int32),
        )


@dataclass(frozen=True)
class Captures(Columns):
    """A row for each held number: its `application`, or 0 once it is gone; and its `fault`, which
    is why it is unusable, or empty."""

    application: Array
    fault: Array


@dataclass(frozen=True)
class Matches(Columns):
    """The columns of `Hits`, each pair's `doubt`, and whether marks have `cleared` it."""

    probe: Array
    gallery: Array
    differing: Array
    valid: Array
    shift: Array
    doubt: Array
    cleared: Array

    @classmethod
    def of(cls, hits: Hits, doubts: Array) -> Matches:
        columns: list[Array] = [*hits.columns(), doubts.astype(np.uint8), np.zeros(len(hits), bool)]
        return cls(*columns)

    @property
    def hits(self) -> Hits:
        return Hits(self.probe, self.gallery, self.differing, self.valid, self.shift)

    def touching(self, numbers: Array) -> Array:
        either: Array = np.isin(self.probe, numbers) | np.isin(self.gallery, numbers)
        return either


@dataclass(frozen=True)
class Rulings(Columns):
    """Each decision on an application that has been held, oldest first. `generation` names the
    journal's entry, and `candidate` is a record's number or -1."""

    application: Array
    generation: Array
    decision: Array
    candidate: Array
    score: Array
    reason: Array


@dataclass(frozen=True)
class Tombstones(Columns):
    """The digests of erased people's captures. They know those very bits again, and no others."""

    digest: Array


def capture_digests(templates: Templates) -> Array:
    """Bits that are masked do not count, since tools fill them in different ways."""
    digests = []
    for chunk in chunks(len(templates), templates.geometry.chunk_rows):
        masks = templates.masks[chunk]
        both = np.concatenate([templates.codes[chunk] & masks, masks], axis=1)
        digests += [xxhash.xxh3_128_digest(capture.tobytes()) for capture in both]
    return np.array(digests, DIGEST)


def _blank_files() -> list[Store]:
    numbers, text = np.empty(0, np.int64), np.empty(0, "S1")
    tables = (
        Captures(numbers, text),
        Matches.of(Hits.join([]), numbers),
        Rulings(numbers, numbers, text, numbers, np.empty(0), text),
        Tombstones(np.empty(0, DIGEST)),
    )
    unused = Applications.new(np.zeros(1), np.zeros(1, DIGEST), 0, State.ERASED)
    return [_store(tables), _store([unused])]


def _store(tables: Sequence[Columns], note: Any = None) -> Store:
    arrays = {
        f"{type(table).__name__.lower()}.{name}": column
        for table in tables
        for name, column in table.columns().items()
    }
    return Store(arrays, note)


def open_files(folder: Path, names: Sequence[str]) -> list[Store]:
    """A gallery that has no such files has an empty register."""
    digests = (name.removeprefix("register-").removesuffix(".h5") for name in names)
    return [
        StoredFile(folder / name, RESTORE, digest).open()
        for name, digest in zip(names, digests, strict=True)
    ] or _blank_files()


def read_table(kind: type[Table], files: Sequence[Store]) -> Table:
    """A copy, which may be changed."""
    names = [f"{kind.__name__.lower()}.{field.name}" for field in fields(kind)]
    return kind.join(kind(*map(file.read, names)) for file in files)


def write_files(
    folder: Path,
    tables: Sequence[Columns],
    applications: Applications,
    note: Any,
    present: Sequence[str],
    origin: Origin,
) -> tuple[str, ...]:
    """Write the files that are not `present` already, and return the names of all."""
    runs = chunks(len(applications), FILE_APPLICATIONS)
    names = []
    for store in [_store(tables, note), *(_store([applications[rows]]) for rows in runs)]:
        names.append(f"register-{store.digest}.h5")
        if names[-1] not in present:
            store.write(folder / names[-1], origin._replace(part=len(names) - 1))
    return tuple(names)
