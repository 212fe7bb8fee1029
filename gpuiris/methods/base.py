"""What every search method offers, and what it is given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from gpuiris.backends.blocks import Block, Part
from gpuiris.backends.protocol import Backend, Batch, Request
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.gallery import Gallery, Segment
from gpuiris.gallery.store import Store

Options: TypeAlias = Mapping[str, float]
QueuedHits: TypeAlias = Callable[[], Hits]  # waits for the hits

TUNING_STEPS = 200  # in a threshold of one


@dataclass(frozen=True)
class Goal:
    """Every match at `threshold`; or, with `top`, each probe's best, matching or not.

    With `keep_all_scored`, a method picks its candidates as it would for `threshold`, and returns
    them all, matching or not. An evaluation takes hit and penetration rates from those.

    With `lead`, a looser threshold, the pairs that reach it are returned too. An index need not
    keep all of those.
    """

    scoring: Scoring
    threshold: float
    top: int | None = None
    keep_all_scored: bool = False
    lead: float | None = None

    @cached_property
    def min_key(self) -> int:
        return self.scoring.min_key(self.threshold)

    def for_tuning(self) -> Goal:
        """A little looser, so that the small steps of a default threshold bring no new tuning."""
        return Goal(self.scoring, math.ceil(self.threshold * TUNING_STEPS) / TUNING_STEPS)

    @cached_property
    def _least_returned_key(self) -> int:
        if self.top or self.keep_all_scored:
            return NO_MIN_KEY
        return self.min_key if self.lead is None else self.scoring.min_key(self.lead)

    def min_keys(self, probes: int) -> Array:
        return np.full(probes, self._least_returned_key)

    def matches(self, hits: Hits) -> Array:
        passed: Array = hits.rank_key(self.scoring) >= self.min_key
        return passed


class Workload(NamedTuple):
    """So many `probes` search a gallery of so many `records`. If they are `enrolled`, they are its
    last records, and each meets only those before it. A search that is made `as_a_check` on
    a larger one must go the same way, even where another would be quicker."""

    probes: int
    records: int
    enrolled: bool = False
    as_a_check: bool = False

    @property
    def pairs(self) -> int:
        later = self.probes * (self.probes + 1) // 2 if self.enrolled else 0
        return self.probes * self.records - later


@dataclass
class ProbeBatch:
    """A batch of probes on its way through the gallery.

    If the probes are `enrolled`, they are the gallery's own records, and `request.stops` holds
    their enrolment numbers. With `unindexed_apart`, another batch takes the probes that the index
    cannot serve. `work` counts what is spent, and `spent_bits` each probe's bit comparisons.
    """

    gallery: Gallery
    backend: Backend
    goal: Goal
    request: Request
    enrolled: bool = False
    unindexed_apart: bool = False
    work: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.probes = self.request.probes
        self.spent_bits = np.zeros(len(self.probes), np.int64)

    @cached_property
    def prepared(self) -> Batch:
        return self.backend.prepare(self.request)

    def rows_met(self, blocks: Sequence[Block]) -> Array:
        """How many of the blocks' records each probe is searched against."""
        met = np.zeros(len(self.probes), np.int64)
        for block in blocks:
            met += self.request.rows_met(block.first, len(block))
        return met

    def spend(self, kind: str, counts: Array | int, bits: Array | int) -> None:
        """Record comparisons of a `kind`, of so many `bits`. Each is one number or one a probe."""
        each = np.broadcast_to(counts, len(self.probes)).astype(np.int64)
        self.spent_bits += each * bits
        self.work[kind] += int(each.sum())
        self.work["bit_comparisons"] += int((each * bits).sum(dtype=np.float64))

    def spend_on_scores(self, counts: Array | int) -> None:
        scoring = self.goal.scoring
        self.spend("scored_pairs", counts, len(scoring.shifts) * scoring.geometry.bits)

    def score(self, blocks: Sequence[Block], probes: Array, numbers: Array) -> Hits:
        """Score candidates exactly, once each however often they are listed."""
        width = self.gallery.end
        keys = np.sort(probes.astype(np.int64) * width + numbers)
        pairs = np.array(np.divmod(keys[np.diff(keys, prepend=-1) > 0], width))
        self.spend_on_scores(np.bincount(pairs[0], minlength=len(self.probes)))
        return self.prepared.score(blocks, pairs)

    def scan(self, blocks: Sequence[Block], which: Array | None = None) -> QueuedHits:
        """Search the blocks exactly, with all the probes or with those of the indexes `which`."""
        met = self.rows_met(blocks)
        if which is None or len(which) == len(self.probes):
            self.spend_on_scores(met)
            everyone = self.prepared.scan(blocks)
            return lambda: everyone().hits
        if not len(which):
            return lambda: Hits.join([])
        self.spend_on_scores(np.bincount(which, minlength=len(met)) * met)
        queued = self.backend.prepare(self.request.only(which)).scan(blocks)
        return lambda: queued().hits.renumbered(probes=which)


