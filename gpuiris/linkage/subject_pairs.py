"""Pairs of subjects with their evidence and their marks: duplicate, doubtful or cleared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gpuiris.core.records import Labels
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.marks import DIFFERENT, SAME
from gpuiris.linkage.decisions import Grounds, grounds_in
from gpuiris.linkage.evidence.doubts import DOUBTS, NO_DOUBT
from gpuiris.linkage.evidence.weighing import Evidence, scores_of
from gpuiris.linkage.marks.verdicts import Verdicts

LabelsOf = Callable[[Array], Labels]


@dataclass(frozen=True)
class SubjectPairs:
    evidence: Evidence
    verdicts: Verdicts

    def __getitem__(self, rows: Array) -> "SubjectPairs":
        return SubjectPairs(self.evidence[rows], self.verdicts)

    def column(self, name: str) -> Array:
        return self.verdicts.column(name, self.evidence.a, self.evidence.b)

    @cached_property
    def marks(self) -> Array:
        return self.column("mark")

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
        """What each pair means for subject `a`, and for subject `b`. None may be cleared."""
        return grounds_in(self.evidence, scores_of(self.evidence.best, scoring), self.marks)

    def table(self, scoring: Scoring, labels: LabelsOf, **more: Array) -> Table:
        columns = self.evidence.table(scoring, labels).columns
        return Table(**columns, mark=self.marks, reviewer=self.column("reviewers"), **more)

    def duplicates_table(self, scoring: Scoring, labels: LabelsOf) -> Table:
        return self[self.duplicate].table(scoring, labels)

    def doubtful_table(self, scoring: Scoring, labels: LabelsOf) -> Table:
        doubtful = self[self.doubtful]
        return doubtful.table(scoring, labels, doubt=DOUBTS[doubtful.evidence.doubt])
