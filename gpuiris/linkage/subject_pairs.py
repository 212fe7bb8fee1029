"""Pairs of subjects with their evidence and their marks: duplicate, doubtful or cleared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuiris.core.records import Labels
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.linkage.decisions import Grounds, grounds_in
from gpuiris.linkage.doubts import DOUBTS, NO_DOUBT
from gpuiris.linkage.evidence import Evidence
from gpuiris.linkage.marks import DIFFERENT, SAME, Verdicts

LabelsOf = Callable[[Array], Labels]


@dataclass(frozen=True)
class SubjectPairs:
    evidence: Evidence
    verdicts: Verdicts

    def __getitem__(self, rows: Array) -> "SubjectPairs":
        return SubjectPairs(self.evidence[rows], self.verdicts)

    def _column(self, name: str) -> Array:
        return self.verdicts.column(name, self.evidence.a, self.evidence.b)

    @cached_property
    def marks(self) -> Array:
        return self._column("mark")

    @cached_property
    def cleared(self) -> Array:
        cleared: Array = self.marks == DIFFERENT
        return cleared

    @cached_property
    def duplicate(self) -> Array:
        """Only these pairs accuse anyone, or link a cluster."""
        undoubted = self.evidence.doubt == NO_DOUBT
        duplicate: Array = (undoubted & ~self.cleared) | (self.marks == SAME)
        return duplicate

    @cached_property
    def doubtful(self) -> Array:
        doubtful: Array = ~self.duplicate & ~self.cleared
        return doubtful

    def grounds(self, scoring: Scoring) -> tuple[Grounds, Grounds]:
        """What the pairs that are not cleared mean for subject `a`, and for subject `b`."""
        evidence = self.evidence[~self.cleared]
        with np.errstate(invalid="ignore"):  # the masks of a marked pair may not overlap
            scores = scoring.score(evidence.best.differing, evidence.best.valid)
        return grounds_in(evidence, scores, self.marks[~self.cleared])

    def _table(self, scoring: Scoring, labels: LabelsOf, **more: Array) -> Table:
        columns = self.evidence.table(scoring, labels).columns
        return Table(**columns, mark=self.marks, reviewer=self._column("reviewer"), **more)

    def duplicates_table(self, scoring: Scoring, labels: LabelsOf) -> Table:
        return self[self.duplicate]._table(scoring, labels)

    def doubtful_table(self, scoring: Scoring, labels: LabelsOf) -> Table:
        doubtful = self[self.doubtful]
        return doubtful._table(scoring, labels, doubt=DOUBTS[doubtful.evidence.doubt])

    def review_table(
        self, scoring: Scoring, labels: LabelsOf, cluster: Array, joined: Array
    ) -> Table:
        """All the pairs, as `PairsPiece` wants them. `cluster` is that of subject `a`, and
        `joined` says whether subject `b` is in it too."""
        blank, zeros = np.full(len(cluster), ""), np.zeros(len(cluster), np.int64)
        return self._table(
            scoring,
            labels,
            doubt=DOUBTS[self.evidence.doubt],
            other_shift=self.evidence.other.shift,
            cluster=cluster * self.duplicate,
            contradicted=self.cleared & joined,
            note=self._column("note"),
            history=self._column("history"),
            application_a=zeros,
            application_b=zeros,
            other_unusable=zeros > 0,
            presented=blank,
            evidence=blank,
        )
