"""The tables of a de-duplication, derived from its matching pairs in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from gpuiris.core.records import EYE_NAMES, Labels
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.tables import Table
from gpuiris.linkage.marks import Mark, marked_subjects
from gpuiris.linkage.status import FairChance, status_counts, statuses
from gpuiris.linkage.subjects import Duplicates, Evidence, Subjects, score_records
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.setup import Setup

MAX_RECHECKED = 256  # records of one eye; a larger set is a placeholder, not a person


class Groups:
    """Connected components, fed edges a batch at a time. A group is named by its least member."""

    def __init__(self, count: int) -> None:
        self.of = np.arange(count)

    def link(self, one: Array, other: Array) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        ends = np.array([self.of[one], self.of[other]])
        ends = ends[:, ends[0] != ends[1]]
        if ends.size:
            names, places = np.unique(ends, return_inverse=True)
            edges = coo_array(
                (np.ones(ends.shape[1], bool), tuple(places.reshape(2, -1))), (len(names),) * 2
            )
            _, firsts, joined = np.unique(
                connected_components(edges, directed=False)[1], True, True
            )
            renamed = np.arange(len(self.of))
            renamed[names] = names[firsts][joined]
            self.of = renamed[self.of]


class Findings:
    """Each table comes in pieces, at least one. Records removed by now are left out."""

    def __init__(
        self,
        setup: Setup,
        checkpoint: Checkpoint,
        eyes: str,
        same_side: bool,
        marks: Sequence[Mark] = (),
    ) -> None:
        self._plan, self._checkpoint, self._need_both = setup, checkpoint, eyes == "both"
        fair_chance = FairChance(setup)
        parts = [
            (
                s.labels(),
                np.array(s.valid_bits),
                fair_chance(s.templates(fair_chance.doubtful(s.valid_bits))),
            )
            for s in setup.gallery.segments()
        ]
        labels, valid_bits, fair = zip(*parts, strict=True)
        self.labels, self._fair = Labels.join(labels), np.concatenate(fair)
        self._live = self.labels.ids != b""
        self.subjects = Subjects(self.labels, np.concatenate(valid_bits))
        self.evidence = Duplicates(setup, self.subjects, self.hits, same_side)
        self._marks = marked_subjects(marks, self.subjects)
        self.watch: Callable[[Evidence], None] | None = None  # is shown the first pass's duplicates
        self._eye_of = 3 * self.subjects.of + self.labels.eyes
        self._same_eye, self.groups = Groups(len(self.labels)), Groups(len(self.labels))
        self._matched = np.zeros(len(self.labels), bool)
        self.counts = {"templates": int(self._live.sum()), "pairs": 0}
        self.counts["subjects"] = int(
            (self._live & (self.subjects.of == np.arange(len(self._live)))).sum()
        )
        for hits in self.hits():
            self.counts["pairs"] += len(hits)
            across = self.subjects.of[hits.probe] != self.subjects.of[hits.gallery]
            # Two covered captures that match each other show nothing about other subjects.
            for ends in (hits.probe, hits.gallery):
                self._matched[ends[across | self._fair[ends]]] = True
            own = hits[self._eye_of[hits.probe] == self._eye_of[hits.gallery]]
            self._same_eye.link(own.probe, own.gallery)
        self.counts |= status_counts(statuses(self._matched, self._fair)[self._live])

    def hits(self) -> Iterator[Hits]:
        for hits in self._checkpoint.hits():
            live = self._live[hits.probe] & self._live[hits.gallery]
            yield hits if live.all() else hits[live]

    def pairs(self) -> Iterator[Table]:
        ids, scoring = self.labels.ids, self._plan.goal.scoring
        for hits in chain([Hits.join([])], self.hits()):
            yield Table(id_a=ids[hits.probe], id_b=ids[hits.gallery], **hits.described(scoring))

    def status(self) -> Iterator[Table]:
        for chunk in chunks(len(self._live), 1 << 18):
            rows = chunk.start + np.flatnonzero(self._live[chunk])
            yield Table(
                id=self.labels.ids[rows], status=statuses(self._matched[rows], self._fair[rows])
            )

    def duplicates(self) -> Iterator[Table]:
        counts = dict.fromkeys(("duplicates", "swapped", "one_eye_only"), 0)
        same, different = self._marks
        self.groups.link(*same)
        for evidence in self.evidence:
            counts["one_eye_only"] += int((~evidence.both).sum())
            evidence = evidence[evidence.both] if self._need_both else evidence
            if different.size:
                size = len(self.labels)
                cleared = np.isin(
                    evidence.a * size + evidence.b, different[0] * size + different[1]
                )
                evidence = evidence[~cleared]
            self.groups.link(evidence.a, evidence.b)
            if self.watch and "duplicates" not in self.counts:
                self.watch(evidence)
            table = self.evidence.table(evidence)
            counts["duplicates"] += len(table)
            counts["swapped"] += int(table.swapped.sum())
            yield table
        # Subjects marked different can still share a cluster, through others.
        counts["contradicted_marks"] = int(np.equal(*self.groups.of[different]).sum())
        self.counts |= counts

    def clusters(self) -> Iterator[Table]:
        if "duplicates" not in self.counts:
            deque(self.duplicates(), maxlen=0)
        group = self.groups.of
        members = np.flatnonzero(np.bincount(group)[group] > 1)
        members = members[np.argsort(group[members], kind="stable")]
        names, numbers = np.unique(group[members], return_inverse=True)
        self.counts["clusters"] = len(names)
        yield Table(subject=self.subjects.names(members), cluster=numbers + 1)

    def _split_eyes(self) -> Array:
        """The records, in order of eye, of each eye whose clear records are not all linked."""
        rows = np.flatnonzero((self.labels.eyes > 0) & self._fair)
        rows = rows[np.argsort(self._eye_of[rows], kind="stable")]
        eye = self._eye_of[rows]
        split = (np.diff(eye) == 0) & (np.diff(self._same_eye.of[rows]) != 0)
        return rows[np.isin(eye, eye[1:][split])]

    def _recheck(self, rows: Array) -> None:
        """A pair that an index missed is no conflict, so score the unlinked pairs exactly."""
        eye, group = self._eye_of[rows], self._same_eye.of
        sizes = np.searchsorted(eye, eye, "right") - np.searchsorted(eye, eye)
        rows, eye = rows[sizes <= MAX_RECHECKED], eye[sizes <= MAX_RECHECKED]
        for gap in range(1, MAX_RECHECKED):
            places = np.flatnonzero(
                (eye[gap:] == eye[:-gap]) & (group[rows[gap:]] != group[rows[:-gap]])
            )
            one, other = rows[places], rows[places + gap]
            found = score_records(self._plan, one, other, self._plan.goal.min_key).probe
            if len(found):
                self._same_eye.link(one[found], other[found])

    def conflicts(self) -> Iterator[Table]:
        if not self._plan.method.exact and "conflicts" not in self.counts:
            self._recheck(self._split_eyes())
        rows, labels = self._split_eyes(), self.labels
        eye, group = self._eye_of[rows], self._same_eye.of[rows]
        order = np.lexsort((group, eye))
        rows, number = rows[order], (np.diff(group[order], prepend=-1) != 0).cumsum()
        self.counts["conflicts"] = len(np.unique(eye))
        yield Table(
            subject=labels.subjects[rows],
            eye=EYE_NAMES[labels.eyes[rows]],
            id=labels.ids[rows],
            group=number - number[np.searchsorted(eye, eye)] + 1,
        )
