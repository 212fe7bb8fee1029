"""The tables of a de-duplication, derived from its matching pairs in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from gpuiris.core.records import LEFT, RIGHT
from gpuiris.core.scores import Hits
from gpuiris.core.spool import Spool
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.tables import Table
from gpuiris.linkage import decisions
from gpuiris.linkage.conflicts import find_conflicts
from gpuiris.linkage.decisions import RECAPTURE, REVIEW, Grounds
from gpuiris.linkage.doubts import DOUBTS, NO_DOUBT, ONLY_A_MARK, Doubts, Population
from gpuiris.linkage.evidence import Evidence, gather_evidence, marked_pairs
from gpuiris.linkage.groups import Groups
from gpuiris.linkage.marks import DIFFERENT, DISPUTED, SAME, Verdicts
from gpuiris.linkage.rule import Rule
from gpuiris.linkage.status import (
    UNUSABLE,
    FairChance,
    Seen,
    seen_in_matches,
    status_counts,
    statuses,
)
from gpuiris.linkage.subject_pairs import SubjectPairs
from gpuiris.linkage.subjects import Subjects
from gpuiris.search.noise import noisy_records
from gpuiris.search.setup import Setup

TABLE_ROWS = 1 << 16  # in one piece of a table that has a row for each record


class Findings:
    """Everything is computed when it is first needed, so the tables may be read in any order.

    `hits()` gives the matching pairs of live records, in pieces. `set_aside` lists the records
    that did not search. Each table comes in pieces too, at least one. What does not fit in memory
    goes to unnamed files in the folder `scratch`.
    """

    def __init__(
        self,
        setup: Setup,
        hits: Callable[[], Iterator[Hits]],
        set_aside: Array,
        rule: Rule,
        scratch: Path | None = None,
    ) -> None:
        self.setup, self.rule, self.gallery = setup, rule, setup.gallery
        self._hits, self._set_aside, self._scratch = hits, set_aside, scratch
        self.subjects = Subjects(setup.gallery)
        self.verdicts = Verdicts.in_gallery([*setup.gallery.marks(), *rule.marks], self.subjects)

    # Pairs of records

    @cached_property
    def matches(self) -> Doubts:
        """The matching pairs, each with its doubt. Two captures of one eye accuse nobody."""
        eye_of = self.subjects.eye_of
        return Doubts(
            self.setup,
            Population(self.gallery.templates, eye_of),
            self._hits,
            exempt=lambda hits: eye_of(hits.probe) == eye_of(hits.gallery),
        )

    def within_subject(self, hits: Hits) -> Array:
        within: Array = self.subjects.of(hits.probe) == self.subjects.of(hits.gallery)
        return within

    # Records

    @cached_property
    def _seen(self) -> Array:
        """Each record's `Seen` flags."""
        fair = FairChance(self.setup).of_gallery(self.gallery)
        seen: Array = ~fair * np.uint8(Seen.TOO_MASKED)
        seen[noisy_records(self.gallery, self.setup.goal)] |= np.uint8(Seen.TOO_NOISY)
        seen[self._set_aside] |= np.uint8(Seen.SET_ASIDE)
        for hits, doubts in self.matches:
            flags = seen_in_matches(self.within_subject(hits), doubts)
            for flag in np.unique(flags):
                seen[hits.probe[flags == flag]] |= flag
                seen[hits.gallery[flags == flag]] |= flag
        return seen

    def _usable(self, numbers: Array) -> Array:
        usable: Array = self._seen[numbers] & UNUSABLE.value == 0
        return usable

    def _live_numbers(self) -> Iterator[Array]:
        for chunk in chunks(self.gallery.end, TABLE_ROWS):
            yield chunk.start + np.flatnonzero(self.subjects.live[chunk])

    @cached_property
    def _conflicts(self) -> tuple[Table, int]:
        return find_conflicts(self.setup, self.subjects, self._hits(), self._usable)

    # Pairs of subjects

    @cached_property
    def _spooled_evidence(self) -> Spool:
        a, b = np.concatenate([self.verdicts.pairs(SAME), self.verdicts.pairs(DISPUTED)], axis=1)
        marked = marked_pairs(self.setup, self.subjects, a, b), np.full(len(a), ONLY_A_MARK, "u1")
        pieces = gather_evidence(
            self.setup,
            self.subjects,
            lambda: chain(self.matches, [marked]),
            bool(self.rule.same_side),
        )
        return Spool((piece.columns() for piece in pieces), self._scratch)

    def _all_subject_pairs(self) -> Iterator[SubjectPairs]:
        for columns in self._spooled_evidence:
            yield SubjectPairs(Evidence.of_columns(columns), self.verdicts)

    def subject_pairs(self) -> Iterator[SubjectPairs]:
        """The pairs that the rule on eyes lets through, cleared and doubtful ones included."""
        for pairs in self._all_subject_pairs():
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

    def _grounds(self) -> Iterator[Grounds]:
        subjects = self.subjects
        for pairs in self.subject_pairs():
            yield from pairs.grounds(self.setup.goal.scoring)
        for numbers in subjects.buckets():
            usable = self._usable(numbers)
            rows = decisions.unusable_eyes(subjects.of(numbers), subjects.eyes[numbers], usable)
            bad = numbers[rows]
            _, reasons = statuses(self._seen[bad] & UNUSABLE.value)
            yield Grounds.without_candidate(subjects.of(bad), RECAPTURE, reasons)
        for hits, doubts in self.matches:
            crossed = subjects.eyes[hits.probe] * subjects.eyes[hits.gallery] == LEFT * RIGHT
            crossed &= self.within_subject(hits)
            yield decisions.left_matches_right(subjects.of(hits.probe[crossed]), doubts[crossed])

    @cached_property
    def _decided(self) -> Grounds:
        return decisions.strongest(self._grounds())

    @cached_property
    def counts(self) -> dict[str, int]:
        counts = Counter(templates=int(self.subjects.live.sum()), pairs=0, doubted_pairs=0)
        for hits, doubts in self.matches:
            counts["pairs"] += len(hits)
            counts["doubted_pairs"] += int(np.count_nonzero(doubts))
        counts["subjects"] = self.subjects.count
        for numbers in self._live_numbers():
            counts.update(status_counts(statuses(self._seen[numbers])[0]))
        counts["set_aside"] = int(self.subjects.live[self._set_aside].sum())
        for pairs in self.subject_pairs():
            counts["duplicates"] += int(pairs.duplicate.sum())
            counts["swapped"] += int(pairs.evidence.swapped(self.subjects)[pairs.duplicate].sum())
            counts["doubtful"] += int(pairs.doubtful.sum())
        for pairs in self._all_subject_pairs():
            undoubted = pairs.evidence.doubt == NO_DOUBT
            counts["one_eye_only"] += int((undoubted & ~pairs.evidence.both_eyes).sum())
        counts["contradicted_marks"] = self.contradicted.shape[1]
        counts["disputed_marks"] = self.verdicts.pairs(DISPUTED).shape[1]
        counts["clusters"] = len(self.cluster_names)
        counts["conflicts"] = self._conflicts[1]
        for decision in (REVIEW, RECAPTURE):
            name = f"subjects_to_{decisions.DECISIONS[decision]}"
            counts[name] = int((self._decided.decision == decision).sum())
        return dict(counts)

    # Tables

    def pairs(self) -> Iterator[Table]:
        ids, scoring = self.gallery.ids, self.setup.goal.scoring
        for hits, doubts in chain([(Hits.join([]), np.empty(0, np.uint8))], self.matches):
            yield Table(
                id_a=ids(hits.probe),
                id_b=ids(hits.gallery),
                **hits.described(scoring),
                doubt=DOUBTS[doubts],
            )

    def status(self, only: bytes | None = None) -> Iterator[Table]:
        """Every record, or `only` those with one status."""
        for numbers in self._live_numbers():
            names, reasons = statuses(self._seen[numbers])
            rows = slice(None) if only is None else names == only
            labels = self.gallery.labels(numbers[rows])
            yield Table(
                id=labels.ids, status=names[rows], subject=labels.names, reason=reasons[rows]
            )

    def duplicates(self) -> Iterator[Table]:
        for pairs in self.subject_pairs():
            yield pairs.duplicates_table(self.setup.goal.scoring, self.gallery.labels)

    def doubtful(self) -> Iterator[Table]:
        for pairs in self.subject_pairs():
            yield pairs.doubtful_table(self.setup.goal.scoring, self.gallery.labels)

    def clusters(self) -> Iterator[Table]:
        order = np.argsort(self.groups.names, kind="stable")
        yield Table(
            subject=self.subjects.names(self.groups.members[order]),
            cluster=np.searchsorted(self.cluster_names, self.groups.names[order]) + 1,
        )

    def conflicts(self) -> Iterator[Table]:
        yield self._conflicts[0]

    def decisions(self) -> Iterator[Table]:
        for numbers in self._live_numbers():
            firsts = numbers[self.subjects.of(numbers) == numbers]
            yield decisions.decisions_table(self._decided, firsts, self.subjects.names, "unique")

    def tables(self) -> dict[str, Callable[[], Iterator[Table]]]:
        """By the names of their files."""
        return {
            "pairs": self.pairs,
            "duplicates": self.duplicates,
            "doubtful": self.doubtful,
            "clusters": self.clusters,
            "conflicts": self.conflicts,
            "status": self.status,
            "subjects": self.decisions,
        }
