"""Finds the records that share an artefact with thousands of others, before they are searched.

A crowd of a million would have half a trillion matching pairs, none of which means anything. A
sample of the gallery shows such a crowd, and a few of its members then serve as *witnesses*:
whatever matches a witness, and not strongly, is set aside. It is inconclusive and does not search.
"""

from dataclasses import asdict

import numpy as np

from gpuiris.core.progress import track
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery import Gallery
from gpuiris.search.artefacts import Grade, Grader
from gpuiris.search.setup import Setup

MAX_CROWD = 1000  # the pairs of a smaller one are all listed, and doubted one by one
LEAST_PAIRS = 10_000_000  # a smaller search cannot have too many matches
FIRST_SAMPLE, MAX_SAMPLE = 512, 1 << 16
LEAST_FELLOWS = 4  # that a witness must match within a sample
MAX_WITNESSES = 32
TESTED_AT_ONCE = 1 << 14
STRETCHES, LEAST_STRETCH = 16, 512  # into which a sample is cut, to be compared with itself


def looks_for_crowds(gallery: Gallery, pairs: int) -> bool:
    """Whether a search of so many `pairs` is large enough to."""
    return pairs >= LEAST_PAIRS and len(gallery) > MAX_CROWD


class Crowds:
    """For a search of so many `pairs`."""

    def __init__(self, setup: Setup, pairs: int) -> None:
        self._setup, self._grader = setup, Grader(setup.gallery, setup.goal)
        numbers: list[int] = []
        if looks_for_crowds(setup.gallery, pairs):
            key = (asdict(setup.goal.scoring), setup.goal.threshold)
            numbers = setup.gallery.remembered("crowds", key, self._find_witnesses)
        self._witnesses = setup.gallery.templates(np.array(numbers, np.int64))

    def _matches(self, probes: Templates, others: Templates) -> Hits:
        goal = self._setup.goal
        return self._setup.backend.scan(
            probes, others, slice(0, len(others)), goal.scoring, np.full(len(probes), goal.min_key)
        )

    def _matches_within(self, sample: Templates) -> Hits:
        """Each pair of different rows in both orders. A pair scores the same either way, so only
        one order is searched, and the other is scored where that matches."""
        goal, found = self._setup.goal, [Hits.join([])]
        for rows in chunks(len(sample), max(LEAST_STRETCH, len(sample) // STRETCHES)):
            hits = self._matches(sample[rows], sample[: rows.stop]).offset(rows.start, 0)
            found.append(hits[hits.gallery < hits.probe])
        hits, min_keys = Hits.join(found), np.full(len(sample), goal.min_key)
        swapped = np.array([hits.gallery, hits.probe])
        back = self._setup.backend.score_pairs(sample, sample, swapped, goal.scoring, min_keys)
        return Hits.join([hits, back])

    def _strong(self, hits: Hits, probes: Templates, others: Templates) -> Array:
        grades = self._grader.grades(hits, probes.__getitem__, others.__getitem__)
        strong: Array = grades == Grade.STRONG
        return strong

    def _like(self, witnesses: Templates, templates: Templates) -> Array:
        like = np.zeros(len(templates), bool)
        for chunk in chunks(len(templates), TESTED_AT_ONCE) if len(witnesses) else ():
            hits = self._matches(witnesses, templates[chunk])
            strong = self._strong(hits, witnesses, templates[chunk])
            like[chunk.start + hits.gallery[~strong]] = True
        return like

    def _find_witnesses(self) -> list[int]:
        """Larger samples show smaller crowds. Each leaves out the crowds that are known."""
        gallery, witnesses = self._setup.gallery, list[int]()
        chance = self._setup.threshold.calibration.false_rate(self._setup.goal.threshold)
        if chance is None or chance * len(gallery) > MAX_CROWD / 100:
            return []  # at such a threshold, ordinary records match crowds by chance
        largest = min(MAX_SAMPLE, LEAST_FELLOWS * len(gallery) // MAX_CROWD)
        size = FIRST_SAMPLE
        while True:
            numbers = gallery.sample_numbers(size, seed=3)
            sample = gallery.templates(numbers)
            unknown = ~self._like(gallery.templates(np.array(witnesses, np.int64)), sample)
            fellows = max(LEAST_FELLOWS, MAX_CROWD * len(numbers) / len(gallery))
            witnesses += numbers[unknown][self._witnesses_in(sample[unknown], fellows)].tolist()
            if size >= largest or len(witnesses) >= MAX_WITNESSES:
                return witnesses[:MAX_WITNESSES]
            size = min(4 * size, largest)

    def _witnesses_in(self, sample: Templates, fellows: float) -> list[int]:
        """Rows that between them match every crowd in `sample` of at least so many `fellows`."""
        hits = self._matches_within(sample)
        strong = self._strong(hits, sample, sample)
        # The captures of one eye match each other strongly, but for a few poor ones.
        weak_count, strong_count = (
            np.bincount(hits.probe[kind], minlength=len(sample)) for kind in (~strong, strong)
        )
        crowded = weak_count > 4 * strong_count
        links = hits[~strong & crowded[hits.probe] & crowded[hits.gallery]]
        chosen: list[int] = []
        while len(links) and (counts := np.bincount(links.probe)).max() >= fellows:
            chosen.append(int(counts.argmax()))
            covered = [chosen[-1], *links.gallery[links.probe == chosen[-1]]]
            links = links[~np.isin(links.gallery, covered)]
            links = links[links.probe != chosen[-1]]
        return chosen

    def members(self, templates: Templates) -> Array:
        """Which of these templates belong to a crowd."""
        return self._like(self._witnesses, templates)

    def enrolled_members(self, start: int) -> Array:
        """The enrolment numbers, from `start` on, of the records that belong to a crowd."""
        gallery, found = self._setup.gallery, [np.empty(0, np.int64)]
        if len(self._witnesses):
            with track("Setting artefacts aside", gallery.end - start, "records") as advance:
                for chunk in chunks(gallery.end, TESTED_AT_ONCE, start):
                    numbers = np.arange(chunk.start, chunk.stop)
                    found.append(numbers[self.members(gallery.templates(numbers))])
                    advance(len(numbers))
        return np.concatenate(found)
