"""Chooses the screen from a sample of the gallery, with no labels.

Planted mates set each stage's margin, impostors give its pass rate, and the layout with the
least predicted cost wins. Nothing is timed, so every backend and machine chooses the same.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from operator import add
from statistics import NormalDist
from typing import Any

import numpy as np

from gpuiris.backends.protocol import LEVELS, MAX_CHOSEN_BITS, Backend
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, count_bits
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.methods.cascade.screen import OVERLAP_SAMPLE, Laid, Layout, least_overlap, screenable
from gpuiris.methods.planted import least_agreement, plant

SAMPLE = 2048
SAMPLE_BITS = 1 << 25
ROUNDS = 6  # attempts at a mate for each sampled template
TRIAL_MATES = 1024  # for comparing layouts
MIN_TEMPLATES, MIN_MATES = 200, 500
# Levels start at these percentiles of valid bits. The rare templates below them cost the most, so
# they get three levels: from these shares of the lowest percentile, and from zero.
LEVEL_PERCENTILES, OUTLIER_SHARES = (1, 5, 20, 45, 75), (0.62, 0.83)
LEVEL_WEIGHTS = np.diff([0, 0.05, 0.2, *LEVEL_PERCENTILES, 100]) / 100
MISS_SHARES = (0.75, 0.15)  # each stage's, of the planted mates that `recall` allows to be lost

# Nanoseconds on one AVX-512 core. Only their ratios matter.
CHOSEN_BIT, GRID_BIT = 0.00085, 0.00004  # in stage one
SURVIVOR, SURVIVOR_BIT = 12.0, 0.003  # in stage two
SCORED_BIT, SCANNED_BIT = 0.002, 0.0003  # for each shift of a listed pair, and in exhaustive search


@dataclass(frozen=True)
class _Mates:
    originals: Templates
    mates: Templates
    impostors: Templates
    hits: Hits
    overlap: Array

    def first(self, count: int) -> "_Mates":
        return _Mates(*(part[:count] for part in vars(self).values()))


def _seen(laid: Laid, layout: Layout, others: Templates) -> Array:
    """What each stage sees of pattern i and template i."""
    patterns = laid.patterns
    differing = patterns.codes ^ layout.grid(others)["codes"]
    return laid.seen(
        np.array([count_bits(differing & own) for own in (patterns.first, patterns.second)])
    )


def _margin(errors: Array, leeway: Array, misses: float) -> float:
    """The margin that loses `misses` of the mates, each of which has `leeway` to the threshold.

    The sample is too small to show the far tail of a stage's `errors`. It is taken as normal, with
    the wider of the deviations that a near and a far quantile give.
    """
    from scipy.special import ndtr

    middle, rates = np.median(errors), np.array([0.16, max(0.005, 15 / len(errors))])
    normal = [-NormalDist().inv_cdf(rate) for rate in rates]
    deviation = max(0.1, *(np.quantile(errors, 1 - rates) - middle) / normal)
    distances = np.linspace(0, 7, 71)
    lost = ndtr(-distances[:, None] - leeway[:512] / deviation).mean(axis=1)
    return float(middle + deviation * np.interp(-np.log(misses), -np.log(lost + 1e-300), distances))


def _trial(
    layout: Layout, sample: _Mates, goal: Goal, recall: float, floors: Array
) -> dict[str, Any]:
    """The layout's margins, impostors' spreads and cost for one pair."""
    from scipy.special import ndtr

    scoring = goal.scoring
    group = (layout.shifts(scoring) == sample.hits.shift[:, None, None]).any(axis=2).argmax(axis=1)
    laid = layout.lay(sample.originals, scoring, group)
    valid = sample.hits.valid[:, None]
    leads = (
        least_agreement(scoring, goal.threshold, valid),
        valid - 2 * sample.hits.differing[:, None],
    )
    at_threshold, at_own = (laid.expected(lead)[..., 0] for lead in leads)
    errors = at_own - _seen(laid, layout, sample.mates)
    misses = (share * (1 - recall) for share in MISS_SHARES)
    margins = np.array(list(map(_margin, errors, at_own - at_threshold, misses)))
    spreads = np.maximum(np.sqrt((_seen(laid, layout, sample.impostors) ** 2).mean(axis=1)), 1)

    needs = laid.needs(goal, floors, sample.overlap, margins, spreads)
    first, second = ndtr(-needs / spreads[:, None, None])
    bits = len(scoring.shifts) * scoring.geometry.bits
    stage_two = SURVIVOR + SURVIVOR_BIT * 8 * layout.size(scoring.geometry)
    exact = layout.groups * np.minimum(first, second) * SCORED_BIT * bits
    rest = np.where(
        screenable(needs, spreads, 1), layout.groups * first * stage_two + exact, SCANNED_BIT * bits
    )
    counted = float((laid.compared[0] - laid.shared / 2).mean())
    cost = _first_cost(layout, scoring, counted) + rest.mean(axis=0) @ LEVEL_WEIGHTS
    return vars(layout) | {"margins": margins.tolist(), "spreads": spreads.tolist(), "cost": cost}


def _first_cost(layout: Layout, scoring: Scoring, counted: float) -> float:
    """Of stage one, where each pattern has `counted` bits to count."""
    return layout.groups * (CHOSEN_BIT * (counted + 70) + GRID_BIT * layout.bits(scoring.geometry))


def _climb(scoring: Scoring, threshold: float, cost: Callable[[Layout], float]) -> list[Layout]:
    """The layouts met on a way downhill from a first guess, the cheapest first."""
    geometry = scoring.geometry
    most = min(MAX_CHOSEN_BITS // geometry.rows, geometry.columns)
    lengths = (11, 7, 5, 4, 3, 2, 1)
    axes = (
        sorted({round(most / 1.15**step) for step in range(20)} - {0}),
        [1, 2, 3, 4, 5, 6, 8],
        sorted(
            {
                min(4 * scoring.max_shift + 1, -(-2 * scoring.max_shift // n) // 2 * 2 + 2)
                for n in lengths
            }
        ),
    )
    costs: dict[tuple[int, ...], float] = {}

    def layout(place: tuple[int, ...]) -> Layout:
        return Layout(*(axis[index] for axis, index in zip(axes, place, strict=True)))

    def visit(places: Iterable[tuple[int, ...]]) -> None:
        for place in places:
            inside = all(0 <= index < len(axis) for axis, index in zip(axes, place, strict=True))
            if place not in costs and inside:
                own = layout(place)
                least = _first_cost(own, scoring, 0.45 * geometry.rows * own.cells)
                hopeful = least < min(costs.values(), default=np.inf)
                if hopeful and own.cells * own.members <= geometry.columns:
                    costs[place] = cost(own)

    if not most:
        return []
    # Mates and impostors are far enough apart with about this many bits.
    cells = min(
        bisect_left(axes[0], 36 / (1 - 2 * threshold) ** 2 / geometry.rows), len(axes[0]) - 1
    )
    members = min(4, geometry.columns // axes[0][cells]) - 1
    visit((cells, members, groups) for groups in range(len(axes[2])))
    steps = [(a, b, c) for a, b, c in product((0, -1, 1), repeat=3) if not (b and (a or c))]
    best = None
    while best != (best := min(costs, key=costs.__getitem__)):
        visit(tuple(map(add, best, step)) for step in steps)
    return [layout(place) for place in sorted(costs, key=costs.__getitem__)]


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
    hits = Hits.join([own.offset(0, place * size) for place, (_, own) in enumerate(rounds)])
    if len(hits) < MIN_MATES:
        return {}
    hits = hits[np.random.default_rng(0).permutation(len(hits))]
    impostors = sample.rotated(sample.columns // 2)[(rows[hits.probe] + 1) % len(sample)]
    planted = Templates.join([mates for mates, _ in rounds])[hits.gallery]
    overlap = least_overlap(sample, sample[:OVERLAP_SAMPLE])[rows[hits.probe]]
    mates = _Mates(sample[rows[hits.probe]], planted, impostors, hits, overlap)
    starts = np.percentile(sample.valid_bits, LEVEL_PERCENTILES, method="lower")
    floors = np.array([0, *(int(share * starts[0]) for share in OUTLIER_SHARES), *starts])
    assert len(floors) == LEVELS

    # A small sample ranks the layouts, and the whole of it decides among the best few.
    limit = 0.7 * SCANNED_BIT * len(scoring.shifts) * scoring.geometry.bits
    few = mates.first(TRIAL_MATES)
    layouts = _climb(
        scoring, goal.threshold, lambda own: _trial(own, few, goal, recall, floors)["cost"]
    )
    finals = [_trial(layout, mates, goal, recall, floors) for layout in layouts[:3]]
    best = min(finals, key=lambda trial: trial["cost"], default={"cost": limit})
    return best | {"floors": floors.tolist()} if best.pop("cost") < limit else {}
