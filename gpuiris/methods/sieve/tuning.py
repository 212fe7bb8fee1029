"""Tunes the sieve on a sample of the gallery, with no labels.

Planted mates show how well a match at the threshold correlates. A model of the costs lists good
sizes from that, and the mates are then sifted until enough of them have been found. That gives
the number of rounds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gpuiris.backends.blocks import Block, MemoryPart
from gpuiris.backends.protocol import NO_STOP, Backend
from gpuiris.backends.spectra import (
    LENGTH,
    Basis,
    ProbeSpectra,
    Sifting,
    tried_shifts,
)
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery
from gpuiris.gallery.store import Store
from gpuiris.methods.base import Goal, Workload
from gpuiris.methods.cascade.tuning import MIN_MATES, MIN_TEMPLATES
from gpuiris.methods.planted import plant, plant_warped
from gpuiris.methods.sieve.costs import (
    CORRELATION_EDGES,
    MAX_ROUNDS,
    Choice,
    MateCorrelations,
    shortlist,
)

SAMPLE, SAMPLE_BITS = 4096, 1 << 26
SEEDS = (0, 1)  # of the attempts at a mate for each sampled template
MIN_WARPED_MATES = 100
# Of the share of misses that `recall` allows. A warp can put a third of a probe's matches near the
# threshold, where other faults put a few.
WARPED_MISSES = 1 / 4
IMPOSTOR_PROBES = 1024
# Of the misses that `recall` allows: mates that correlate too little to be candidates. A larger
# share needs more rounds, and leaves fewer impostors to be scored.
WEAK_SHARES = (1 / 8, 1 / 4, 1 / 2)
SHIFT_COUNTS = (1, 2, 3, 4, 6, 8, 9, 10, 12, 15, 16, 20, 24, 30, 36, 48, 60, 72, 96, 120)
WIDEST_SPACING = 16  # between the shifts that are tried
# The model can be a third out in the rounds that it predicts. So before a search of over a minute,
# the rounds of a few choices are counted.
FINALISTS, LONG_SEARCH_NS = 3, 60e9


class _MateSpectra(NamedTuple):
    """Planted mates' spectra, and their originals' rows in the sample."""

    spectra: Array
    originals: Array


def _components(spectra: Array) -> Array:
    return (spectra / LENGTH).view(np.complex128)


def _shares_reaching(correlations: Array, least: float) -> list[float]:
    counts, _ = np.histogram(correlations[correlations >= least], CORRELATION_EDGES)
    return [round(count / len(correlations), 6) for count in counts.tolist()]


def found_mates(
    backend: Backend,
    mates: Array,
    originals: Array,
    first_stop: int,
    block: Block,
    sifting: Sifting,
) -> Array:
    """Which of these spectra have their original as a candidate, or go to the cascade for it."""
    probes = ProbeSpectra([mates], np.ones(len(mates), bool), first_stop)
    found = np.zeros(len(mates), bool)
    (probe, number), overfull = backend.sift(probes, [block], sifting, lambda rows: None)
    found[probe[number == originals[probe]]] = found[overfull] = True
    return found


class SieveTuner:
    """For one gallery and threshold. Its results are remembered in the gallery."""

    def __init__(
        self, gallery: Gallery, backend: Backend, goal: Goal, basis: Basis, recall: float
    ) -> None:
        self._gallery, self._backend, self._goal = gallery, backend, goal
        self._basis, self._recall = basis, recall
        self._size = min(SAMPLE, SAMPLE_BITS // gallery.geometry.bits)

    @cached_property
    def _sample(self) -> Templates:
        return self._gallery.sample(self._size, seed=1)

    @cached_property
    def _spectra(self) -> Array:
        return self._backend.spectra(self._sample, self._basis)

    def _planted(self, planter: Callable[..., tuple[Templates, Hits]]) -> _MateSpectra:
        rows = np.resize(np.arange(len(self._sample)), self._size)
        attempts = [planter(self._sample[rows], self._backend, self._goal, seed) for seed in SEEDS]
        mates = Templates.join([mates[hits.gallery] for mates, hits in attempts])
        originals = np.concatenate([rows[hits.probe] for _, hits in attempts])
        return _MateSpectra(self._backend.spectra(mates, self._basis), originals)

    @cached_property
    def _kinds(self) -> list[_MateSpectra]:
        """Patched mates, and perhaps warped ones. With some encoders, those correlate far
        less than their score would suggest."""
        if len(self._sample) < MIN_TEMPLATES:
            return []
        patched = self._planted(plant)
        if len(patched.spectra) < MIN_MATES:
            return []
        warped = [self._planted(plant_warped)] if self._goal.scoring.max_shift else []
        return [patched, *(kind for kind in warped if len(kind.spectra) >= MIN_WARPED_MATES)]

    @property
    def _allowed_misses(self) -> Array:
        """For each kind."""
        misses = 1 - self._recall
        return np.array([misses, WARPED_MISSES * misses][: len(self._kinds)])

    def _impostor_spread(self) -> float:
        """The deviation of a normal distribution whose tail is that of impostors' correlation."""
        rows = _components(self._spectra)
        far = self._basis.phases(np.array([self._gallery.geometry.columns / 2]))
        probes = (rows[:IMPOSTOR_PROBES] * far).view(np.float64).astype(np.float32)
        correlations = probes @ rows.view(np.float64).astype(np.float32).T
        np.fill_diagonal(correlations, 0)
        rank = max(50, correlations.size // 20_000)
        tail = float(np.partition(correlations, -rank, None)[-rank])
        return tail / -NormalDist().inv_cdf(rank / correlations.size)

    def _trials(self, terms: list[Array], count: int) -> Iterator[MateCorrelations]:
        """At so many shifts, for each of the `WEAK_SHARES`."""
        turns = self._basis.phases(tried_shifts(self._goal.scoring.max_shift, count))
        best = [(kind @ turns.T).real.max(axis=1).clip(0, 0.99) for kind in terms]
        kinds = list(zip(best, self._allowed_misses.tolist(), strict=True))
        for weak_share in WEAK_SHARES:
            least = min(np.quantile(kind, weak_share * misses) for kind, misses in kinds)
            shares = [(_shares_reaching(kind, least), misses) for kind, misses in kinds]
            yield MateCorrelations(count, shares, round(float(least), 3))

    def _measure(self) -> dict[str, Any]:
        if not self._kinds:
            return {"trials": [], "spread": 1}
        terms = [
            _components(mates) * _components(self._spectra[originals]).conj()
            for mates, originals in self._kinds
        ]
        span = 2 * self._goal.scoring.max_shift
        counts = [count for count in SHIFT_COUNTS if span / WIDEST_SPACING <= count <= span + 4]
        trials = [trial for count in counts for trial in self._trials(terms, count)]
        return {"trials": trials, "spread": round(max(self._impostor_spread(), 0.01), 4)}

    def _remembered(self, name: Any, compute: Callable[[], Any]) -> Any:
        key = (name, asdict(self._goal.scoring), self._goal.threshold, self._recall)
        return self._gallery.remembered("rounds", key, compute)

    def shortlist(self, workload: Workload, pinned: Mapping[str, int]) -> list[Choice]:
        measured = self._remembered("correlations", self._measure)
        trials = [MateCorrelations(*trial) for trial in measured["trials"]]
        return shortlist(trials, measured["spread"], self._goal.scoring, workload, pinned)

    def _count_rounds(self, sifting: Sifting) -> int:
        mates, originals = map(np.concatenate, zip(*self._kinds, strict=True))
        counts = np.array([len(kind.spectra) for kind in self._kinds])
        kinds, missing = np.repeat(np.arange(len(counts)), counts), np.arange(len(mates))
        index = Store({"spectra": self._spectra})
        block = Block([MemoryPart(self._sample)], index_of=lambda _: index)
        for number in sifting.rounds:
            one_round = replace(sifting, rounds=range(number, number + 1))
            sought = (mates[missing], originals[missing], NO_STOP)
            missing = missing[~found_mates(self._backend, *sought, block, one_round)]
            missed = np.bincount(kinds[missing], minlength=len(counts))
            if (missed <= self._allowed_misses * counts).all():
                return number + 1
        return 0

    def _counted(self, choice: Choice) -> Choice:
        sifting = choice.sizes.sifting(self._basis, self._goal.scoring.max_shift, MAX_ROUNDS)
        rounds = self._remembered(choice.sizes, lambda: self._count_rounds(sifting))
        return choice._replace(rounds=rounds)

    def best(self, choices: Sequence[Choice]) -> Choice | None:
        """From a `shortlist`, with the fewest rounds that find `recall` of the planted mates. None
        if too many would be needed."""
        finalists = choices[: FINALISTS if choices[0].nanoseconds > LONG_SEARCH_NS else 1]
        reaching = [choice for choice in map(self._counted, finalists) if choice.rounds]
        return min(reaching, key=lambda choice: choice.nanoseconds, default=None)
