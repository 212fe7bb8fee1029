"""The names that an erasure takes out of results.

The gallery keeps no erased name. But a result has each record's labels as they then were, so it
shows by itself which of its names are of people who are gone.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuiris.core.erasure import ERASED, Redactor
from gpuiris.core.errors import InputError
from gpuiris.core.records import among, as_labels, texts
from gpuiris.core.templates import Array
from gpuiris.formats.own_tables import read_table
from gpuiris.formats.tables import Table
from gpuiris.gallery.register import Register

ID_COLUMNS = ("id", "id_a", "id_b", "other_id_a", "other_id_b")
SUBJECT_COLUMNS = ("subject", "subject_a", "subject_b")
COMMON_DIGITS = 4  # a number that is no longer may as well be a date, a count or a score


def is_distinctive(label: str) -> bool:
    return len(label) > COMMON_DIGITS or not label.isdecimal()


def is_in(column: Array, names: set[str]) -> Array:
    return np.array([cell in names for cell in column.tolist()], bool)


@dataclass(frozen=True)
class Erased:
    """`unnamed` has those of the `ids` whose records had no subject, and so went by their ids."""

    ids: set[str] = field(default_factory=set)
    subjects: set[str] = field(default_factory=set)
    unnamed: set[str] = field(default_factory=set)

    def __or__(self, other: Erased) -> Erased:
        return Erased(
            self.ids | other.ids, self.subjects | other.subjects, self.unnamed | other.unnamed
        )

    @cached_property
    def names(self) -> set[str]:
        """As a column of subjects has them."""
        return self.subjects | self.unnamed

    @cached_property
    def labels(self) -> set[str]:
        return self.ids | self.names

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor(self.labels)

    @cached_property
    def distinctive(self) -> Redactor:
        """For text that also holds numbers of other kinds."""
        return Redactor(filter(is_distinctive, self.labels))

    def taken_from(self, table: Table) -> Table:
        """The decision on another applicant stands, though its candidate can no longer be named."""
        named = np.zeros(len(table), bool)
        for columns, names in ((ID_COLUMNS, self.ids), (SUBJECT_COLUMNS, self.names)):
            for column in table.columns.keys() & columns:
                named |= is_in(table[column], names)
        table = table.where(~named)
        if "candidate" in table.columns:
            table.candidate[is_in(table.candidate, self.names)] = ERASED
        if "reason" in table.columns:  # it may quote the name of a file
            reasons, indexes = np.unique(table.reason, return_inverse=True)
            table.reason[:] = np.array(self.distinctive.redact_all(reasons), str)[indexes]
        return table


def _joined(ids: Array, names: Array) -> Array:
    return np.strings.add(np.strings.add(ids, b"\xff"), names)  # that byte is never in UTF-8


class LivingLabels:
    """The labels that the enrolled and held records have, or had before they were relabelled.

    A subject with no record left counts as erased if it is among the `named`, or if anyone has been
    erased. Otherwise its records were removed by id, and it may be captured again.
    """

    def __init__(self, register: Register, named: Container[str] = ()) -> None:
        parts = [(labels.ids, labels.names) for _, labels in register.all_labels()]
        entries = register.journal.entries
        relabelled = [change for entry in entries for change in entry.relabelled]
        numbers = register.living(np.array([number for number, _, _ in relabelled], np.int64))
        ids = register.records.labels(numbers[numbers >= 0]).ids
        former = as_labels(subject for _, subject, _ in relabelled)[numbers >= 0]
        parts.append((ids, np.where(former == b"", ids, former)))
        ids, names = map(np.concatenate, zip(*parts, strict=True))
        self._ids, self._names, self._both = map(np.sort, (ids, names, _joined(ids, names)))
        self._named, self._any_erasure = named, any(entry.erasure for entry in entries)
        self.removed = int(np.count_nonzero(ids == b""))

    def are_gone(self, ids: Array, names: Array | None) -> Array:
        """Which of these records, as a result's columns give them, have been removed. Release
        0.1.0 wrote no `names`."""
        encoded = as_labels(ids.tolist())
        if names is None:
            return ~among(encoded, self._ids)
        return ~among(_joined(encoded, as_labels(names.tolist())), self._both)

    def unused(self, erased: Erased) -> Erased:
        """Less the labels that someone else has."""

        def absent(labels: set[str], used: Array) -> set[str]:
            encoded = as_labels(labels)
            return set(texts(encoded[~among(encoded, used)]))

        names = absent(erased.names, self._names)
        return Erased(
            absent(erased.ids, self._ids), erased.subjects & names, erased.unnamed & names
        )

    def gone_from(self, pieces: Iterable[Table], id_column: str, name_column: str) -> Erased:
        """The labels in a table of the gallery's records that nobody has any more."""
        ids, subjects, unnamed = set(), set(), set()
        for table in pieces:
            named = name_column in table.columns
            gone = table.where(self.are_gone(table[id_column], table.columns.get(name_column)))
            names = gone[name_column if named else id_column]
            for record_id, name in zip(gone[id_column].tolist(), names.tolist(), strict=True):
                ids.add(record_id)
                if name == record_id:
                    unnamed.add(name)
                elif self._any_erasure or name in self._named:
                    subjects.add(name)
        return self.unused(Erased(ids, subjects, unnamed))

    def gone_from_run(self, folder: Path) -> Erased:
        """Nobody, if the run has no readable `status.csv`."""
        try:
            return self.gone_from(read_table(folder / "status.csv", ["id"]), "id", "subject")
        except InputError:
            return Erased()
