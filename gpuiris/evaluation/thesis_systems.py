"""The thesis's own systems, which do not end in one eye's exact score."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from gpuiris.core.templates import Array, chunks
from gpuiris.evaluation.answers import RANKS, Answers
from gpuiris.evaluation.exact import UNRELATED_SCORE, all_scores, score_pairs
from gpuiris.evaluation.forest import Forest
from gpuiris.evaluation.splits import NO_MATE, Eyes
from gpuiris.evaluation.systems import HELD_PAIRS, Build, StoredEyes, System
from gpuiris.formats.tables import Table
from gpuiris.methods.base import Options
from gpuiris.search.setup import Setup

LOOKUP_PROBES = 512
DROP_MARGIN = 1.0001  # a drop must exceed the largest in training, not merely equal it


@dataclass(frozen=True)
class ForestDecision:
    """How a forest decides: on its leaves' exact scores, or else on the Bloom score, where
    `accept` and `drop` allow it to stop early."""

    rescore: bool
    accept: bool
    drop: bool


class ForestSystem(System):
    """A `Forest`, whose thresholds are the best that any training impostor reaches."""

    def __init__(self, setup: Setup, options: Options, decision: ForestDecision) -> None:
        super().__init__(setup)
        self._options, self._decision = options, decision
        self._drop: float | None = None

    def build(self, enrolled: StoredEyes) -> Build:
        self._enrolled = enrolled.eyes()
        started = time.perf_counter()
        self._forest = Forest(
            *self._enrolled,
            backend=self.setup.backend.name,
            max_shift=self.setup.settings.max_shift,
            options=self._options,
        )
        self.bloom = self._forest.method
        return Build(time.perf_counter() - started, self._forest.nbytes)

    def train(self, impostors: Eyes) -> None:
        decision, found = self._decision, self._forest.lookup(*impostors)
        if decision.rescore:
            found = self._rescored(found, impostors)
        self.threshold = float(found.dissimilarity.min())
        while decision.accept:
            # An inner node can resemble an impostor more than any leaf does. A descent stops at
            # the first that passes, so tighten the threshold until none does.
            early = self._forest.lookup(*impostors, threshold=self.threshold, accept=True)
            if early.dissimilarity.min() >= self.threshold:
                break
            self.threshold = float(early.dissimilarity.min())
        self._drop = DROP_MARGIN * float(found.drop.max()) if decision.drop else None
        self.settings = asdict(self._forest.method) | {"rescore": decision.rescore}
        if not decision.rescore:
            self.settings.update(threshold=self.threshold, accept=decision.accept, drop=self._drop)

    def _rescored(self, found: Table, probes: Eyes) -> Table:
        """With the eyes' mean exact score in place of each leaf's dissimilarity, ranked again."""
        scoring, size = self.setup.goal.scoring, len(self._forest)
        leaves = np.flatnonzero(found.entries)
        pairs = np.array([found.probe[leaves], found.entry[leaves]])
        pair_keys = pairs[0] * size + pairs[1]
        by_key = np.argsort(pair_keys)
        eye_scores = np.full((len(probes), len(leaves)), UNRELATED_SCORE)
        for side, (searching, enrolled) in enumerate(zip(probes, self._enrolled, strict=True)):
            hits = score_pairs(self.setup.backend, searching, enrolled, pairs, scoring)
            scored = by_key[np.searchsorted(pair_keys[by_key], hits.probe * size + hits.gallery)]
            eye_scores[side, scored] = scoring.score(hits.differing, hits.valid)
        scores = np.ones(len(found))
        scores[leaves] = eye_scores.mean(axis=0)
        columns = {**found.columns, "dissimilarity": scores, "accepted": scores < self.threshold}
        order = np.lexsort((found.entry, scores, found.probe))
        reordered = {name: column[order] for name, column in columns.items()}
        return Table(**reordered | {"rank": found.rank})

    def _lookup(self, probes: Eyes) -> Table:
        if self._decision.rescore:
            return self._rescored(self._forest.lookup(*probes), probes)
        return self._forest.lookup(
            *probes, threshold=self.threshold, accept=self._decision.accept, drop=self._drop
        )

    def answer(self, probes: Eyes, mates: Array) -> Answers:
        parts = []
        for chunk in chunks(len(mates), LOOKUP_PROBES):
            found = self._lookup([eye[chunk] for eye in probes])
            # An early acceptance names a whole subtree, and stands whatever the final threshold.
            scores = np.minimum(found.dissimilarity, np.where(found.accepted, self.threshold, 1))
            mate = mates[chunk][found.probe]
            holds_mate = (found.entry <= mate) & (mate < found.entry + found.entries)
            kept = found.entries > 0
            parts.append(
                Answers.from_candidates(
                    len(mates[chunk]),
                    found.probe[kept],
                    scores[kept],
                    found.accepted[kept],
                    holds_mate[kept],
                )
            )
        return Answers.join(parts)

    def search(self, probes: Eyes) -> Array:
        found, scoring = self._lookup(probes), self.setup.goal.scoring
        bits: Array = found.comparisons[found.rank == 1] * self._forest.shape.bits
        if self._decision.rescore:
            scored = len(probes) * np.bincount(found.probe, found.entries).astype(np.int64)
            bits = bits + scored * len(scoring.shifts) * scoring.geometry.bits
        return bits


class BothEyesExhaustive(System):
    """Exhaustive search on the mean of the two eyes' scores, each at its own best shift."""

    def build(self, enrolled: StoredEyes) -> Build:
        self._enrolled, self._size = enrolled.eyes(), len(enrolled)
        return Build()

    def _scores(self, probes: Eyes) -> Iterator[tuple[slice, Array]]:
        """Chunks of the probes, each with its (probes, enrolled) mean scores."""
        backend, scoring = self.setup.backend, self.setup.goal.scoring
        for chunk in chunks(len(probes[0]), max(1, HELD_PAIRS // self._size)):
            left, right = (
                all_scores(backend, searching[chunk], enrolled, scoring)
                for searching, enrolled in zip(probes, self._enrolled, strict=True)
            )
            yield chunk, (left + right) / 2

    def train(self, impostors: Eyes) -> None:
        self.threshold = min(float(scores.min()) for _, scores in self._scores(impostors))

    def answer(self, probes: Eyes, mates: Array) -> Answers:
        parts = []
        for chunk, scores in self._scores(probes):
            rows = np.argsort(scores, axis=1, kind="stable")[:, :RANKS]
            best = np.take_along_axis(scores, rows, axis=1).ravel()
            probe = np.arange(len(rows)).repeat(rows.shape[1])
            is_mate = (rows == mates[chunk, None]).ravel()
            parts.append(
                Answers.from_candidates(len(rows), probe, best, best < self.threshold, is_mate)
            )
        everyone = np.full(len(mates), self._size)
        return replace(Answers.join(parts), hit=mates != NO_MATE, candidates=everyone)

    def search(self, probes: Eyes) -> Array:
        scoring = self.setup.goal.scoring
        searched = sum(len(scores) for _, scores in self._scores(probes))
        pair_bits = len(scoring.shifts) * scoring.geometry.bits
        return np.full(searched, len(probes) * self._size * pair_bits)
