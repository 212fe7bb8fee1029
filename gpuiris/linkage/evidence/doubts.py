"""Which matching pairs are doubtful, and why.

`search.artefacts` grades each pair by itself. This module adds what a record's other matches show.
The captures of one eye all match each other convincingly. So a record whose *partners*, the
other eyes that it matches, do not is suspect, and its matches need a higher grade.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks, index_in_run
from gpuiris.search.artefacts import Fetch, Grade, Grader
from gpuiris.search.coverage import touching
from gpuiris.search.presentations import WAYS, as_views
from gpuiris.search.setup import Setup

NO_DOUBT, REPETITIVE, PATCHY, UNRELATED_PARTNERS, RECORD_GONE = range(5)
ONLY_TOGETHER, ONLY_A_MARK = 5, 6  # these are not matches, and rank after all that are
DOUBTS = np.array(
    [
        b"",
        b"too little texture",
        b"agreement in one part only",
        b"also matches unrelated eyes",
        b"the record that matched is no longer kept",
        b"neither eye matches alone",
        b"joined only by a mark",
    ]
)

PARTNERS = 12  # of each record, the best scoring, that are compared with each other
# With so many partners that match no other at a grade, a record's matches need that grade.
SUSPECT_FROM = {Grade.FIRM: 2, Grade.STRONG: 4}
SUSPECTS_AT_ONCE = 4096


class Doubts:
    """Judges the matching pairs that each call of `pairs` gives, always in the same pieces.

    `views` gives the templates of records as they were presented, and `eye_of` a number for the
    eye that each record is labelled as. Pairs for which `exempt` is true accuse nobody, and are
    not tested. `probe_redundancy` gives that of the pairs' probes, where it is known already.
    """

    def __init__(
        self,
        setup: Setup,
        views: Fetch,
        eye_of: Callable[[Array], Array],
        pairs: Callable[[], Iterable[Hits]],
        exempt: Callable[[Hits], Array] | None = None,
        probe_redundancy: Callable[[Array], Array] | None = None,
    ) -> None:
        self._setup, self._views, self._eye_of, self._pairs = setup, views, eye_of, pairs
        self._grader = Grader(setup.gallery, setup.goal)
        self._grades = []
        unconvinced = np.empty(0, np.int64)  # the views for which a higher need would matter
        for hits in pairs():
            grades = np.full(len(hits), Grade.STRONG, np.uint8)
            tested = slice(None) if exempt is None else np.flatnonzero(~exempt(hits))
            known = probe_redundancy(hits.probe[tested]) if probe_redundancy else None
            hits = as_views(hits)
            grades[tested] = self._grader.grades(hits[tested], views, views, known)
            self._grades.append(grades)
            middling = hits[(grades >= Grade.PLAIN) & (grades < Grade.STRONG)]
            unconvinced = np.union1d(unconvinced, np.append(middling.probe, middling.gallery))
        self._unconvinced = unconvinced
        self.unconvinced: Array = unconvinced // len(WAYS)  # their records
        self._suspects = self._find_suspects()

    def _best_partners(self) -> Hits:
        """For each unconvinced record, as `probe`: its best match with each of a few other eyes."""

        def eye(views: Array) -> Array:
            return self._eye_of(views // len(WAYS))

        best = Hits.join([])
        for hits in map(as_views, self._pairs() if len(self._unconvinced) else ()):
            links = Hits.join([hits, hits.swapped()])
            links = links[np.isin(links.probe, self._unconvinced)]
            links = links[eye(links.probe) != eye(links.gallery)]
            links = Hits.join([best, links]).ranked(self._setup.goal.scoring)
            eyes = eye(links.gallery)
            by_eye = np.lexsort((eyes, links.probe))  # stable, so the best comes first
            starts = np.diff(eyes[by_eye], prepend=-1) != 0
            starts |= np.diff(links.probe[by_eye], prepend=-1) != 0
            links = links[np.sort(by_eye[starts])]
            best = links[index_in_run(links.probe) < PARTNERS]
        return best

    def _mutual_grades(self, one: Array, other: Array) -> Array:
        """The grade of each pair of records, or the lowest if they do not match."""
        distinct, inverse = np.unique(np.sort([one, other], axis=0), axis=1, return_inverse=True)
        numbers, rows = np.unique(distinct, return_inverse=True)
        templates, goal = self._views(numbers), self._setup.goal
        min_keys = np.full(len(numbers), goal.min_key)
        rows = rows.reshape(distinct.shape)
        hits = self._setup.backend.score_pairs(templates, templates, rows, goal.scoring, min_keys)
        keys = rows[0] * len(numbers) + rows[1]
        grades = np.zeros(len(keys), np.uint8)
        matched = np.searchsorted(keys, hits.probe * len(numbers) + hits.gallery)
        grades[matched] = self._grader.grades(hits, templates.__getitem__, templates.__getitem__)
        return grades[inverse.ravel()]

    def _find_suspects(self) -> dict[Grade, Array]:
        """For each grade, the records whose matches need it."""
        links = self._best_partners()
        records, counts = np.unique(links.probe, return_counts=True)
        records = records[counts > 1]
        suspects: dict[Grade, list[int]] = {grade: [] for grade in SUSPECT_FROM}
        for chunk in chunks(len(records), SUSPECTS_AT_ONCE):
            partners = links[np.isin(links.probe, records[chunk])]
            # Each record's partners are neighbours, so these are all the pairs of them.
            same_record = [
                np.flatnonzero(partners.probe[gap:] == partners.probe[:-gap])
                + np.array([[0], [gap]])
                for gap in range(1, PARTNERS)
            ]
            ends = np.concatenate(same_record, axis=1)
            best_grade = np.zeros(len(partners), np.uint8)
            grades = self._mutual_grades(*partners.gallery[ends])
            for end in ends:
                np.maximum.at(best_grade, end, grades)
            for grade, least in SUSPECT_FROM.items():
                numbers, lonely = np.unique(partners.probe[best_grade < grade], return_counts=True)
                suspects[grade] += numbers[lonely >= least].tolist()
        return {grade: np.array(numbers, np.int64) for grade, numbers in suspects.items()}

    def __iter__(self) -> Iterator[tuple[Hits, Array]]:
        """Each piece of the pairs, with an index into `DOUBTS` for each pair."""
        for hits, grades in zip(self._pairs(), self._grades, strict=True):
            doubts = doubts_by_grade(grades)
            for grade, suspects in self._suspects.items():
                if len(suspects):
                    suspect = touching(as_views(hits), suspects)
                    doubts[suspect & (grades < grade) & (doubts == NO_DOUBT)] = UNRELATED_PARTNERS
            yield hits, doubts


def doubts_by_grade(grades: Array) -> Array:
    """The doubts that pairs raise by themselves."""
    doubts = np.full(len(grades), NO_DOUBT, np.uint8)
    doubts[grades == Grade.PATCHY] = PATCHY
    doubts[grades == Grade.REPETITIVE] = REPETITIVE
    return doubts
