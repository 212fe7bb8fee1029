"""From matching pairs of templates to pairs of subjects, with the evidence of both eyes.

A subject is known here by the enrolment number of its first record.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gpuiris.core.records import EYE_NAMES, LEFT, RIGHT, UNKNOWN_EYE, Labels
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.tables import Table
from gpuiris.search.setup import Setup

PASS_PAIRS = 1 << 20  # held at once
OTHER_EYE = np.array([UNKNOWN_EYE, RIGHT, LEFT])
EYE_RULES = ("either", "both")


class Subjects:
    def __init__(self, labels: Labels, valid_bits: Array) -> None:
        self.labels, self._valid_bits = labels, valid_bits
        # A record with no subject is its own, even if another's subject is spelled like its id.
        self.of = np.arange(len(labels))
        named = np.flatnonzero(labels.subjects != b"")
        _, firsts, places = np.unique(labels.subjects[named], True, True)
        self.of[named] = named[firsts][places]

    def names(self, subjects: Array) -> Array:
        named = self.labels.subjects[subjects]
        return np.where(named != b"", named, self.labels.ids[subjects])

    @cached_property
    def clearest(self) -> Array:
        """(subjects, 3): the record of each eye with the most valid bits, or -1."""
        table = np.full((len(self.of), 3), -1)
        known = np.flatnonzero(self.labels.eyes)
        known = known[np.argsort(-self._valid_bits[known], kind="stable")]
        slots, firsts = np.unique(3 * self.of[known] + self.labels.eyes[known], return_index=True)
        table.ravel()[slots] = known[firsts]
        return table


@dataclass(frozen=True)
class Evidence:
    """One row for each pair of subjects. In both sets of hits the probe is of subject a.

    `best` matches. `other` compares the two other eyes, and has no valid bits without them.
    """

    a: Array
    b: Array
    best: Hits
    other: Hits
    both: Array
    pairs: Array

    @classmethod
    def join(cls, parts: list["Evidence"]) -> "Evidence":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        joined: list[Any] = [
            Hits.join(own) if isinstance(own[0], Hits) else np.concatenate(own) for own in columns
        ]
        return cls(*joined)

    def __getitem__(self, rows: Array) -> "Evidence":
        return Evidence(*(column[rows] for column in vars(self).values()))


class Duplicates:
    """Pairs of subjects in order, a bounded number at a time however many there are."""

    def __init__(
        self, setup: Setup, subjects: Subjects, pairs: Callable[[], Iterator[Hits]], same_side: bool
    ) -> None:
        self._plan, self._subjects, self._pairs, self._same_side = setup, subjects, pairs, same_side

    def _between(self, low: int, high: int) -> Iterator[Hits]:
        """The pairs across subjects whose earlier subject is from `low` up to `high`."""
        subject, eyes = self._subjects.of, self._subjects.labels.eyes
        for hits in self._pairs():
            first = np.minimum(subject[hits.probe], subject[hits.gallery])
            hits = hits[np.flatnonzero((first >= low) & (first < high))]
            if self._same_side:
                hits = hits[eyes[hits.probe] * eyes[hits.gallery] != LEFT * RIGHT]
            a, b = subject[hits.probe], subject[hits.gallery]
            yield from (hits[a < b], hits[a > b].swapped())

    def __iter__(self) -> Iterator[Evidence]:
        """Yields at least once."""
        count = len(self._subjects.of)
        sizes = np.zeros(count, np.int64)
        for hits in self._between(0, count):
            np.add.at(sizes, self._subjects.of[hits.probe], 1)
        edges = [0, *np.flatnonzero(np.diff(sizes.cumsum() // PASS_PAIRS)) + 1, count]
        for low, high in pairwise(edges):
            yield self._weigh(Hits.join(list(self._between(low, high))))

    def _weigh(self, hits: Hits) -> Evidence:
        subject = self._subjects.of
        eyes = self._subjects.labels.eyes
        scoring = self._plan.goal.scoring
        # Order by pair of subjects, then from the best score down.
        order = (
            hits.gallery,
            hits.probe,
            -hits.rank_key(scoring),
            subject[hits.gallery],
            subject[hits.probe],
        )
        hits = hits[np.lexsort(order)]
        a, b = subject[hits.probe], subject[hits.gallery]
        starts = (np.diff(a, prepend=-1) != 0) | (np.diff(b, prepend=-1) != 0)
        group, firsts = starts.cumsum() - 1, np.flatnonzero(starts)

        # The best row of each pairing of eyes, and for each row the best of the opposite pairing.
        eye_a, eye_b, none = eyes[hits.probe], eyes[hits.gallery], len(hits)
        leading = np.full((len(firsts), 3, 3), none)
        known = np.flatnonzero(eye_a * eye_b)
        np.minimum.at(leading, (group[known], eye_a[known], eye_b[known]), known)
        opposite = leading[group, OTHER_EYE[eye_a], OTHER_EYE[eye_b]]
        # Where both eyes match, show those two, even if a mislabelled capture scores better.
        best = np.full(len(firsts), none)
        complete = np.flatnonzero(opposite < none)
        np.minimum.at(best, group[complete], complete)
        matched = best < none
        best = np.where(matched, best, firsts)

        clearest = self._subjects.clearest
        others = np.array(
            [clearest[a[best], OTHER_EYE[eye_a[best]]], clearest[b[best], OTHER_EYE[eye_b[best]]]]
        )
        other = Hits.of(*others, *np.zeros((3, len(best)), np.int32))
        for column, values in zip(
            other.columns(), hits[opposite[best[matched]]].columns(), strict=True
        ):
            column[matched] = values
        self._score(other, np.flatnonzero(~matched & (others >= 0).all(axis=0)))
        both = self._plan.goal.matches(other)
        return Evidence(
            a[best], b[best], hits[best], other, both, np.bincount(group, minlength=len(best))
        )

    def _score(self, pairs: Hits, rows: Array) -> None:
        """Fill in the counts of these rows."""
        scored = score_records(self._plan, pairs.probe[rows], pairs.gallery[rows], NO_MIN_KEY)
        for column, values in zip(pairs.columns()[2:], scored.columns()[2:], strict=True):
            column[rows[scored.probe]] = values

    def table(self, evidence: Evidence) -> Table:
        labels, scoring = self._subjects.labels, self._plan.goal.scoring
        best, other, compared = evidence.best, evidence.other, evidence.other.valid > 0
        eye_a = labels.eyes[best.probe]
        eye_b = labels.eyes[best.gallery]
        counts = best.described(scoring)
        other_score = scoring.score(other.differing, np.maximum(other.valid, 1))
        return Table(
            subject_a=self._subjects.names(evidence.a),
            subject_b=self._subjects.names(evidence.b),
            score=counts.pop("score"),
            eyes_matched=1 + evidence.both.astype(np.int32),
            swapped=eye_a * eye_b == LEFT * RIGHT,
            id_a=labels.ids[best.probe],
            id_b=labels.ids[best.gallery],
            eye_a=EYE_NAMES[eye_a],
            eye_b=EYE_NAMES[eye_b],
            **counts,
            other_id_a=np.where(compared, labels.ids[other.probe], b""),
            other_id_b=np.where(compared, labels.ids[other.gallery], b""),
            other_score=np.where(compared, other_score, np.nan),
            matching_pairs=evidence.pairs,
        )


def score_records(setup: Setup, probes: Array, others: Array, min_key: int) -> Hits:
    """Score pairs of enrolment numbers. In the hits, both rows are the pair's place in the list."""
    found = []
    for chunk in chunks(len(probes), 8 * setup.gallery.geometry.chunk_rows):
        own, own_places = np.unique(probes[chunk], return_inverse=True)
        theirs = setup.gallery.templates(others[chunk])
        pairs, min_keys = np.array([own_places, np.arange(len(theirs))]), np.full(len(own), min_key)
        hits = setup.backend.score_pairs(
            setup.gallery.templates(own), theirs, pairs, setup.goal.scoring, min_keys
        )
        found.append(replace(hits, probe=hits.gallery).offset(chunk.start, chunk.start))
    return Hits.join(found)
