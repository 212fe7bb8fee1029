"""What every search method offers, and what it is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery, Segment
from gpuiris.gallery.store import Store

Options: TypeAlias = Mapping[str, float]


@dataclass(frozen=True)
class Goal:
    """Every match at `threshold`; or, with `top`, each probe's best, matching or not.

    With `keep_all_scored`, a method picks its candidates as it would for `threshold`, and returns
    them all, matching or not. An evaluation takes hit and penetration rates from those.
    """

    scoring: Scoring
    threshold: float
    top: int | None = None
    keep_all_scored: bool = False

    @cached_property
    def min_key(self) -> int:
        return self.scoring.min_key(self.threshold)

    def min_keys(self, probes: int) -> Array:
        return np.full(probes, NO_MIN_KEY if self.top or self.keep_all_scored else self.min_key)

    def matches(self, hits: Hits) -> Array:
        passed: Array = hits.rank_key(self.scoring) >= self.min_key
        return passed


@dataclass
class ProbeBatch:
    """A batch of probes on its way through the segments.

    `min_keys` is the least rank key wanted of each probe. `enrolled_at` is the first probe's
    enrolment
    number where the probes are a run of the gallery's own records. `work` counts what is spent,
    and `spent_bits` each probe's bit comparisons.
    """

    gallery: Gallery
    backend: Backend
    goal: Goal
    probes: Templates
    min_keys: Array
    enrolled_at: int | None = None
    work: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.spent_bits = np.zeros(len(self.probes), np.int64)

    def spend(self, kind: str, counts: Array | int, bits: Array | int) -> None:
        """Record comparisons of a `kind`, of so many `bits`. Each is one number or one a probe."""
        each = np.broadcast_to(counts, len(self.probes)).astype(np.int64)
        self.spent_bits += each * bits
        self.work[kind] += int(each.sum())
        self.work["bit_comparisons"] += int((each * bits).sum())

    def _count_scored(self, probes: Array, rows: int = 1) -> None:
        scoring, counts = self.goal.scoring, np.bincount(probes, minlength=len(self.probes))
        self.spend("scored_pairs", counts * rows, len(scoring.shifts) * scoring.geometry.bits)

    def score(self, segment: Segment, probes: Array, rows: Array) -> Hits:
        """Score candidates exactly, once each however often they are listed."""
        keys = np.sort(probes.astype(np.int64) * len(segment) + rows)
        pairs = np.array(np.divmod(keys[np.diff(keys, prepend=-1) > 0], len(segment)))
        self._count_scored(pairs[0])
        gallery = segment.templates(pairs[1])
        return self.backend.score_pairs(
            self.probes, gallery, pairs, self.goal.scoring, self.min_keys
        )

    def scan(self, gallery: Templates, rows: int, which: Array | None = None) -> Hits:
        """Search the first `rows` templates exactly, with all the probes or with `which`."""
        if which is not None and len(which) == len(self.probes):
            which = None
        probes, min_keys = (
            (self.probes, self.min_keys)
            if which is None
            else (self.probes[which], self.min_keys[which])
        )
        self._count_scored(np.arange(len(probes)) if which is None else which, rows)
        scoring, top = self.goal.scoring, self.goal.top
        # Each probe's K-th best so far is the min_key for the next stretch, which is much longer.
        start, stop = 0, min(rows, 4 * top) if top and (min_keys == NO_MIN_KEY).any() else rows
        hits = Hits.join([])
        while start < rows and len(probes):
            hits = Hits.join(
                [hits, self.backend.scan(probes, gallery, slice(start, stop), scoring, min_keys)]
            )
            if top:
                hits = hits.ranked(scoring, top)
                min_keys = raised_min_keys(min_keys, hits, scoring, top)
            start, stop = stop, min(rows, 8 * stop)
        return hits if which is None else hits.renumbered(probes=which)

    def scan_rows(self, segment: Segment, rows: Array, which: Array) -> Hits:
        """Search these rows of a segment exactly, with the probes `which`."""
        hits = self.scan(segment.templates(rows)[rows], len(rows), which)
        return hits.renumbered(gallery=rows)


def raised_min_keys(min_keys: Array, ranked: Hits, scoring: Scoring, top: int) -> Array:
    """The keys that a later record needs to enter the top. In a tie the earlier record stays."""
    last = ranked[ranked.ranks() == top]
    min_keys = min_keys.copy()
    min_keys[last.probe] = np.maximum(min_keys[last.probe], last.rank_key(scoring) + 1)
    return min_keys


@dataclass(frozen=True)
class Method:
    """A method with all its settings fixed. Fields hold only what JSON can, so runs can resume."""

    name: ClassVar[str]
    indexed: ClassVar[bool] = True
    options: ClassVar[Mapping[str, tuple[float, float]]] = {}  # the least and most of each

    @property
    def exact(self) -> bool:
        return False

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        """Take what `options` leaves open from the gallery."""
        return cls()

    @property
    def index_settings(self) -> Any:
        """What the index depends on; None for a method without one."""
        return None

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        """The arrays of one segment's index."""
        return {}

    def index(self, segment: Segment, backend: Backend) -> Store:
        return segment.index(self.name, self.index_settings, lambda own: self.build(own, backend))

    def prepare(self, batch: ProbeBatch) -> Any:
        """The form of the probes that `search` takes, made once for all segments."""
        return None

    def search(self, batch: ProbeBatch, prepared: Any, segment: Segment, rows: int) -> Hits:
        """Exactly scored hits among the segment's first `rows` rows, each once, in any order."""
        raise NotImplementedError
