"""From matching pairs of templates to pairs of subjects, with the evidence of both eyes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from gpuiris.core.records import EYE_NAMES, LEFT, RIGHT, Labels
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.linkage.evidence.doubts import NO_DOUBT, ONLY_A_MARK, ONLY_TOGETHER, RECORD_GONE
from gpuiris.linkage.evidence.pictures import pictures
from gpuiris.linkage.evidence.subjects import OTHER_EYE, Subjects, may_be_other_eye
from gpuiris.search.presentations import as_views, signed_ways, with_ways, without_ways
from gpuiris.search.rescoring import score_records
from gpuiris.search.setup import Setup

PASS_PAIRS = 1 << 20  # pairs of templates that are held at once
SUBJECT_BINS = 1 << 20  # in which pairs are counted, to divide them between the passes


@dataclass(frozen=True)
class Evidence:
    """One row for each pair of subjects `a` < `b`. In both sets of hits, the probe is of `a`.

    `best` is a matching pair of their records. `other` compares the two other eyes, and has no
    valid bits where either subject lacks one. `both_eyes` says whether that matches too. `pairs`
    counts their matching pairs of records. `doubt` is an index into `DOUBTS`, and is set only if
    every one of those pairs is doubted. The hits' shifts include their ways.

    `second_score` is the normalised score of a second matching pair of eyes, or NaN. Where sides
    are not labelled, any pair of other records than the best's may be that.
    """

    a: Array
    b: Array
    both_eyes: Array
    pairs: Array
    doubt: Array
    second_score: Array
    best: Hits
    other: Hits

    def columns(self) -> list[Array]:
        plain = [self.a, self.b, self.both_eyes, self.pairs, self.doubt, self.second_score]
        return [*plain, *self.best.columns(), *self.other.columns()]

    @classmethod
    def of_columns(cls, columns: Sequence[Array]) -> Evidence:
        a, b, both_eyes, pairs, doubt, second_score, *hits = columns
        return cls(a, b, both_eyes, pairs, doubt, second_score, Hits(*hits[:5]), Hits(*hits[5:]))

    @classmethod
    def join(cls, parts: Sequence[Evidence]) -> Evidence:
        """There must be at least one part."""
        columns = zip(*(part.columns() for part in parts), strict=True)
        return cls.of_columns([np.concatenate(column) for column in columns])

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, rows: Array) -> Evidence:
        return Evidence.of_columns([column[rows] for column in self.columns()])

    def normalised_scores(self, scoring: Scoring) -> Array:
        """(pairs, 2): of the best pair and of the other eyes, whatever the run's score; or NaN."""
        normalised = replace(scoring, normalised=True)
        best, other = (scores_of(hits, normalised) for hits in (self.best, self.other))
        return np.array([best, np.fmin(other, self.second_score)]).T

    def table(self, scoring: Scoring, labels: Callable[[Array], Labels]) -> Table:
        """The columns of `duplicates.csv`, up to the marks. `labels` gives those of any records."""
        best, other = self.best, self.other
        compared = other.valid > 0
        labels_a, labels_b = labels(best.probe), labels(best.gallery)
        with np.errstate(invalid="ignore"):  # the masks of a marked pair may not overlap
            described = without_ways(best).described(scoring)
        return Table(
            subject_a=labels_a.names,
            subject_b=labels_b.names,
            score=described.pop("score"),
            eyes_matched=(self.pairs > 0).astype(np.int32) + self.both_eyes,
            swapped=labels_a.eyes * labels_b.eyes == LEFT * RIGHT,
            id_a=labels_a.ids,
            id_b=labels_b.ids,
            eye_a=EYE_NAMES[labels_a.eyes],
            eye_b=EYE_NAMES[labels_b.eyes],
            **described,
            other_id_a=np.where(compared, labels(other.probe * compared).ids, b""),
            other_id_b=np.where(compared, labels(other.gallery * compared).ids, b""),
            other_score=scores_of(other, scoring),
            matching_pairs=self.pairs,
        )

    def draw(self, subjects: Subjects, rows: Array) -> tuple[Array, Array]:
        """Pictures of these rows' matching eyes, and of their other eyes."""

        def drawn(hits: Hits) -> Array:
            compared, views = hits.valid > 0, as_views(hits)
            probes = subjects.views(views.probe * compared).hiding(~compared)
            return pictures(probes, subjects.views(views.gallery * compared), views.shift)

        best = self.best[rows]
        best = replace(best, valid=best.valid * (self.doubt[rows] != RECORD_GONE))
        return drawn(best), drawn(self.other[rows])


