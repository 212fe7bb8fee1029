"""The tables of a de-duplication, derived from its matching pairs in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from gpuiris.core.scores import Hits
from gpuiris.core.spool import Spool
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.tables import Table
from gpuiris.linkage.conflicts import find_conflicts
from gpuiris.linkage.evidence import Evidence, gather_evidence
from gpuiris.linkage.groups import Groups
from gpuiris.linkage.marks import DIFFERENT, SAME, Verdicts
from gpuiris.linkage.rule import Rule
from gpuiris.linkage.status import FairChance, status_counts, statuses
from gpuiris.linkage.subjects import Subjects
from gpuiris.search.setup import Setup

TABLE_ROWS = 1 << 16  # in one piece of a table that has a row for each record


class Findings:
    """Everything is computed when it is first needed, so the tables may be read in any order.

    `hits()` gives the matching pairs of live records, in pieces. Each table comes in pieces too,
    at least one. What does not fit in memory goes to unnamed files in the folder `scratch`.
    """

    def __init__(
        self,
        setup: Setup,
        hits: Callable[[], Iterator[Hits]],
        rule: Rule,
        scratch: Path | None = None,
    ) -> None:
        self.setup, self.hits, self.rule, self._scratch = setup, hits, rule, scratch
        self.subjects = Subjects(setup.gallery)
        self.verdicts = Verdicts([*setup.gallery.marks(), *rule.marks], self.subjects)

    # Records

    @cached_property
    def _fair(self) -> Array:
        return FairChance(self.setup).of_gallery(self.setup.gallery)

    @cached_property
    def _matched(self) -> Array:
        matched = np.zeros(self.setup.gallery.end, bool)
        for hits in self.hits():
            across = self.subjects.of(hits.probe) != self.subjects.of(hits.gallery)
            # Two covered captures that match each other show nothing about other subjects.
            for numbers in (hits.probe, hits.gallery):
                matched[numbers[across | self._fair[numbers]]] = True
        return matched

    def _statuses(self) -> Iterator[tuple[Array, Array]]:
        """The live records' numbers and statuses, in pieces."""
        for chunk in chunks(self.setup.gallery.end, TABLE_ROWS):
            numbers = chunk.start + np.flatnonzero(self.subjects.live[chunk])
            yield numbers, statuses(self._matched[numbers], self._fair[numbers])

    @cached_property
    def _conflicts(self) -> tuple[Table, int]:
        return find_conflicts(self.setup, self.subjects, self.hits(), self._fair)

    # Subjects

    @cached_property
    def _spooled_evidence(self) -> Spool:
        pieces = gather_evidence(self.setup, self.subjects, self.hits, bool(self.rule.same_side))
        return Spool((piece.columns() for piece in pieces), self._scratch)

    def _matching_subjects(self) -> Iterator[Evidence]:
        return map(Evidence.of_columns, self._spooled_evidence)

    def evidence(self) -> Iterator[Evidence]:
        """The pairs of subjects that are duplicates by the rule, and have not been cleared."""
        for evidence in self._matching_subjects():
            kept = ~self.verdicts.has(evidence.a, evidence.b, DIFFERENT)
            yield evidence[kept & evidence.both_eyes if self.rule.eyes == "both" else kept]

    @cached_property
    def groups(self) -> Groups:
        """The clusters of subjects."""
        groups = Groups()
        groups.link(*self.verdicts.pairs(SAME))
        for evidence in self.evidence():
            groups.link(evidence.a, evidence.b)
        return groups

    @cached_property
    def counts(self) -> dict[str, int]:
        counts = Counter(
            templates=int(self.subjects.live.sum()),
            pairs=sum(map(len, self.hits())),
            subjects=self.subjects.count,
        )
        for _, named in self._statuses():
            counts.update(status_counts(named))
        for evidence in self.evidence():
            counts["duplicates"] += len(evidence)
            counts["swapped"] += int(evidence.swapped(self.subjects).sum())
        for evidence in self._matching_subjects():
            counts["one_eye_only"] += int((~evidence.both_eyes).sum())
        # Subjects marked different can still share a cluster, through others.
        a, b = self.verdicts.pairs(DIFFERENT)
        counts["contradicted_marks"] = int((self.groups.of(a) == self.groups.of(b)).sum())
        counts["clusters"] = len(np.unique(self.groups.names))
        counts["conflicts"] = self._conflicts[1]
        return dict(counts)

    # Tables

    def pairs(self) -> Iterator[Table]:
        ids, scoring = self.setup.gallery.ids, self.setup.goal.scoring
        for hits in chain([Hits.join([])], self.hits()):
            yield Table(id_a=ids(hits.probe), id_b=ids(hits.gallery), **hits.described(scoring))

    def status(self) -> Iterator[Table]:
        for numbers, named in self._statuses():
            yield Table(id=self.setup.gallery.ids(numbers), status=named)

    def duplicates(self) -> Iterator[Table]:
        for evidence in self.evidence():
            yield evidence.table(self.setup, self.subjects)

    def clusters(self) -> Iterator[Table]:
        order = np.argsort(self.groups.names, kind="stable")
        _, numbers = np.unique(self.groups.names[order], return_inverse=True)
        yield Table(subject=self.subjects.names(self.groups.members[order]), cluster=numbers + 1)

    def conflicts(self) -> Iterator[Table]:
        yield self._conflicts[0]
