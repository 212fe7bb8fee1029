"""Predicts what a sieve of given sizes costs, and lists the cheapest.

The costs are in nanoseconds of one processor core. They are constants, so every backend and
machine picks the same sizes, and gives the same results.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from gpuiris.backends.spectra import DIMENSIONS, FULL_CORRELATION, RANKS, SIGN_BITS, Basis, Sifting
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array
from gpuiris.gallery.manifest import MAX_SEGMENT_ROWS
from gpuiris.methods.base import Workload
from gpuiris.methods.cascade import Cascade

RANGE_PROBES, BLOCK_ROWS = 1 << 21, 1 << 22  # that are sifted together, where memory allows
TASK_SEGMENTS = 256
TASK_ROWS = TASK_SEGMENTS * MAX_SEGMENT_ROWS

VERSION_NS = 70  # to rank one version in one round
GROUP_NS, ENTRY_NS = 8, 7  # for each of its directions of the first list, and each of its buckets
BUCKET_NS, PRODUCT_NS = 15, 0.175
SURVIVOR_NS = 80  # to correlate a pair whose signs agree
SCORED_BIT_NS = 0.005  # for each bit and shift of a candidate
SPECTRUM_BIT_NS = 1.3  # for each bit of a template
CASCADE_BIT_NS = 2e-4  # for each bit of each query of a pair
TUNING_NS = 2e9

LIST_SIZES = (64, 128, 256)
COPIES = (4, 6, 8, 12, 16, 22, 28)
FIRST_RANKS = 5  # that are used. Each costs a CPU a read from memory, as a second rank does not.
SIGN_LIMITS = np.arange(160, 200, 2)
SIGN_DEVIATION = 9.5  # of a mate's differing signs, given its correlation
CORRELATION_EDGES = np.append(np.arange(0, 0.6, 0.01), 1)
CORRELATIONS = CORRELATION_EDGES[:-1] + 0.005
MAX_ROUNDS = 400
TRIED_ROUNDS = np.geomspace(1, MAX_ROUNDS, 100)
LEAST_SLOTS, MOST_SLOTS = 32, 1024
SLOTS_PER_CANDIDATE = 4


class MateCorrelations(NamedTuple):
    """How planted mates correlate at the best of so many `shifts`. A candidate must reach `least`.
    Each of the `kinds` has the shares of its mates that reach it, at each of the `CORRELATIONS`,
    and the share that may be missed."""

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

    def sifting(self, basis: Basis, max_shift: int, rounds: int) -> Sifting:
        return Sifting(
            basis,
            max_shift,
            self.probe_versions,
            self.row_versions,
            self.size,
            widths_of(self.size, self.copies),
            range(rounds),
            self.most_differing,
            round(self.least_correlation * FULL_CORRELATION),
            self.slots,
        )


class Choice(NamedTuple):
    sizes: Sizes
    rounds: int
    round_nanoseconds: float
    other_nanoseconds: float

    @property
    def nanoseconds(self) -> float:
        return self.other_nanoseconds + self.rounds * self.round_nanoseconds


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


@cache
def _chances(size: int, copies: int) -> Array:
    """(TRIED_ROUNDS, SIGN_LIMITS, CORRELATIONS): that a mate is found."""
    from scipy.special import ndtr

    differing = SIGN_BITS * np.arccos(CORRELATIONS) / np.pi
    close = ndtr((SIGN_LIMITS[:, None] + 2 - differing) / SIGN_DEVIATION)
    rates = _meetings(CORRELATIONS, size, copies) * close
    return np.asarray(1 - np.exp(-TRIED_ROUNDS[:, None, None] * rates, dtype=np.float32))


def _rounds(shares: Sequence[float], size: int, copies: int, misses: float) -> Array:
    """For each of `SIGN_LIMITS`, the rounds that miss only this share of these mates."""
    enough = _chances(size, copies) @ np.array(shares, np.float32) >= 1 - misses
    return np.where(enough.any(axis=0), np.ceil(TRIED_ROUNDS[enough.argmax(axis=0)]), np.inf)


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


def _choices(
    trial: MateCorrelations,
    spread: float,
    scoring: Scoring,
    workload: Workload,
    pinned: Mapping[str, int],
) -> Iterator[Choice]:
    """Those that keep enough of the trial's mates, each with its best limit on differing signs."""
    from scipy.special import ndtr

    passing = trial.shifts * float(ndtr(-trial.least / spread))
    room = SLOTS_PER_CANDIDATE * passing * min(workload.records, TASK_ROWS)
    if room > MOST_SLOTS:
        return
    slots = max(LEAST_SLOTS, 1 << int(room).bit_length())
    scored = passing * workload.pairs * len(scoring.shifts) * scoring.geometry.bits
    other = fixed_nanoseconds(scoring, workload) + SCORED_BIT_NS * scored
    splits = [(trial.shifts // n, n) for n in range(1, 7) if trial.shifts % n == 0]
    for size, copies in product(
        [pinned["size"]] if "size" in pinned else LIST_SIZES,
        [pinned["copies"]] if "copies" in pinned else COPIES,
    ):
        rounds = np.max([_rounds(kind, size, copies, misses) for kind, misses in trial.kinds], 0)
        for versions in splits if rounds.min() < np.inf else ():
            each = _round_nanoseconds(workload, versions, size, copies)
            best = (rounds * each).argmin()
            sizes = Sizes(*versions, size, copies, int(SIGN_LIMITS[best]), trial.least, slots)
            yield Choice(sizes, int(rounds[best]), float(each[best]), other)


def shortlist(
    trials: Sequence[MateCorrelations],
    spread: float,
    scoring: Scoring,
    workload: Workload,
    pinned: Mapping[str, int],
) -> list[Choice]:
    """The cheapest sizes for each number of shifts, the cheapest of all first. `spread` is the
    deviation of impostors' correlation."""
    choices = [c for trial in trials for c in _choices(trial, spread, scoring, workload, pinned)]
    by_shifts: dict[int, Choice] = {}
    for choice in sorted(choices, key=lambda choice: choice.nanoseconds):
        by_shifts.setdefault(choice.sizes.probe_versions * choice.sizes.row_versions, choice)
    return list(by_shifts.values())