def marked_pairs(setup: Setup, subjects: Subjects, a: Array, b: Array) -> Hits:
    """A pair of records, scored, to stand for each pair of subjects that a mark may join."""
    records = np.array([a, b])  # a subject's number is that of its first record
    for eye in (RIGHT, LEFT):
        clearest = subjects.clearest(np.array([a, b]), np.full((2, len(a)), eye))
        records = np.where((clearest >= 0).all(axis=0), clearest, records)
    return scored_pairs(setup, subjects, records, 0)


def scored_pairs(setup: Setup, subjects: Subjects, records: Array, ways: Array | int) -> Hits:
    """The (2, count) `records`, presented in these ways. A pair with a -1 has no valid bits."""
    hits = with_ways(Hits.of(*records, *np.zeros((3, records.shape[1]), np.int32)), ways)
    rows = np.flatnonzero((records >= 0).all(axis=0))
    views = as_views(hits[rows])
    scored = score_records(setup, views.probe, views.gallery, NO_MIN_KEY, subjects.views)
    rows = rows[scored.probe]
    hits.differing[rows], hits.valid[rows] = scored.differing, scored.valid
    hits.shift[rows] += scored.shift
    return hits


def scores_of(hits: Hits, scoring: Scoring) -> Array:
    """NaN where no bits were compared."""
    scores = scoring.score(hits.differing, np.maximum(hits.valid, 1))
    return np.where(hits.valid > 0, scores, np.nan)


