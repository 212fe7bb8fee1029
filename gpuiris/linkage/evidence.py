"""From matching pairs of templates to pairs of subjects, with the evidence of both eyes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuiris.core.records import EYE_NAMES, LEFT, RIGHT, UNKNOWN_EYE
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.linkage.subjects import Subjects
from gpuiris.search.rescoring import score_records
from gpuiris.search.setup import Setup

PASS_PAIRS = 1 << 20  # pairs of templates that are held at once
SUBJECT_BINS = 1 << 20  # in which pairs are counted, to divide them between the passes
OTHER_EYE = np.array([UNKNOWN_EYE, RIGHT, LEFT])


@dataclass(frozen=True)
class Evidence:
    """One row for each pair of subjects `a` < `b`. In both sets of hits, the probe is of `a`.

    `best` is a matching pair of their records. `other` compares the two other eyes, and has no
    valid bits where either subject lacks one. `both_eyes` says whether that matches too. `pairs`
    counts their matching pairs of records.
    """

    a: Array
    b: Array
    both_eyes: Array
    pairs: Array
    best: Hits
    other: Hits

    def columns(self) -> list[Array]:
        plain = [self.a, self.b, self.both_eyes, self.pairs]
        return [*plain, *self.best.columns(), *self.other.columns()]

    @classmethod
    def of_columns(cls, columns: Sequence[Array]) -> Evidence:
        a, b, both_eyes, pairs, *hits = columns
        return cls(a, b, both_eyes, pairs, Hits(*hits[:5]), Hits(*hits[5:]))

    @classmethod
    def join(cls, parts: Sequence[Evidence]) -> Evidence:
        """There must be at least one part."""
        columns = zip(*(part.columns() for part in parts), strict=True)
        return cls.of_columns([np.concatenate(column) for column in columns])

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, rows: Array) -> Evidence:
        return Evidence.of_columns([column[rows] for column in self.columns()])

    def swapped(self, subjects: Subjects) -> Array:
        """Where a left eye matched a right one."""
        sides: Array = subjects.eyes[self.best.probe] * subjects.eyes[self.best.gallery]
        swapped: Array = sides == LEFT * RIGHT
        return swapped

    def table(self, setup: Setup, subjects: Subjects) -> Table:
        """The rows of `duplicates.csv`."""
        gallery, scoring = setup.gallery, setup.goal.scoring
        best, other = self.best, self.other
        compared = other.valid > 0
        labels_a, labels_b = gallery.labels(best.probe), gallery.labels(best.gallery)
        described = best.described(scoring)
        other_score = scoring.score(other.differing, np.maximum(other.valid, 1))
        return Table(
            subject_a=labels_a.names,
            subject_b=labels_b.names,
            score=described.pop("score"),
            eyes_matched=1 + self.both_eyes.astype(np.int32),
            swapped=self.swapped(subjects),
            id_a=labels_a.ids,
            id_b=labels_b.ids,
            eye_a=EYE_NAMES[labels_a.eyes],
            eye_b=EYE_NAMES[labels_b.eyes],
            **described,
            other_id_a=np.where(compared, gallery.ids(other.probe * compared), b""),
            other_id_b=np.where(compared, gallery.ids(other.gallery * compared), b""),
            other_score=np.where(compared, other_score, np.nan),
            matching_pairs=self.pairs,
        )


def gather_evidence(
    setup: Setup, subjects: Subjects, pairs: Callable[[], Iterator[Hits]], same_side: bool
) -> Iterator[Evidence]:
    """The pairs of subjects that `pairs()` link, in order and in pieces of bounded size.

    Each piece takes one pass over the pairs. There is at least one piece.
    """

    def across_subjects(low: int, high: int) -> Iterator[Hits]:
        """The pairs whose earlier subject is from `low` up to `high`, with that one as probe."""
        for hits in pairs():
            a, b = subjects.of(hits.probe), subjects.of(hits.gallery)
            earlier = np.minimum(a, b)
            wanted = (earlier >= low) & (earlier < high)
            if same_side:
                wanted &= subjects.eyes[hits.probe] * subjects.eyes[hits.gallery] != LEFT * RIGHT
            yield hits[np.flatnonzero(wanted & (a < b))]
            yield hits[np.flatnonzero(wanted & (a > b))].swapped()

    end = setup.gallery.end
    width = -(-end // SUBJECT_BINS)
    sizes = np.zeros(end // width + 1, np.int64)
    for hits in across_subjects(0, end):
        np.add.at(sizes, subjects.of(hits.probe) // width, 1)
    cuts = (np.flatnonzero(np.diff(sizes.cumsum() // PASS_PAIRS)) + 1) * width
    for low, high in pairwise([0, *cuts, end]):
        yield _weigh(setup, subjects, Hits.join(list(across_subjects(low, high))))


def _weigh(setup: Setup, subjects: Subjects, hits: Hits) -> Evidence:
    """One row of evidence from all the matching pairs of each two subjects."""
    a, b = subjects.of(hits.probe), subjects.of(hits.gallery)
    order = np.lexsort((hits.gallery, hits.probe, -hits.rank_key(setup.goal.scoring), b, a))
    hits, a, b = hits[order], a[order], b[order]
    starts = (np.diff(a, prepend=-1) != 0) | (np.diff(b, prepend=-1) != 0)
    subject_pair, top_rows = starts.cumsum() - 1, np.flatnonzero(starts)

    # Each pair of subjects has its rows together, the best score first. For every row, find the
    # best row of the opposite eyes: for left with left, that is right with right.
    eye_a, eye_b = subjects.eyes[hits.probe], subjects.eyes[hits.gallery]
    no_row = len(hits)
    best_by_eyes = np.full((len(top_rows), 3, 3), no_row)
    known = np.flatnonzero(eye_a * eye_b)
    np.minimum.at(best_by_eyes, (subject_pair[known], eye_a[known], eye_b[known]), known)
    opposite = best_by_eyes[subject_pair, OTHER_EYE[eye_a], OTHER_EYE[eye_b]]

    # Where both eyes match, show those two, even if a mislabelled capture scores better.
    best = np.full(len(top_rows), no_row)
    with_opposite = np.flatnonzero(opposite < no_row)
    np.minimum.at(best, subject_pair[with_opposite], with_opposite)
    other_matches = best < no_row
    best = np.where(other_matches, best, top_rows)

    # Where the other eyes are not among the matches, score their clearest captures.
    others = subjects.clearest(
        np.array([a[best], b[best]]), OTHER_EYE[np.array([eye_a[best], eye_b[best]])]
    )
    other = Hits.of(*others, *np.zeros((3, len(best)), np.int32))
    _fill(other, np.flatnonzero(other_matches), hits[opposite[best[other_matches]]])
    unscored = np.flatnonzero(~other_matches & (others >= 0).all(axis=0))
    scored = score_records(setup, others[0, unscored], others[1, unscored], NO_MIN_KEY)
    _fill(other, unscored[scored.probe], scored.renumbered(*others[:, unscored]))

    pairs = np.bincount(subject_pair, minlength=len(best))
    return Evidence(a[best], b[best], setup.goal.matches(other), pairs, hits[best], other)


def _fill(hits: Hits, rows: Array, values: Hits) -> None:
    for column, new in zip(hits.columns(), values.columns(), strict=True):
        column[rows] = new
