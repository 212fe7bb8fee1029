"""From matching pairs of records and reviewers' marks to people: every table and decision."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from gpuiris.core.records import LEFT, RIGHT
from gpuiris.core.scores import Hits
from gpuiris.core.spool import Spool
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.marks import DIFFERENT, SAME
from gpuiris.linkage import decisions
from gpuiris.linkage.decisions import RECAPTURE, REVIEW, Grounds
from gpuiris.linkage.evidence.conflicts import Conflicts
from gpuiris.linkage.evidence.doubts import DOUBTS, ONLY_A_MARK, ONLY_TOGETHER, RECORD_GONE
from gpuiris.linkage.evidence.groups import Groups
from gpuiris.linkage.evidence.status import UNUSABLE, seen_in_matches, statuses
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.linkage.evidence.weighing import Evidence, gather_evidence, marked_pairs
from gpuiris.linkage.marks.verdicts import DISPUTED, Verdicts
from gpuiris.linkage.rule import Rule
from gpuiris.linkage.subject_pairs import SubjectPairs
from gpuiris.search.presentations import way_names, without_ways
from gpuiris.search.setup import Setup

TABLE_ROWS = 1 << 16  # in one piece of a table that has a row for each record


class Findings:
    """`matches` gives the matching pairs of live records with their doubts, in pieces, and is read
    once. `flags` has the `Seen` flags that each record has whatever it matches.

    Each table comes in pieces too, at least one. What does not fit in memory goes to unnamed files
    in the folder `scratch`.
    """

    def __init__(
        self,
        setup: Setup,
        subjects: Subjects,
        matches: Iterable[tuple[Hits, Array]],
        flags: Array,
        verdicts: Verdicts,
        rule: Rule,
        scratch: Path | None = None,
    ) -> None:
        self.setup, self.subjects, self.verdicts, self.rule = setup, subjects, verdicts, rule
        self.scoring, self._flags = setup.goal.scoring, flags
        self._matches = Spool(([*hits.columns(), doubts] for hits, doubts in matches), scratch)
        self._evidence = Spool((piece.columns() for piece in self._gather_evidence()), scratch)

    # Records

    def matches(self) -> Iterator[tuple[Hits, Array]]:
        for *columns, doubts in self._matches:
            yield Hits(*columns), doubts

    def within_subject(self, hits: Hits) -> Array:
        within: Array = self.subjects.of(hits.probe) == self.subjects.of(hits.gallery)
        return within

    @cached_property
    def seen(self) -> Array:
        """Each record's `Seen` flags."""
        seen = self._flags.copy()
        for hits, doubts in self.matches():
            flags = seen_in_matches(self.within_subject(hits), doubts)
            for flag in np.unique(flags):
                seen[hits.probe[flags == flag]] |= flag
                seen[hits.gallery[flags == flag]] |= flag
        return seen

    def usable(self, numbers: Array) -> Array:
        usable: Array = self._flags[numbers] & UNUSABLE.value == 0
        return usable

    def faults(self, numbers: Array) -> Array:
        """Why each of these records is unusable."""
        return statuses(self._flags[numbers])[1]

    def live_numbers(self) -> Iterator[Array]:
        for chunk in self.subjects.chunks(TABLE_ROWS):
            yield chunk.start + np.flatnonzero(self.subjects.live[chunk])

    def stored_numbers(self, numbers: Array) -> Array:
        """The numbers that the gallery knows these records by."""
        return numbers

    def applications(self, numbers: Array) -> Array:
        """The application that each record came in, where that matters; else 0."""
        return np.zeros(len(numbers), np.int64)

    @cached_property
    def conflicts(self) -> Conflicts:
        pairs = (hits for hits, _ in self.matches())
        return Conflicts(self.setup, self.subjects, pairs, self.usable)

    # Pairs of subjects

    def _gather_evidence(self) -> Iterator[Evidence]:
        a, b = self.verdicts.joining_pairs()
        marked = marked_pairs(self.setup, self.subjects, a, b), np.full(len(a), ONLY_A_MARK, "u1")
        same_side = bool(self.rule.same_side)
        for evidence in gather_evidence(
            self.setup, self.subjects, lambda: chain(self.matches(), [marked]), same_side
        ):
            matching = np.array([evidence.pairs > 0, ~np.isnan(evidence.second_score)]).T
            scores = np.where(matching, evidence.normalised_scores(self.scoring), np.nan)
            sides = self.subjects.eyes[np.array([evidence.best.probe, evidence.best.gallery])]
            sides = (sides * (evidence.doubt != RECORD_GONE)).T
            self.verdicts.weigh(evidence.a, evidence.b, scores, sides, self.setup.goal.threshold)
            yield evidence

    def all_subject_pairs(self) -> Iterator[SubjectPairs]:
        for columns in self._evidence:
            yield SubjectPairs(Evidence.of_columns(columns), self.verdicts)

    def subject_pairs(self) -> Iterator[SubjectPairs]:
        """The pairs that the rule on eyes lets through, cleared and doubtful ones included."""
        for pairs in self.all_subject_pairs():
            if self.rule.eyes == "both":
                yield pairs[pairs.evidence.both_eyes | np.isin(pairs.marks, (SAME, DISPUTED))]
            else:
                yield pairs

    @cached_property
    def groups(self) -> Groups:
        """The clusters of subjects."""
        groups = Groups()
        for pairs in self.subject_pairs():
            groups.link(pairs.evidence.a[pairs.duplicate], pairs.evidence.b[pairs.duplicate])
        return groups

    @cached_property
    def cluster_names(self) -> Array:
        """The groups in the order in which `clusters.csv` numbers them."""
        return np.unique(self.groups.names)

    @cached_property
    def contradicted(self) -> Array:
        """(2, count): subjects that are marked different, and share a cluster through others."""
        pairs = self.verdicts.pairs(DIFFERENT)
        return pairs[:, self.groups.of(pairs[0]) == self.groups.of(pairs[1])]

    # Subjects

    def _grounds_in_pairs(self) -> Iterator[Grounds]:
        for pairs in self.subject_pairs():
            yield from pairs[~pairs.cleared].grounds(self.scoring)

    def _grounds(self) -> Iterator[Grounds]:
        subjects = self.subjects
        yield from self._grounds_in_pairs()
        several_people = b"the captures are of different eyes: several people may share the name"
        yield Grounds.without_candidate(self.conflicts.mixed, REVIEW, several_people)
        for numbers in subjects.buckets():
            usable = self.usable(numbers)
            rows = decisions.unusable_eyes(subjects.of(numbers), subjects.eyes[numbers], usable)
            bad = numbers[rows]
            yield Grounds.without_candidate(subjects.of(bad), RECAPTURE, self.faults(bad))
        for hits, doubts in self.matches():
            crossed = subjects.eyes[hits.probe] * subjects.eyes[hits.gallery] == LEFT * RIGHT
            crossed &= self.within_subject(hits)
            yield decisions.left_matches_right(subjects.of(hits.probe[crossed]), doubts[crossed])

    @cached_property
    def decided(self) -> Grounds:
        """The deciding ground of each subject who has one."""
        return decisions.strongest(self._grounds())

    # Tables

    def pairs(self) -> Iterator[Table]:
        labels = self.subjects.records.labels
        for hits, doubts in chain([(Hits.join([]), np.empty(0, np.uint8))], self.matches()):
            hits, doubts = hits[doubts != ONLY_TOGETHER], doubts[doubts != ONLY_TOGETHER]
            yield Table(
                id_a=labels(hits.probe).ids,
                id_b=labels(hits.gallery).ids,
                **without_ways(hits).described(self.scoring),
                doubt=DOUBTS[doubts],
                **({"presented": way_names(hits)} if self.rule.evasion else {}),
            )

    def status(self, only: bytes | None = None) -> Iterator[Table]:
        """Every record, or `only` those with one status."""
        for numbers in self.live_numbers():
            names, reasons = statuses(self.seen[numbers])
            rows = slice(None) if only is None else names == only
            labels = self.subjects.records.labels(numbers[rows])
            yield Table(
                id=labels.ids, status=names[rows], subject=labels.names, reason=reasons[rows]
            )

    def duplicates(self) -> Iterator[Table]:
        for pairs in self.subject_pairs():
            yield pairs.duplicates_table(self.scoring, self.subjects.records.labels)

    def doubtful(self) -> Iterator[Table]:
        for pairs in self.subject_pairs():
            yield pairs.doubtful_table(self.scoring, self.subjects.records.labels)

    def clusters(self) -> Iterator[Table]:
        order = np.argsort(self.groups.names, kind="stable")
        yield Table(
            subject=self.subjects.names(self.groups.members[order]),
            cluster=np.searchsorted(self.cluster_names, self.groups.names[order]) + 1,
        )

    def decisions(self) -> Iterator[Table]:
        for numbers in self.live_numbers():
            found = decisions.decided(self.decided, numbers[self.subjects.of(numbers) == numbers])
            yield decisions.decisions_table(found, self.subjects.names, "unique")