def gather_evidence(
    setup: Setup,
    subjects: Subjects,
    pairs: Callable[[], Iterable[tuple[Hits, Array]]],
    same_side: bool,
) -> Iterator[Evidence]:
    """The pairs of subjects that `pairs()` link, in order and in pieces of bounded size.

    `pairs()` gives hits with their doubts, and each piece takes one pass over them. There is at
    least one piece.
    """

    def across_subjects(low: int, high: int) -> Iterator[tuple[Hits, Array]]:
        """The pairs whose earlier subject is from `low` up to `high`, with that one as probe."""
        for hits, doubts in pairs():
            a, b = subjects.of(hits.probe), subjects.of(hits.gallery)
            earlier = np.minimum(a, b)
            wanted = (earlier >= low) & (earlier < high)
            if same_side:
                sides = subjects.eyes[hits.probe] * subjects.eyes[hits.gallery]
                wanted &= (sides != LEFT * RIGHT) | (doubts == ONLY_A_MARK)
            in_order, reversed_ = np.flatnonzero(wanted & (a < b)), np.flatnonzero(wanted & (a > b))
            yield hits[in_order], doubts[in_order]
            yield hits[reversed_].swapped(), doubts[reversed_]

    end = max(len(subjects.live), 1)
    width = -(-end // SUBJECT_BINS)
    sizes = np.zeros(end // width + 1, np.int64)
    for hits, _ in across_subjects(0, end):
        np.add.at(sizes, subjects.of(hits.probe) // width, 1)
    cuts = (np.flatnonzero(np.diff(sizes.cumsum() // PASS_PAIRS)) + 1) * width
    for low, high in pairwise([0, *cuts, end]):
        pieces = list(across_subjects(low, high))
        doubts = np.concatenate([np.empty(0, np.uint8), *(doubts for _, doubts in pieces)])
        yield _weigh(setup, subjects, Hits.join([hits for hits, _ in pieces]), doubts)


def with_both_eyes(setup: Setup, subjects: Subjects, hits: Hits) -> Array:
    """Which matching pairs are within one subject, or of two whose other eyes match as well."""
    pieces = gather_evidence(setup, subjects, lambda: [(hits, np.zeros(len(hits), "u1"))], False)
    evidence, count = Evidence.join(list(pieces)), len(subjects.live)
    a, b = np.sort([subjects.of(hits.probe), subjects.of(hits.gallery)], axis=0)
    both: Array = np.isin(a * count + b, (evidence.a * count + evidence.b)[evidence.both_eyes])
    both |= a == b
    return both


def _weigh(setup: Setup, subjects: Subjects, hits: Hits, doubts: Array) -> Evidence:
    """One row of evidence from all the matching pairs of each two subjects."""
    a, b = subjects.of(hits.probe), subjects.of(hits.gallery)
    is_match = doubts < ONLY_TOGETHER
    standing = np.where(is_match, doubts != NO_DOUBT, doubts)  # 0 is the best
    rank_keys = hits.rank_key(setup.goal.scoring)
    order = np.lexsort((hits.gallery, hits.probe, -rank_keys, standing, b, a))
    hits, a, b, doubts, standing = hits[order], a[order], b[order], doubts[order], standing[order]
    starts = (np.diff(a, prepend=-1) != 0) | (np.diff(b, prepend=-1) != 0)
    subject_pair, top_rows = starts.cumsum() - 1, np.flatnonzero(starts)
    # Only the rows of the best standing count: a doubted pair adds nothing to an undoubted one.
    counted = (standing == standing[top_rows][subject_pair]) & is_match[order]

    # Each pair of subjects has its rows together, the best first. For every row, find the best
    # row of the opposite eyes: for left with left, that is right with right.
    eye_a, eye_b = subjects.eyes[hits.probe], subjects.eyes[hits.gallery]
    no_row = len(hits)
    best_by_eyes = np.full((len(top_rows), 3, 3), no_row)
    known = np.flatnonzero((eye_a * eye_b > 0) & is_match[order])
    np.minimum.at(best_by_eyes, (subject_pair[known], eye_a[known], eye_b[known]), known)
    opposite = best_by_eyes[subject_pair, OTHER_EYE[eye_a], OTHER_EYE[eye_b]]

    # Where both eyes match, show those two, even if a mislabelled capture scores better.
    best = np.full(len(top_rows), no_row)
    with_opposite = np.flatnonzero(counted & np.append(counted, False)[opposite])
    np.minimum.at(best, subject_pair[with_opposite], with_opposite)
    both_eyes = best < no_row
    best = np.where(both_eyes, best, top_rows)

    # Where the other eyes are not among the matches, score their clearest captures.
    others = subjects.clearest(
        np.array([a[best], b[best]]), OTHER_EYE[np.array([eye_a[best], eye_b[best]])]
    )
    listed = opposite[best] < no_row
    other = scored_pairs(setup, subjects, np.where(listed, -1, others), signed_ways(hits[best]))
    for column, values in zip(other.columns(), hits[opposite[best[listed]]].columns(), strict=True):
        column[listed] = values

    pairs = np.bincount(subject_pair[counted], minlength=len(best))
    both_eyes |= ~listed & (pairs > 0) & setup.goal.matches(other)  # an index missed that pair

    normalised, top = replace(setup.goal.scoring, normalised=True), best[subject_pair]
    second_score = np.where(both_eyes, scores_of(other, normalised), np.nan)
    seconds = counted & may_be_other_eye(hits.probe, eye_a, top)
    seconds &= may_be_other_eye(hits.gallery, eye_b, top)
    np.fmin.at(second_score, subject_pair[seconds], scores_of(hits[seconds], normalised))
    return Evidence(
        a[best], b[best], both_eyes, pairs, doubts[best], second_score, hits[best], other
    )
