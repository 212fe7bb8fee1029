"""Chooses the screen from a sample of the gallery, with no labels.

Planted mates set each stage's margin, impostors give each size's pass rate, and the sizes with the
least predicted cost win. Nothing is timed, so every backend and machine chooses the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.backends.reference import count_common
from gpuiris.backends.sketches import (
    LEVELS,
    MAX_STEPS,
    STEP_BITS,
    WIDE_STEP_BITS,
    SketchShape,
    lagged_agreement,
)
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, count_bits
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.methods.cascade.rule import USUAL_BIAS, offsets, weights
from gpuiris.methods.planted import plant

SAMPLE = 2048
SAMPLE_BITS = 1 << 25
ROUNDS = 4  # attempts at a mate for each sampled template
TRIAL_MATES = 1024  # for comparing sizes
IMPOSTOR_PROBES = 384
TEXTURE_SAMPLE = 256
MIN_TEMPLATES, MIN_MATES = 200, 500
MISS_SHARES = (0.75, 0.15)  # each stage's, of the planted mates that `recall` allows to be lost
# The sample's masks overlap more than the rule assumes. Margins count on at most this much of
# that, since probes from another sensor need not.
TRUSTED_OVERLAP = 0.025

QUERY_SPACINGS = (1, 3, 5, 7, 9, 13)  # in shifts
LEAST_CORRELATION = 0.3  # between a query and the furthest shift that it stands for
WIDE_SIZES = tuple(WIDE_STEP_BITS * steps for steps in (1, 2, 3, 4, 6, 8))
MAX_WIDE_BITS = WIDE_SIZES[-1]

WIDE_BIT = 0.25  # a cost that stands for the memory and preparation of a wider stage two
LARGE_GALLERY = 1 << 19


class Costs(NamedTuple):
    """In about the time that stage one takes for one bit of one query.

    A GPU pays for each `query_bit` of stage one, and a CPU mostly for each `changed_bit` from one
    query to the next. A `survivor` goes through stage two. The last three are for each bit at each
    shift: of stage two, of a listed pair's score, and of exhaustive search.
    """

    query_bit: float
    changed_bit: float
    survivor: float
    confirmed_bit: float
    scored_bit: float
    scanned_bit: float


# A GPU searches a small gallery in moments whatever the sizes, so those are tuned for a CPU, and
# large ones for a GPU. The choice does not follow the backend, or the tables would too.
CPU_COSTS, GPU_COSTS = Costs(0.28, 3.2, 8e4, 8, 6, 1.3), Costs(1, 0, 1.2e6, 100, 300, 4)


@dataclass(frozen=True)
class _Mates:
    """Pairs near the threshold. Each probe is already rotated to its best shift, `hits.shift`."""

    probes: Templates
    rows: Templates
    hits: Hits

    def first(self, count: int) -> "_Mates":
        return _Mates(self.probes[:count], self.rows[:count], self.hits[:count])


@dataclass(frozen=True)
class _Fit:
    """One stage's rule, and the spread of impostors' agreement."""

    shape: SketchShape
    queries: int
    slope: float
    margin: float
    spread: float

    def pass_rate(self, overlap: Array) -> Array:
        """For one query, where the two weights less one are `overlap`."""
        from scipy.special import ndtr

        return np.asarray(ndtr((self.margin - self.slope * overlap) / self.spread))


def _margin(errors: Array, leeway: Array, misses: float) -> float:
    """The margin that loses `misses` of the mates.

    Each mate is expected to pass the rule by its `leeway`, and falls short of that by its error.
    The sample is too small to show the far tail of the errors. It is taken as normal, with the
    wider of the deviations that a near and a far quantile give.
    """
    from scipy.special import ndtr

    middle, rates = np.median(errors), np.array([0.16, max(0.005, 15 / len(errors))])
    normal = [-NormalDist().inv_cdf(rate) for rate in rates]
    deviation = max(1, *(np.quantile(errors, 1 - rates) - middle) / normal)
    distances = np.linspace(-3, 7, 51)
    lost = ndtr(-distances[:, None] - leeway[:TRIAL_MATES] / deviation).mean(axis=1)
    return float(middle + deviation * np.interp(-np.log(misses), -np.log(lost + 1e-300), distances))


def _planted_mates(sample: Templates, size: int, backend: Backend, goal: Goal) -> _Mates:
    originals = sample[np.resize(np.arange(len(sample)), size)]
    rounds = [plant(originals, backend, goal, seed, seed % 2 == 1) for seed in range(ROUNDS)]
    hits = Hits.join([hits.offset(0, index * size) for index, (_, hits) in enumerate(rounds)])
    hits = hits[np.random.default_rng(0).permutation(len(hits))]
    probes = originals[hits.probe]
    for shift in np.unique(hits.shift):
        rotated = probes[hits.shift == shift].rotated(shift)
        probes.codes[hits.shift == shift] = rotated.codes
        probes.masks[hits.shift == shift] = rotated.masks
    return _Mates(probes, Templates.join([mates for mates, _ in rounds])[hits.gallery], hits)


class _ScreenTuner:
    def __init__(
        self, sample: Templates, backend: Backend, goal: Goal, recall: float, costs: Costs
    ) -> None:
        self.sample, self.backend, self.goal, self.recall = sample, backend, goal, recall
        self.scoring, self.geometry = goal.scoring, goal.scoring.geometry
        self.costs, self.weights = costs, weights(self.scoring.normalised)
        self.levels = sample.valid_bits.astype(np.int64) * LEVELS // self.geometry.bits
        self.usual_level = int(np.median(self.levels))
        # The sample is in random order, so its neighbours are random pairs.
        self.overlaps = self.weights[self.levels] + self.weights[np.roll(self.levels, 1)] - 1
        self.exhaustive_cost = costs.scanned_bit * len(self.scoring.shifts) * self.geometry.bits
        self.correlations = cache(self._correlations)
        self.spread = cache(self._spread)

    def _correlations(self, lag: int) -> Array:
        """Of a few templates, each with itself `lag` columns on."""
        few = self.sample[:TEXTURE_SAMPLE]
        correlations: Array = lagged_agreement(few, lag) / few.valid_bits
        return correlations

    def lag(self, queries: int) -> int:
        return int(np.abs(offsets(self.scoring, queries)).max())

    def query_counts(self) -> list[int]:
        """Those that leave no shift too far from a query for this gallery's texture."""
        counts: list[int] = []
        for spacing in QUERY_SPACINGS:
            queries = -(-2 * self.scoring.max_shift // spacing) + 1
            if self.correlations(self.lag(queries)).mean() < LEAST_CORRELATION:
                break
            counts += [] if queries in counts else [queries]
        return counts

    def narrow_shape(self, bits: int) -> SketchShape:
        """With ballast for the scatter of the rows' ones, and for all but the heaviest masks."""
        heavy_level = int(np.quantile(self.levels, 0.01))
        lost_weight = self.weights[self.usual_level] - self.weights[heavy_level]
        for_masks = bits * (1 - 2 * self.goal.threshold) * lost_weight / 4
        ballast = (2.5 * np.sqrt(bits) / 4 + for_masks) / (1 - USUAL_BIAS)
        return SketchShape(self.geometry, bits, 32 * min(int(ballast // 32) + 1, bits // 128))

    def _spread(self, shape: SketchShape) -> float:
        """The deviation of a normal distribution whose tail is that of impostors' agreement.

        Sizes differ in ways that no model foresees, so each one's tail is measured.
        """
        far = np.array([self.geometry.columns // 2])
        queries = self.backend.sketch(self.sample[:IMPOSTOR_PROBES], shape, far, True)
        rows = self.backend.sketch(self.sample, shape, 0 * far, False)
        common = count_common(queries.bits[:, 0], rows.bits[:, 0])
        agreement = (4 * common.astype(np.int32) - 2 * queries.ones - 2 * rows.ones.T).ravel()
        rank = max(50, len(agreement) // 5000)
        tail = shape.sampled + int(np.partition(agreement, -rank)[-rank])
        return max(tail / -NormalDist().inv_cdf(rank / len(agreement)), shape.sampled**0.5)

    def fits(self, shape: SketchShape, counts: list[int], mates: _Mates) -> list[_Fit]:
        """The rule for each number of queries. A shape with ballast is stage one's."""
        scoring, hits, max_lag = self.scoring, mates.hits, max(map(self.lag, counts))
        queries = self.backend.sketch(mates.probes, shape, np.arange(-max_lag, max_lag + 1), True)
        rows = self.backend.sketch(mates.rows, shape, np.zeros(1, np.int64), False)
        row_weights = self.weights[shape.levels(mates.rows.valid_bits, rows.seen[:, 0])]
        correlation = np.array([self.correlations(lag).mean() for lag in range(max_lag + 1)])
        misses = MISS_SHARES[0 if shape.ballast else 1] * (1 - self.recall)
        shared = hits.valid / self.geometry.bits
        true_overlap = np.sqrt(shared) if scoring.normalised else shared
        fits = []
        for count in counts:
            offset = offsets(scoring, count)[hits.shift + scoring.max_shift]
            nearest = np.arange(len(hits)), offset + max_lag
            differing = (queries.bits[nearest] ^ rows.bits[:, 0])[:, : shape.sampled // 8]
            agreement = shape.sampled - 2 * count_bits(differing)
            whole = (hits.valid - 2 * hits.differing) / self.geometry.bits
            expected = shape.sampled * whole * correlation[np.abs(offset)]
            probe_weights = self.weights[
                shape.levels(mates.probes.valid_bits, queries.seen[nearest])
            ]
            slope = shape.sampled * (1 - 2 * self.goal.threshold) * correlation[self.lag(count)]
            overlap = np.maximum(probe_weights + row_weights - 1, true_overlap - TRUSTED_OVERLAP)
            leeway = expected - slope * overlap
            margin = _margin(expected - agreement, leeway, misses)
            fits.append(_Fit(shape, count, float(slope), margin, self.spread(shape)))
        return fits

    def survivor_cost(self, narrow: _Fit, wide: _Fit, overlap: Array) -> Array:
        """What a pair costs on average after stage one."""
        shifts = len(self.scoring.shifts)
        survivors = narrow.queries * narrow.pass_rate(overlap)
        scored = np.minimum(survivors, np.minimum(shifts * wide.pass_rate(overlap) / 2, 1))
        confirming = (
            self.costs.survivor
            + self.costs.confirmed_bit * wide.shape.bits * shifts / narrow.queries
        )
        cost: Array = (
            survivors * confirming + scored * self.costs.scored_bit * shifts * self.geometry.bits
        )
        return cost

    def cost(self, stages: tuple[_Fit, _Fit]) -> float:
        """Of an average pair. One that would cost more than an exact search gets that instead."""
        narrow, wide = stages
        later = np.minimum(self.survivor_cost(narrow, wide, self.overlaps), self.exhaustive_cost)
        spacing = round(2 * self.scoring.max_shift / max(1, narrow.queries - 1))
        changed = 0.5 + (narrow.queries - 1) * (1 - self.correlations(spacing).mean()) / 2
        each_bit = self.costs.query_bit * narrow.queries + self.costs.changed_bit * changed
        return float(each_bit * narrow.shape.bits + WIDE_BIT * wide.shape.bits + later.mean())

    def least_valid_bits(self, narrow: _Fit, wide: _Fit) -> int:
        """With fewer, a template costs more to screen against usual ones than to search exactly."""
        overlap = self.weights + self.weights[self.usual_level] - 1
        heavy_levels = int((self.survivor_cost(narrow, wide, overlap) > self.exhaustive_cost).sum())
        return max(1, heavy_levels * self.geometry.bits // LEVELS)


def _choose(tuner: _ScreenTuner, mates: _Mates, pinned: Mapping[str, int]) -> tuple[_Fit, _Fit]:
    """The cheapest sizes on a small sample, fitted on the whole of it."""
    geometry, shifts, few = tuner.geometry, len(tuner.scoring.shifts), mates.first(TRIAL_MATES)
    counts = tuner.query_counts()
    if "queries" in pinned:
        counts = [min(shifts, max(2, pinned["queries"]))]
    # Mates and impostors are far enough apart with about this many bits.
    guess = (100 if tuner.costs is GPU_COSTS else 85) / (1 - 2 * tuner.goal.threshold) ** 2
    sizes = [STEP_BITS * steps for steps in range(2, MAX_STEPS + 1)]
    sizes = [size for size in sizes if size <= max(sizes[0], geometry.bits)]
    sizes = sorted(sizes, key=lambda size: abs(np.log(size / guess)))[:5]
    wide_sizes = [size for size in WIDE_SIZES if size < geometry.bits + WIDE_STEP_BITS]
    wide_sizes = sorted(wide_sizes, key=lambda size: abs(np.log(size / guess / 3)))[:3]
    narrow_fits = [
        fit
        for size in ([pinned["bits"]] if "bits" in pinned else sizes)
        for fit in tuner.fits(tuner.narrow_shape(size), counts, few)
    ]
    wide_fits = [
        tuner.fits(SketchShape(geometry, size), [shifts], few)[0]
        for size in ([pinned["wide_bits"]] if "wide_bits" in pinned else wide_sizes)
    ]
    best = min(product(narrow_fits, wide_fits), key=tuner.cost)
    narrow, wide = (tuner.fits(fit.shape, [fit.queries], mates)[0] for fit in best)
    return narrow, wide


def tune(
    gallery: Gallery, backend: Backend, goal: Goal, recall: float, pinned: Mapping[str, int]
) -> dict[str, Any]:
    """The fields of a `Cascade`; none where no screen would beat exhaustive search."""
    size = max(MIN_TEMPLATES, min(SAMPLE, SAMPLE_BITS // goal.scoring.geometry.bits))
    sample = gallery.sample(size, seed=1)
    if len(sample) < MIN_TEMPLATES or recall == 1 or goal.threshold >= 0.5:
        return {}
    mates = _planted_mates(sample, size, backend, goal)
    if len(mates.hits) < MIN_MATES:
        return {}
    costs = GPU_COSTS if gallery.end >= LARGE_GALLERY else CPU_COSTS
    tuner = _ScreenTuner(sample, backend, goal, recall, costs)
    narrow, wide = _choose(tuner, mates, pinned)
    if not pinned and tuner.cost((narrow, wide)) > 0.7 * tuner.exhaustive_cost:
        return {}
    usual_correlation = np.quantile(tuner.correlations(tuner.lag(narrow.queries)), 0.05)
    return {
        "bits": narrow.shape.bits,
        "ballast": narrow.shape.ballast,
        "queries": narrow.queries,
        "wide_bits": wide.shape.bits,
        "threshold": goal.threshold,
        "normalised": goal.scoring.normalised,
        "slopes": [round(fit.slope, 1) for fit in (narrow, wide)],
        "margins": [round(fit.margin, 1) for fit in (narrow, wide)],
        "spreads": [round(fit.spread, 1) for fit in (narrow, wide)],
        "usual_level": tuner.usual_level,
        "usual_correlation": max(1, int(LEVELS * usual_correlation)),
        "least_valid_bits": tuner.least_valid_bits(narrow, wide),
    }
