"""Records from several places under one numbering."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from gpuiris.core.columns import looked_up
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Array, Templates

# Enrolment numbers count from 0, and the numbers of held applicants' records from here.
HELD = 1 << 40

Rows = TypeVar("Rows", Array, Labels, Templates)


class Numbered(Protocol):
    """Records that are read by number, as a gallery's are."""

    def labels(self, numbers: Array) -> Labels: ...

    def templates(self, numbers: Array) -> Templates: ...

    def valid_bits(self, numbers: Array) -> Array: ...


@dataclass(frozen=True)
class InMemory:
    """Records that are numbered by their rows."""

    records: Records

    def labels(self, numbers: Array) -> Labels:
        return self.records.labels[numbers]

    def templates(self, numbers: Array) -> Templates:
        return self.records.templates[numbers]

    def valid_bits(self, numbers: Array) -> Array:
        return self.records.templates.valid_bits[numbers]


@dataclass(frozen=True)
class Excerpt:
    """The records of `whole` that have these `numbers`, numbered from 0 in that order."""

    whole: Numbered
    numbers: Array

    def labels(self, numbers: Array) -> Labels:
        return self.whole.labels(self.numbers[numbers])

    def templates(self, numbers: Array) -> Templates:
        return self.whole.templates(self.numbers[numbers])

    def valid_bits(self, numbers: Array) -> Array:
        return self.whole.valid_bits(self.numbers[numbers])

    def rows_of(self, numbers: Array) -> Array:
        """The excerpt's numbers for those of `whole`, or -1 for one that is not in it."""
        order = np.argsort(self.numbers)
        rows = looked_up(numbers, self.numbers[order], order)
        return np.where(np.isin(numbers, self.numbers), rows, -1)


@dataclass(frozen=True)
class Chained:
    """`parts` has each part under the number of its first record, in order from 0."""

    parts: Mapping[int, Numbered]

    def _read(
        self,
        numbers: Array,
        read: Callable[[Numbered, Array], Rows],
        join: Callable[[Sequence[Rows]], Rows],
    ) -> Rows:
        firsts = list(self.parts)
        part_of = np.searchsorted(firsts, numbers, "right") - 1
        pieces = [
            read(self.parts[firsts[part]], numbers[part_of == part] - firsts[part])
            for part in np.unique(part_of).tolist() or [0]
        ]
        if len(pieces) == 1:
            return pieces[0]
        return join(pieces)[np.argsort(np.argsort(part_of, kind="stable"))]

    def labels(self, numbers: Array) -> Labels:
        return self._read(numbers, lambda part, rows: part.labels(rows), Labels.join)

    def templates(self, numbers: Array) -> Templates:
        return self._read(numbers, lambda part, rows: part.templates(rows), Templates.join)

    def valid_bits(self, numbers: Array) -> Array:
        return self._read(numbers, lambda part, rows: part.valid_bits(rows), np.concatenate)
