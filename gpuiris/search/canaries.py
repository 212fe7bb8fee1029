"""Measures a run's misses, as decoys measure its false matches.

A canary is a planted mate of an enrolled record that only just matches it. It is searched as any
probe is: by the run's own method, backend and workers, in the whole gallery.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpuiris.core.errors import GpuirisError
from gpuiris.core.progress import track
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.methods.planted import plant_without_backend
from gpuiris.search.artefacts import Grader
from gpuiris.search.crowds import Crowds
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup

LEAST_PROBES = 100  # in a search that has canaries
# Canaries take half a percent of a run's pairs, which leaves as much time again to plant them.
PAIRS_PER_CANARY_PAIR = 200
MAX_CANARIES = 1 << 14
LEAST_ORIGINALS, ATTEMPTS = 16, 4
SEED = 200  # tuning and the separate estimate use lower ones

# An index may miss this many times the share that it was tuned for, and at least the second figure.
TOLERATED_FACTOR, LEAST_TOLERATED = 10, 0.01
# Misses that a sound index has less often than SUSPICIOUS bring more canaries, and those that it
# has less often than CONCLUSIVE stop the run.
SUSPICIOUS, CONCLUSIVE, MORE_CANARIES = 0.05, 1e-6, 256


class MissedCanariesError(GpuirisError):
    """A search that loses matches which its method must find."""


@dataclass(frozen=True)
class CanaryCount:
    planted: int = 0
    missed: int = 0


@dataclass(frozen=True)
class Canaries:
    """Each of `templates` matches the record numbered `originals` with at least its `rank_keys`."""

    templates: Templates
    originals: Array
    rank_keys: Array

    def __len__(self) -> int:
        return len(self.originals)

    def count(self, setup: Setup, hits: Hits) -> CanaryCount:
        """From the hits of a search for `templates`."""
        good = hits[hits.rank_key(setup.goal.scoring) >= self.rank_keys[hits.probe]]
        found = np.zeros(len(self), bool)
        found[good.probe[good.gallery == self.originals[good.probe]]] = True
        if setup.goal.top:  # records that match as well may have taken all the ranks
            found |= np.bincount(good.probe, minlength=len(self)) >= setup.goal.top
        if found.all():
            return CanaryCount(len(self), 0)
        # Workers no longer see a record that has been removed since it was drawn.
        enrolled = setup.latest().gallery.valid_bits(self.originals) > 0
        return CanaryCount(int((found | enrolled).sum()), int((~found & enrolled).sum()))


def canaries_wanted(setup: Setup, probes: int, pairs: int) -> int:
    """For a search of so many `probes`, and of at most so many `pairs`."""
    size = len(setup.gallery)
    if probes < LEAST_PROBES or not size:
        return 0
    affordable = min(pairs // size, probes) // PAIRS_PER_CANARY_PAIR
    return min(max(affordable, 1), MAX_CANARIES)


def plant_canaries(setup: Setup, count: int, pairs: int, seed: int = SEED) -> Canaries:
    """For a search of so many `pairs`. Fewer than `count` only where the threshold is so strict
    that hardly any mate can reach it."""
    gallery, grader = setup.gallery, Grader(setup.gallery, setup.goal)
    # No mate scores worse than chance, however loose the threshold is.
    goal = replace(setup.goal, threshold=min(setup.goal.threshold, 0.5))
    nobody = np.empty(0, np.int64)
    mates, originals, rank_keys = [gallery.templates(nobody)], [nobody], [nobody]
    for attempt in range(ATTEMPTS):
        if not (missing := count - sum(map(len, originals))):
            break
        drawn = max(LEAST_ORIGINALS, 2 * missing)
        numbers = gallery.sample_numbers(drawn, seed + attempt)
        sample = gallery.templates(numbers)
        # The mate of an artefact would match its whole crowd.
        ordinary = ~grader.is_extreme(sample) & ~Crowds(setup, pairs).members(sample)
        if ordinary.any():
            rows = np.resize(np.flatnonzero(ordinary), drawn)
            planted, hits = plant_without_backend(sample[rows], goal, seed + attempt, missing)
            mates.append(planted)
            originals.append(numbers[rows[hits.probe]])
            rank_keys.append(hits.rank_key(goal.scoring))
    return Canaries(Templates.join(mates), np.concatenate(originals), np.concatenate(rank_keys))


def search_canaries(setup: Setup, runner: Runner, canaries: Canaries) -> CanaryCount:
    """Where there are no decoys for them to go with."""
    if not len(canaries):
        return CanaryCount()
    with track("Searching canaries", len(canaries) * setup.gallery.end, "pairs") as advance:
        hits = find_hits(setup, canaries.templates, runner, advance, as_a_check=True)
    return canaries.count(setup, hits)


def _chance(count: CanaryCount, miss_rate: float) -> float:
    """Of at least so many misses."""
    from scipy.special import bdtrc

    return float(bdtrc(count.missed - 1, count.planted, miss_rate))


def judge_canaries(setup: Setup, runner: Runner, count: CanaryCount, pairs: int) -> CanaryCount:
    """Stop the run if it misses more than its method may. Returns the count, with any canaries
    that were added to tell bad luck from a fault."""
    expected, name = setup.method.tuned_miss_rate, setup.method.name
    if not count.missed or expected is None:
        return count
    if expected == 0:
        raise MissedCanariesError(
            f"The search missed {count.missed:,} of {count.planted:,} canaries (planted matches), "
            f"though `{name}` scores every pair, so it would lose real matches too. It ran on "
            f"{runner.description}. Use another --backend, and report this with the output of "
            "`gpuiris doctor`."
        )
    tolerated = min(max(TOLERATED_FACTOR * expected, LEAST_TOLERATED), (1 + expected) / 2)
    if _chance(count, expected) < SUSPICIOUS and _chance(count, tolerated) >= CONCLUSIVE:
        more = plant_canaries(setup, MORE_CANARIES, pairs, SEED + ATTEMPTS)
        added = search_canaries(setup, runner, more)
        count = CanaryCount(count.planted + added.planted, count.missed + added.missed)
    if _chance(count, tolerated) < CONCLUSIVE:
        raise MissedCanariesError(
            f"The search missed {count.missed:,} of {count.planted:,} canaries (planted matches), "
            f"though `{name}` was tuned to miss {100 * expected:.2g}%. It ran on "
            f"{runner.description}. If another --backend misses as many, the index does not suit "
            "this gallery: use --method exhaustive. If not, report this with the output of "
            "`gpuiris doctor`."
        )
    return count