@dataclass(frozen=True)
class Method:
    """A method with all its settings fixed. Fields hold only what JSON can, so runs can resume."""

    name: ClassVar[str]
    indexed: ClassVar[bool] = True
    options: ClassVar[Mapping[str, tuple[float, float]]] = {}  # the least and most of each
    usual_speedup: ClassVar[float] = 1  # over exhaustive search, for sizing tasks
    queued: ClassVar[bool] = True  # whether a device does the search, and so wants large batches

    @property
    def exact(self) -> bool:
        return False

    @property
    def tuned_miss_rate(self) -> float | None:
        """The share of planted mates that it is meant to miss. A run that misses far more of its
        canaries is stopped. None for a method that promises nothing."""
        return 0.0 if self.exact else None

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        """Take what `options` leaves open from the gallery."""
        return cls()

    @classmethod
    def restore(
        cls, fields: Mapping[str, Any], gallery: Gallery, backend: Backend, goal: Goal
    ) -> Self:
        """The method whose `fields` a run has recorded, in this release or an earlier one."""
        return cls(**fields)

    def for_search(
        self, gallery: Gallery, backend: Backend, goal: Goal, workload: Workload
    ) -> Self:
        """With the settings that depend on how large a search is."""
        return self

    @property
    def note(self) -> str | None:
        """What a user should be told of the choice that `for_search` made."""
        return None

    @property
    def sifts(self) -> bool:
        """Whether a search goes by `search/sifting.py`, and not batch by batch."""
        return False

    def indexes(self, gallery: Gallery) -> list[Method]:
        """The methods whose indexes a search reads."""
        return [self]

    @property
    def index_settings(self) -> Any:
        """What the index depends on; None for a method without one."""
        return None

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        """The arrays of one segment's index."""
        return {}

    def index(self, segment: Segment, backend: Backend) -> Store:
        return segment.index(
            self.name, self.index_settings, lambda templates: self.build(templates, backend)
        )

    def block(self, gallery: Gallery, backend: Backend, parts: Sequence[Part]) -> Block:
        """Neighbouring segments, with their indexes."""
        index_name = repr((self.name, self.index_settings))
        search = (gallery.manifest.content, index_name)
        return Block(parts, search, index_name, lambda segment: self.index(segment, backend))

    def index_bytes(self, geometry: Geometry) -> int:
        """About how much of a device's memory the index takes for each record."""
        return 0

    def probe_bytes(self, scoring: Scoring) -> int:
        """About how much memory a prepared probe takes beside its template."""
        return 0

    def unindexed(self, valid_bits: Array) -> Array:
        """Which probes of these `valid_bits` the index cannot serve, so that they are searched
        exactly. A runner may gather those of many batches into one."""
        return np.zeros(len(valid_bits), bool)

    def queue(self, batch: ProbeBatch, blocks: Sequence[Block]) -> QueuedHits:
        """Start to search the blocks. The hits are exactly scored, each once, in any order, and
        `hits.gallery` holds enrolment numbers. They may include records past a probe's stop."""
        raise NotImplementedError
