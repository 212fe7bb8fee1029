"""Predicts what a sieve of given sizes costs, and picks the cheapest.

The costs are in nanoseconds of one processor core. They are constants, so every backend and
machine picks the same sizes, and gives the same results.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from gpuiris.backends.spectra import DIMENSIONS, RANKS, SIGN_BITS
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array
from gpuiris.gallery.manifest import MAX_SEGMENT_ROWS
from gpuiris.methods.base import Workload
from gpuiris.methods.cascade import Cascade

RANGE_PROBES, BLOCK_ROWS = 1 << 20, 1 << 22  # that are sifted together, where memory allows
TASK_SEGMENTS = 256
TASK_ROWS = TASK_SEGMENTS * MAX_SEGMENT_ROWS

VERSION_NS = 100  # to rank one version in one round
GROUP_NS, ENTRY_NS = 8, 12  # for each of its directions of the first list, and each of its buckets
BUCKET_NS, PRODUCT_NS = 15, 0.2
SURVIVOR_NS = 160  # to correlate a pair whose signs agree
SCORED_BIT_NS = 0.005  # for each bit and shift of a candidate
SPECTRUM_BIT_NS = 1.3  # for each bit of a template
CASCADE_BIT_NS = 2e-4  # for each bit of each query of a pair
TUNING_NS = 2e9

LIST_SIZES = (64, 128, 256)
COPIES = (4, 6, 8, 12, 16, 22, 28)
FIRST_RANKS = 5  # that are used. Each costs a CPU a read from memory, as a second rank does not.
SIGN_LIMITS = np.arange(160, 200, 2)
SIGN_DEVIATION = 9.5  # of a mate's differing signs, given its correlation
MAX_ROUNDS = 400
LEAST_SLOTS, MOST_SLOTS = 32, 1024
SLOTS_PER_CANDIDATE = 4


class MateCorrelations(NamedTuple):
    """How planted mates correlate at the best of so many `shifts`. Each of the `kinds` has evenly
    spaced quantiles, and the share that may be missed. A candidate must reach `least`."""

    shifts: int
    kinds: Sequence[tuple[Sequence[float], float]]
    least: float


class Sizes(NamedTuple):
    probe_versions: int
    row_versions: int
    size: int
    copies: int
    most_differing: int
    least_correlation: float
    slots: int


class Choice(NamedTuple):
    nanoseconds: float
    sizes: Sizes


@cache
def widths_of(size: int, copies: int) -> tuple[int, ...]:
    """The `Sifting.widths` of the pairs of ranks whose directions are strongest on average."""
    from scipy.special import ndtri

    strengths = -ndtri((np.arange(RANKS) + 0.6) / (2 * size))
    best = np.argsort(-np.add.outer(strengths[:FIRST_RANKS], strengths), None, "stable")[:copies]
    return tuple(np.bincount(best // RANKS).tolist())


def cascade_nanoseconds(cascade: Cascade, workload: Workload) -> float:
    return CASCADE_BIT_NS * cascade.bits * cascade.queries * workload.pairs


def fixed_nanoseconds(scoring: Scoring, workload: Workload) -> float:
    """For tuning and spectra. The gallery's count too, though they may be stored already."""
    templates = workload.records + (0 if workload.enrolled else workload.probes)
    return TUNING_NS + SPECTRUM_BIT_NS * scoring.geometry.bits * templates


def _meetings(correlations: Array, size: int, copies: int) -> Array:
    """How often in a round each mate shares a bucket.

    A bucket is taken as a cap of the sphere that holds its share of the entries. The factor in
    front is measured: a pair that shares one bucket often shares another too.
    """
    from scipy.special import ndtri, owens_t

    buckets = 4 * size * size
    share = copies / buckets
    both = share - 2 * owens_t(-ndtri(share), np.sqrt((1 - correlations) / (1 + correlations)))
    return np.asarray(copies**-0.1 * buckets * both)


def _rounds(correlations: Array, size: int, copies: int, misses: float) -> Array:
    """For each of `SIGN_LIMITS`, the rounds that miss only this share of these mates."""
    from scipy.special import ndtr

    differing = SIGN_BITS * np.arccos(correlations) / np.pi
    close = ndtr((SIGN_LIMITS[:, None] + 2 - differing) / SIGN_DEVIATION)
    rates = _meetings(correlations, size, copies) * close
    tried = np.geomspace(1, MAX_ROUNDS, 80)
    enough = np.exp(-tried[:, None, None] * rates, dtype=np.float32).mean(axis=2) <= misses
    return np.where(enough.any(axis=0), np.ceil(tried[enough.argmax(axis=0)]), np.inf)


def _round_nanoseconds(
    workload: Workload, versions: tuple[int, int], size: int, copies: int
) -> Array:
    """For each of `SIGN_LIMITS`."""
    from scipy.special import ndtr, ndtri

    buckets, shifts = 4 * size * size, versions[0] * versions[1]
    ranges, blocks = -(-workload.probes // RANGE_PROBES), -(-workload.records // BLOCK_ROWS)
    # A range of the gallery's own records is among the rows that it meets.
    rows = workload.records - workload.enrolled * workload.probes * (1 - 1 / ranges) / 2
    ranked = versions[0] * workload.probes * blocks + versions[1] * rows * ranges
    each = VERSION_NS + GROUP_NS * len(widths_of(size, copies)) + ENTRY_NS * copies
    # Impostors that share a bucket are a little alike for that.
    likeness = (ndtri(copies / buckets) ** 2 + 2) / DIMENSIONS
    usual = SIGN_BITS * np.arccos(likeness) / np.pi
    survivors = ndtr((SIGN_LIMITS - usual) / (0.52 * np.sqrt(SIGN_BITS)))
    products = workload.pairs * shifts * copies**2 / buckets
    searching = products * (PRODUCT_NS + SURVIVOR_NS * survivors)
    return np.asarray(ranked * each + ranges * blocks * buckets * BUCKET_NS + searching)


def cheapest(
    trials: Sequence[MateCorrelations],
    spread: float,
    scoring: Scoring,
    workload: Workload,
    pinned: Mapping[str, int],
) -> Choice | None:
    """`spread` is the deviation of impostors' correlation. None if no sizes keep enough mates."""
    from scipy.special import ndtr

    choices = []
    for trial in trials:
        passing = trial.shifts * float(ndtr(-trial.least / spread))
        room = SLOTS_PER_CANDIDATE * passing * min(workload.records, TASK_ROWS)
        if room > MOST_SLOTS:
            continue
        slots = max(LEAST_SLOTS, 1 << int(room).bit_length())
        scored = passing * workload.pairs * len(scoring.shifts) * scoring.geometry.bits
        fixed = fixed_nanoseconds(scoring, workload) + SCORED_BIT_NS * scored
        splits = [(trial.shifts // n, n) for n in range(1, 7) if trial.shifts % n == 0]
        for size, copies in product(
            [pinned["size"]] if "size" in pinned else LIST_SIZES,
            [pinned["copies"]] if "copies" in pinned else COPIES,
        ):
            each = [_rounds(np.array(kind), size, copies, misses) for kind, misses in trial.kinds]
            rounds = np.max(each, axis=0)
            for versions in splits:
                costs = fixed + rounds * _round_nanoseconds(workload, versions, size, copies)
                limit = int(SIGN_LIMITS[costs.argmin()])
                sizes = Sizes(*versions, size, copies, limit, trial.least, slots)
                choices.append(Choice(float(costs.min()), sizes))
    return min((choice for choice in choices if choice.nanoseconds < np.inf), default=None)
