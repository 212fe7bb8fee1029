"""Sorts records into buckets, so that mates meet and most impostors never do.

Sifting serves a million probes at a time, and gives each a few candidates to be scored exactly.
The cascade takes what sifting does not serve: small searches, and probes with too many candidates.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.blocks import Block, Part
from gpuiris.backends.protocol import Backend
from gpuiris.backends.sketches import LEVELS
from gpuiris.backends.spectra import COMPONENTS, RANKS, Sifting
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Geometry
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal, Method, Options, ProbeBatch, QueuedHits, Workload
from gpuiris.methods.cascade import DEFAULT_RECALL as CASCADE_RECALL
from gpuiris.methods.cascade import Cascade
from gpuiris.methods.cascade.heavy import scan_heavy_rows
from gpuiris.methods.cascade.tuning import MIN_TEMPLATES
from gpuiris.methods.sieve import costs
from gpuiris.methods.sieve.basis import SpectrumIndex, has_spectrum
from gpuiris.methods.sieve.tuning import SieveTuner

DEFAULT_RECALL = 0.96
WORTHWHILE = 0.7  # of the cascade's predicted time. The rest allows for the model's errors.
# Tuning may show that buckets would not pay. Beside a shorter search, it would add over a tenth.
LEAST_CASCADE_NS = 10e9
LEAST_PROBES = 2000  # ranking a row for all the rounds costs about as much as screening so many
# Of the usual valid bits. A raw score lets a probe with fewer match while it hardly correlates.
LEAST_VALID_FOR_RAW = 0.75
PLANNED_SIZES = [step * int(10**power) for power in range(4, 8) for step in (2, 3, 5, 7, 10, 15)]
UNPAID, UNREACHABLE = "buckets would not pay in this search", "no sizes keep this recall"


@dataclass(frozen=True)
class Sieve(Method):
    """Without `rounds` it is the `cascade`, and `reason` says why. The other sizes are those of
    `Sifting`, and `for_search` sets them. `pinned` holds the options that the user gave.
    """

    name = "sieve"
    usual_speedup = Cascade.usual_speedup
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "recall": (0.5, 1.0),
        "records": (2, 1 << 40),
        "size": (2 * RANKS, COMPONENTS),
        "copies": (1, costs.FIRST_RANKS * RANKS),
        "rounds": (1, costs.MAX_ROUNDS),
    }

    recall: float
    cascade: Cascade
    pinned: Mapping[str, int] = field(default_factory=dict)
    reason: str = ""
    rounds: int = 0
    probe_versions: int = 0
    row_versions: int = 0
    size: int = 0
    copies: int = 0
    most_differing: int = 0
    least_correlation: float = 0
    slots: int = 0

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        recall = options.get("recall", DEFAULT_RECALL)
        cascade = Cascade.fit(gallery, backend, goal, {"recall": max(recall, CASCADE_RECALL)})
        pinned = {name: int(value) for name, value in options.items() if name != "recall"}
        return cls(recall, cascade, pinned)

    @classmethod
    def restore(
        cls, fields: Mapping[str, Any], gallery: Gallery, backend: Backend, goal: Goal
    ) -> Self:
        cascade = Cascade.restore(fields["cascade"], gallery, backend, goal)
        return cls(**{**fields, "cascade": cascade})

    def _tuner(self, gallery: Gallery, backend: Backend, goal: Goal) -> SieveTuner:
        basis = SpectrumIndex.of(gallery).basis
        return SieveTuner(gallery.settled(), backend, goal.for_tuning(), basis, self.recall)

    def _shortlist(
        self, gallery: Gallery, backend: Backend, goal: Goal, workload: Workload
    ) -> list[costs.Choice] | str:
        """Good sizes for a search, or the reason why it is not to be sifted."""
        if goal.top or goal.keep_all_scored:
            return "buckets find matches, and do not rank"
        if not has_spectrum(goal.scoring.geometry):
            return f"codes of {goal.scoring.geometry} bits have no spectrum"
        if len(gallery) < MIN_TEMPLATES:
            return UNPAID
        if self.cascade.exact:
            return UNREACHABLE
        if records := self.pinned.get("records"):
            workload = Workload(records, records, enrolled=True)
        by_cascade = costs.cascade_nanoseconds(self.cascade, workload)
        budget, least = WORTHWHILE * by_cascade, costs.fixed_nanoseconds(goal.scoring, workload)
        if self.pinned or (workload.as_a_check and self.sifts):
            budget = math.inf
        elif workload.probes < LEAST_PROBES or by_cascade < LEAST_CASCADE_NS or least > budget:
            return UNPAID
        if not (choices := self._tuner(gallery, backend, goal).shortlist(workload, self.pinned)):
            return UNREACHABLE
        return choices if choices[0].nanoseconds <= budget else UNPAID

    def for_search(
        self, gallery: Gallery, backend: Backend, goal: Goal, workload: Workload
    ) -> Self:
        plain = type(self)(self.recall, self.cascade, self.pinned)
        choices = self._shortlist(gallery, backend, goal, workload)
        if isinstance(choices, str):
            return replace(plain, reason=choices)
        if rounds := self.pinned.get("rounds"):
            return replace(plain, rounds=rounds, **choices[0].sizes._asdict())
        if best := self._tuner(gallery, backend, goal).best(choices):
            return replace(plain, rounds=best.rounds, **best.sizes._asdict())
        return replace(plain, reason=UNREACHABLE)

    def speed_up(self, gallery: Gallery, backend: Backend, goal: Goal, workload: Workload) -> float:
        """Over the cascade, by the model of a processor's costs; 1 where it would not sift."""
        choices = self._shortlist(gallery, backend, goal, workload)
        if isinstance(choices, str):
            return 1
        return costs.cascade_nanoseconds(self.cascade, workload) / choices[0].nanoseconds

    def pays_from(self, gallery: Gallery, backend: Backend, goal: Goal) -> int | None:
        """About the fewest records like the gallery's whose de-duplication is sifted."""
        for records in PLANNED_SIZES:
            if self.speed_up(gallery, backend, goal, Workload(records, records, True)) > 1:
                return records
        return None

    @property
    def note(self) -> str:
        if self.sifts:
            return f"sieve, in {self.rounds} rounds, to keep {self.recall:.4g} of the hardest mates"
        return f"cascade in place of sieve, as {self.reason}"

    @property
    def tuned_miss_rate(self) -> float:
        return 1 - self.recall if self.sifts else self.cascade.tuned_miss_rate

    @property
    def sifts(self) -> bool:
        return self.rounds > 0

    def sifting(self, gallery: Gallery, goal: Goal) -> Sifting:
        sizes = costs.Sizes(*(getattr(self, name) for name in costs.Sizes._fields))
        return sizes.sifting(SpectrumIndex.of(gallery).basis, goal.scoring.max_shift, self.rounds)

    @property
    def products_per_pair(self) -> float:
        """On average, if the buckets are equally full."""
        shifts, buckets = self.probe_versions * self.row_versions, 4 * self.size**2
        return self.rounds * shifts * self.copies**2 / buckets

    @property
    def scans_heavy_rows(self) -> bool:
        """A normalised score asks more agreement of fewer bits, just as a correlation does. So
        under that score even heavy templates are sifted."""
        return not self.cascade.normalised

    def unsifted(self, valid_bits: Array, geometry: Geometry) -> Array:
        """Which probes are left to the cascade for their masks."""
        usual = self.cascade.usual_level * geometry.bits / LEVELS
        least = max(self.cascade.least_valid_bits, LEAST_VALID_FOR_RAW * usual)
        return (valid_bits > 0) & (valid_bits < least) & self.scans_heavy_rows

    def queue_candidates(
        self, probes: Array, numbers: Array, batch: ProbeBatch, blocks: Sequence[Block]
    ) -> QueuedHits:
        """Finish the search of a sifted batch, whose `probes` have these records as candidates."""
        hits = batch.score(blocks, probes, numbers)
        if not self.scans_heavy_rows:
            return lambda: hits
        heavy = scan_heavy_rows(batch, blocks, np.ones(len(batch.probes), bool))
        return lambda: Hits.join([hits, heavy()]).distinct()

    def indexes(self, gallery: Gallery) -> list[Method]:
        return [self.cascade, SpectrumIndex.of(gallery)] if self.sifts else [self.cascade]

    # A batch that is not sifted is the cascade's.

    @property
    def exact(self) -> bool:
        return self.cascade.exact

    def block(self, gallery: Gallery, backend: Backend, parts: Sequence[Part]) -> Block:
        return self.cascade.block(gallery, backend, parts)

    def index_bytes(self, geometry: Geometry) -> int:
        return self.cascade.index_bytes(geometry)

    def probe_bytes(self, scoring: Scoring) -> int:
        return self.cascade.probe_bytes(scoring)

    def unindexed(self, valid_bits: Array) -> Array:
        return self.cascade.unindexed(valid_bits)

    def queue(self, batch: ProbeBatch, blocks: Sequence[Block]) -> QueuedHits:
        return self.cascade.queue(batch, blocks)
