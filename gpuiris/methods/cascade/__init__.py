"""A screen of sketches in two stages, then exact scores for what is left."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.protocol import Backend
from gpuiris.backends.sketches import (
    MAX_STEPS,
    STEP_BITS,
    UNREACHABLE,
    WIDE_STEP_BITS,
    Screen,
    SketchShape,
)
from gpuiris.core.errors import InputError
from gpuiris.core.progress import log
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal, Method, Options, ProbeBatch, QueuedHits
from gpuiris.methods.cascade.heavy import scan_heavy_rows
from gpuiris.methods.cascade.rule import StageRule, nearest_query, offsets, query_shifts
from gpuiris.methods.cascade.tuning import MAX_WIDE_BITS, tune

DEFAULT_RECALL = 0.999
# How far each stage's cut moves from the threshold toward that of leads. Stage one's is costly to
# move, and a pair of subjects has a second chance in the other eye.
LEAD_SHARES = (0.2, 0.6)
UNSHIFTED = np.zeros(1, np.int64)

# In a search for the top K, stage two passes about TOP_PASSED * K impostors of the gallery, and at
# least TOP_LEAST. Stage one passes TOP_NARROW times as many, unless that is over TOP_MOST of all.
TOP_PASSED, TOP_LEAST, TOP_NARROW, TOP_MOST = 20, 60, 12, 0.5


@dataclass(frozen=True)
class Cascade(Method):
    """Without `bits` there is no screen, and every pair is scored exactly.

    Stage one compares sketches of `bits` bits, `ballast` included, at `queries` shifts. Stage two
    compares `wide_bits` at every shift. `slopes` and `margins` give each stage's `StageRule` at
    `threshold`, and `spreads` are the standard deviations of impostors' agreement. Templates with
    fewer than `least_valid_bits` are *heavy*, and are searched exactly.
    """

    name = "cascade"
    usual_speedup = 30
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "recall": (0.5, 1.0),
        "bits": (2 * STEP_BITS, MAX_STEPS * STEP_BITS),
        "queries": (1, 1 << 16),
        "wide_bits": (WIDE_STEP_BITS, MAX_WIDE_BITS),
    }

    recall: float
    bits: int = 0
    ballast: int = 0
    queries: int = 0
    wide_bits: int = 0
    threshold: float = 0
    normalised: bool = True
    slopes: Sequence[float] = ()
    margins: Sequence[float] = ()
    spreads: Sequence[float] = ()
    usual_level: int = 0
    usual_correlation: int = 0
    least_valid_bits: int = 0

    def __post_init__(self) -> None:
        for name in ("slopes", "margins", "spreads"):  # JSON gives lists, which cannot be hashed
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        recall = options.get("recall", DEFAULT_RECALL)
        pinned = {name: int(value) for name, value in options.items() if name != "recall"}
        if pinned.get("bits", 0) % STEP_BITS or pinned.get("wide_bits", 0) % WIDE_STEP_BITS:
            raise InputError(
                f"cascade needs a multiple of {STEP_BITS} for bits, and of {WIDE_STEP_BITS} for "
                "wide_bits."
            )
        # A new rule needs a new index, so appends and the small steps of a default threshold
        # must not bring one. The probes' cuts follow the true threshold regardless.
        part = gallery.settled()
        near = goal.for_tuning()
        key = ("sketches", asdict(near), recall, pinned)
        fields = part.remembered("screen", key, lambda: tune(part, backend, near, recall, pinned))
        if not fields:
            log.info("No screen keeps this recall here at less cost; every pair is scored exactly.")
        return cls(recall, **fields)

    @classmethod
    def restore(
        cls, fields: Mapping[str, Any], gallery: Gallery, backend: Backend, goal: Goal
    ) -> Self:
        if "cells" not in fields:
            return cls(**fields)
        # Release 0.1.0 recorded another kind of screen. One that keeps as much takes its place.
        if not fields["cells"]:
            return cls(fields["recall"])
        return cls.fit(gallery, backend, goal, {"recall": fields["recall"]})

    @property
    def exact(self) -> bool:
        return not self.bits

    @property
    def tuned_miss_rate(self) -> float:
        return 0.0 if self.exact else 1 - self.recall

    @property
    def index_settings(self) -> Any:
        if self.exact:
            return None
        sizes = (self.bits, self.ballast, self.wide_bits)
        return (*sizes, *self.slopes, self.normalised, self.usual_level, self.least_valid_bits)

    def _rules(self, geometry: Geometry) -> list[StageRule]:
        shapes = (
            SketchShape(geometry, self.bits, self.ballast),
            SketchShape(geometry, self.wide_bits),
        )
        return [
            StageRule(shape, self.normalised, slope, margin, self.usual_level)
            for shape, slope, margin in zip(shapes, self.slopes, self.margins, strict=True)
        ]

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        """What a `Screen` reads, and the `heavy` rows, which never pass it."""
        valid_bits, rules = templates.valid_bits, self._rules(templates.geometry)
        narrow, wide = (backend.sketch(templates, rule.shape, UNSHIFTED, False) for rule in rules)
        narrow_bias, wide_bias = rules[0].bias(narrow, valid_bits), rules[1].bias(wide, valid_bits)
        # A bias that is raised to zero only lets more pass. One above the ballast cannot be stored.
        unscreened = (valid_bits < self.least_valid_bits) | (narrow_bias > self.ballast)
        ballasts = np.packbits(np.tri(self.ballast + 1, self.ballast, -1, bool), axis=1)
        narrow_rows = narrow.bits[:, 0]
        narrow_rows[:, -self.ballast // 8 :] = ballasts[narrow_bias.clip(0, self.ballast)]
        narrow_rows[unscreened], wide_bias[unscreened] = 0, -UNREACHABLE
        heavy = np.flatnonzero(unscreened & (valid_bits > 0))
        return {"narrow": narrow_rows, "wide": wide.bits[:, 0], "bias": wide_bias, "heavy": heavy}

    def index_bytes(self, geometry: Geometry) -> int:
        return (self.bits + self.wide_bits) // 8 + 4

    def probe_bytes(self, scoring: Scoring) -> int:
        return (self.queries * self.bits + len(scoring.shifts) * self.wide_bits) // 8

    def unindexed(self, valid_bits: Array) -> Array:
        return (valid_bits > 0) & (valid_bits < self.least_valid_bits)

    def queue(self, batch: ProbeBatch, blocks: Sequence[Block]) -> QueuedHits:
        goal, valid_bits = batch.goal, batch.probes.valid_bits
        share = (
            max(TOP_LEAST, TOP_PASSED * goal.top) / max(len(batch.gallery), 1) if goal.top else 0
        )
        heavy = self.unindexed(valid_bits)
        if self.exact or TOP_NARROW * share > TOP_MOST:
            return batch.scan(blocks, np.flatnonzero(~heavy) if batch.unindexed_apart else None)
        searches = []
        if heavy.any() and not batch.unindexed_apart:
            searches.append(batch.scan(blocks, np.flatnonzero(heavy)))
        screened = valid_bits >= self.least_valid_bits
        if screened.any():
            searches.append(scan_heavy_rows(batch, blocks, screened))
            searches.append(self._screen(batch, blocks, screened, share))
        # Once the last search is done so are the others, and the host waits only once.
        return lambda: Hits.join([search() for search in reversed(searches)])

    def _screen(
        self, batch: ProbeBatch, blocks: Sequence[Block], screened: Array, share: float
    ) -> QueuedHits:
        screen = _screen_of(self, batch.goal, share)
        queued = batch.prepared.screen(blocks, screen)
        batch.spend("screened_pairs", batch.rows_met(blocks) * screened, self.queries * self.bits)

        def collect() -> Hits:
            found = queued()
            batch.spend_on_scores(found.scored)
            return found.hits

        return collect


@lru_cache(maxsize=8)
def _screen_of(method: Cascade, goal: Goal, share: float) -> Screen:
    """Loose enough for stage two to pass a `share` of impostors, if that is above zero."""
    scoring = goal.scoring
    every = np.arange(-scoring.max_shift, scoring.max_shift + 1)
    thresholds = goal.threshold + np.array(LEAD_SHARES) * (
        (goal.lead or goal.threshold) - goal.threshold
    )
    steepers = (1 - 2 * thresholds) / (1 - 2 * method.threshold) - 1
    # Neighbouring shifts pass together, so a pair has about as many chances as it has queries.
    rates = np.array([TOP_NARROW, 1]) * share / method.queries
    narrow, wide = [
        rule.stage(shifts, steeper, -NormalDist().inv_cdf(rate) * spread if rate else np.inf)
        for rule, shifts, steeper, rate, spread in zip(
            method._rules(scoring.geometry),
            (query_shifts(scoring, method.queries), every),
            steepers,
            rates,
            method.spreads,
            strict=True,
        )
    ]
    groups = np.searchsorted(nearest_query(scoring, method.queries), np.arange(method.queries + 1))
    lag = int(np.abs(offsets(scoring, method.queries)).max())
    return Screen(narrow, wide, groups, lag, method.usual_correlation, method.least_valid_bits)
