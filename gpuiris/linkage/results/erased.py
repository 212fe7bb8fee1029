"""The names that an erasure takes out of results."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuiris.core.erasure import ERASED, Redactor
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table

ID_COLUMNS = ("id", "id_a", "id_b", "other_id_a", "other_id_b", "probe_id", "gallery_id")
SUBJECT_COLUMNS = ("subject", "subject_a", "subject_b", "gallery_subject")
LABEL_COLUMNS = (*ID_COLUMNS, *SUBJECT_COLUMNS, "candidate", "reason", "reviewer")


def _among(column: Array, names: frozenset[str]) -> Array:
    return np.array([cell in names for cell in column.tolist()], bool)


@dataclass(frozen=True)
class Erased:
    """`subjects` includes the id of each erased record that had no subject."""

    ids: frozenset[str]
    subjects: frozenset[str]

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor(self.ids | self.subjects)

    def is_subject(self, column: Array) -> Array:
        return _among(column, self.subjects)

    def in_rows(self, table: Table) -> Array:
        """Which rows of a table name an erased record or subject."""
        named = np.zeros(len(table), bool)
        for columns, names in ((ID_COLUMNS, self.ids), (SUBJECT_COLUMNS, self.subjects)):
            for column in table.columns.keys() & columns:
                named |= _among(table[column], names)
        return named

    def taken_from(self, table: Table) -> Table:
        """The decision on another applicant stands, though its candidate can no longer be named."""
        table = table.where(~self.in_rows(table))
        if "candidate" in table.columns:
            table.candidate[self.is_subject(table.candidate)] = ERASED
        return table

    def with_records_in(self, table: Table) -> "Erased":
        """With the ids that a table of `id` and `subject` gives to the erased subjects."""
        ids = table.id[self.is_subject(table.subject)].tolist()
        return Erased(self.ids | frozenset(ids), self.subjects)
