"""Chooses the screen from a sample of the gallery, with no labels.

Planted mates set each stage's margin, strangers give its pass rate, and the layout with the
least predicted cost wins. Nothing is timed, so every backend and machine chooses the same.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from gpuiris.backends.protocol import LEVELS, MAX_CHOSEN_BITS, Backend
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.methods.cascade.screen import Laid, Layout, screenable
from gpuiris.methods.planted import plant
from gpuiris.scores import Hits, Scoring
from gpuiris.templates import Array, Templates, count_bits

SAMPLE = 2048
SAMPLE_BITS = 1 << 25
ROUNDS = 6  # attempts at a mate for each sampled template
TRIAL_MATES = 384  # for comparing layouts
MIN_TEMPLATES, MIN_MATES = 200, 500
LEVEL_PERCENTILES = (
    0.2,
    1,
    4,
    12,
    30,
    55,
    80,
)  # of valid bits, where each level but the first starts
MISS_SHARES = (0.4, 0.1)  # of the misses that `recall` allows; the rest is a reserve

# Nanoseconds on one AVX-512 core. Only their ratios matter.
CHOSEN_BIT, GRID_BIT, SURVIVOR, COMPARED_BIT, SCANNED_BIT = 0.0008, 0.00004, 25.0, 0.0025, 0.0003


@dataclass(frozen=True)
class _Mates:
    originals: Templates
    mates: Templates
    strangers: Templates
    hits: Hits

    def first(self, count: int) -> "_Mates":
        return _Mates(*(part[:count] for part in vars(self).values()))


def _seen(laid: Laid, grid: dict[str, Array]) -> Array:
    """What each stage sees of pattern i and grid row i: (Q,) and (Q, shifts)."""
    patterns, (_, shifts, size) = laid.patterns, laid.patterns.codes.shape
    first = laid.chosen_bits - 2 * count_bits(patterns.chosen & (patterns.centres ^ grid["codes"]))
    valid = patterns.masks & grid["masks"][:, None]
    differing = valid & (patterns.codes ^ grid["codes"][:, None])
    n, d = (count_bits(bits.reshape(-1, size)).reshape(-1, shifts) for bits in (valid, differing))
    first = first / np.sqrt(np.maximum(laid.chosen_bits, 1))
    return np.array(np.broadcast_arrays(first[:, None], (n - 2 * d) / np.sqrt(np.maximum(n, 1))))


def _trial(
    layout: Layout, sample: _Mates, goal: Goal, recall: float, floors: Array
) -> dict[str, Any]:
    """The layout's margins, strangers' spreads and cost for one pair."""
    from scipy.special import ndtr

    scoring = goal.scoring
    shifts = layout.shifts(scoring)
    group = np.searchsorted(shifts[:, -1], sample.hits.shift)
    laid = layout.lay(sample.originals, scoring, group)
    expected = laid.expected(goal, layout, sample.hits.valid[:, None])[..., 0]
    shortfalls = expected - _seen(laid, layout.grid(sample.mates)).max(axis=2)
    margins = np.empty(2)
    for stage, shortfall in enumerate(shortfalls):
        # The sample is too small to show the far tail, so its upper half is extended as a normal
        # one from two quantiles, and the wider of the two counts.
        far = NormalDist().inv_cdf(1 - MISS_SHARES[stage] * (1 - recall))
        rates = (0.16, max(0.005, 15 / len(shortfall)))
        middle = np.median(shortfall)
        deviations = [
            (np.quantile(shortfall, 1 - r) - middle) / -NormalDist().inv_cdf(r) for r in rates
        ]
        margins[stage] = middle + far * max(deviations)
    spreads = np.maximum(
        np.sqrt((_seen(laid, layout.grid(sample.strangers)) ** 2).mean(axis=(1, 2))), 1
    )

    needs = laid.needs(goal, layout, floors, margins)
    first, second = ndtr(-needs / spreads[:, None, None])
    bits = len(scoring.shifts) * scoring.geometry.bits
    stage_two = SURVIVOR + COMPARED_BIT * shifts.shape[1] * 8 * layout.size(scoring.geometry)
    exact = np.minimum(layout.groups * first, len(scoring.shifts) * second) * COMPARED_BIT * bits
    rest = np.where(
        screenable(needs, spreads, 1), layout.groups * first * stage_two + exact, SCANNED_BIT * bits
    )
    cost = (
        _least_cost(layout, scoring)
        + rest.mean(axis=0) @ np.diff([0, *LEVEL_PERCENTILES, 100]) / 100
    )
    return vars(layout) | {"margins": margins.tolist(), "spreads": spreads.tolist(), "cost": cost}


def _least_cost(layout: Layout, scoring: Scoring) -> float:
    chosen = 0.9 * scoring.geometry.rows * layout.cells + 100
    return layout.groups * (CHOSEN_BIT * chosen + GRID_BIT * layout.bits(scoring.geometry))


def _layouts(scoring: Scoring) -> list[Layout]:
    geometry, shifts = scoring.geometry, len(scoring.shifts)
    wanted = (192, 256, 352, 448, 640, 832, 1088, 1472, MAX_CHOSEN_BITS)
    cells = {min(bits // geometry.rows, geometry.columns) for bits in wanted} - {0}
    groups = {-(-shifts // length) for length in (1, 2, 3, 5, 7, 9, 11, 17)}
    layouts = [
        Layout(count, members, group_count)
        for count in sorted(cells)
        for members in (1, 2, 3, 4, 6)
        for group_count in sorted(groups)
        if count * members <= geometry.columns
    ]
    return sorted(layouts, key=lambda layout: _least_cost(layout, scoring))


def tune(gallery: Gallery, backend: Backend, goal: Goal, recall: float) -> dict[str, Any]:
    """The fields of a `Cascade`; none where no screen would beat exhaustive search."""
    scoring = goal.scoring
    size = max(MIN_TEMPLATES, min(SAMPLE, SAMPLE_BITS // scoring.geometry.bits))
    sample = gallery.sample(size, seed=1)
    if len(sample) < MIN_TEMPLATES or recall == 1 or goal.threshold >= 0.5:
        return {}
    rows = np.resize(np.arange(len(sample)), size)
    rounds = [
        plant(sample[rows], backend, goal, seed, speckled=seed % 2 == 1) for seed in range(ROUNDS)
    ]
    hits = Hits.join([own.moved(0, place * size) for place, (_, own) in enumerate(rounds)])
    if len(hits) < MIN_MATES:
        return {}
    hits = hits[np.random.default_rng(0).permutation(len(hits))]
    strangers = sample.rolled(sample.columns // 2)[(rows[hits.probe] + 1) % len(sample)]
    planted = Templates.join([mates for mates, _ in rounds])[hits.gallery]
    mates = _Mates(sample[rows[hits.probe]], planted, strangers, hits)
    floors = np.array([0, *np.percentile(sample.valid_bits, LEVEL_PERCENTILES, method="lower")])
    assert len(floors) == LEVELS

    # A small sample ranks the layouts, and the whole of it decides among the best few.
    limit = 0.7 * SCANNED_BIT * len(scoring.shifts) * scoring.geometry.bits
    costs: dict[Layout, float] = {}
    few = mates.first(TRIAL_MATES)
    for layout in _layouts(scoring):
        if 1.25 * _least_cost(layout, scoring) < min([limit, *costs.values()]):
            costs[layout] = _trial(layout, few, goal, recall, floors)["cost"]
    finals = [
        _trial(layout, mates, goal, recall, floors)
        for layout in sorted(costs, key=costs.__getitem__)[:3]
    ]
    best = min(finals, key=lambda trial: trial["cost"], default={"cost": limit})
    return best | {"floors": floors.tolist()} if best.pop("cost") < limit else {}
