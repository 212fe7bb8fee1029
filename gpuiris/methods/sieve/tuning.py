"""Tunes the sieve on a sample of the gallery, with no labels.

Planted mates show how well a match at the threshold correlates. A model of the costs picks the
sizes from that, and the mates are then sifted until enough of them have been found. That gives
the number of rounds.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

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
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery
from gpuiris.gallery.store import Store
from gpuiris.methods.base import Goal, Workload
from gpuiris.methods.cascade.tuning import MIN_MATES, MIN_TEMPLATES
from gpuiris.methods.planted import plant
from gpuiris.methods.sieve.costs import MAX_ROUNDS, Choice, Trial, cheapest

SAMPLE, SAMPLE_BITS = 4096, 1 << 26
SEEDS = (0, 1)  # of the attempts at a mate for each sampled template
IMPOSTOR_PROBES = 1024
QUANTILES = 100
WEAK_SHARE = 1 / 8  # of the misses that `recall` allows: mates that correlate too little
SHIFT_COUNTS = (1, 2, 3, 4, 6, 8, 9, 10, 12, 15, 16, 20, 24, 30, 36, 48, 60, 72, 96, 120)
WIDEST_SPACING = 16  # between the shifts that are tried


def _components(spectra: Array) -> Array:
    return (spectra / LENGTH).view(np.complex128)


def found_mates(
    backend: Backend,
    mates: Array,
    originals: Array,
    first_stop: int,
    block: Block,
    sifting: Sifting,
) -> Array:
    """Which of these spectra have their original as a candidate, or go to the cascade for it."""
    probes, found = (
        ProbeSpectra([mates], np.ones(len(mates), bool), first_stop),
        np.zeros(len(mates), bool),
    )
    (probe, number), overfull = backend.sift(probes, [block], sifting, lambda rows: None)
    found[probe[number == originals[probe]]] = found[overfull] = True
    return found


class Tuner:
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

    @cached_property
    def _mates(self) -> tuple[Array, Array]:
        """Their spectra, and their originals' rows in the sample."""
        rows = np.resize(np.arange(len(self._sample)), self._size)
        attempts = [plant(self._sample[rows], self._backend, self._goal, seed) for seed in SEEDS]
        mates = Templates.join([mates[hits.gallery] for mates, hits in attempts])
        originals = np.concatenate([rows[hits.probe] for _, hits in attempts])
        return self._backend.spectra(mates, self._basis), originals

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

    def _measure(self) -> dict[str, Any]:
        (mates, originals), max_shift = self._mates, self._goal.scoring.max_shift
        if len(mates) < MIN_MATES or len(self._sample) < MIN_TEMPLATES:
            return {"trials": [], "spread": 1}
        terms, trials = _components(mates) * _components(self._spectra[originals]).conj(), []
        for count in SHIFT_COUNTS:
            if 2 * max_shift <= WIDEST_SPACING * count and count <= 2 * max_shift + 4:
                turns = self._basis.phases(tried_shifts(max_shift, count))
                best = (terms @ turns.T).real.max(axis=1).clip(0, 0.99)
                quantiles = np.quantile(best, (np.arange(QUANTILES) + 0.5) / QUANTILES)
                least = float(np.quantile(best, WEAK_SHARE * (1 - self._recall)))
                trials.append(Trial(count, quantiles.round(4).tolist(), round(least, 3)))
        return {"trials": trials, "spread": round(max(self._impostor_spread(), 0.01), 4)}

    def _remembered(self, name: Any, compute: Any) -> Any:
        key = (name, asdict(self._goal.scoring), self._goal.threshold, self._recall)
        return self._gallery.remembered("rounds", key, compute)

    def choose(self, workload: Workload, pinned: Mapping[str, int]) -> Choice | None:
        measured = self._remembered("correlations", self._measure)
        trials = [Trial(*trial) for trial in measured["trials"]]
        scoring = self._goal.scoring
        return cheapest(trials, measured["spread"], scoring, workload, self._recall, pinned)

    def _count_rounds(self, sifting: Sifting) -> int:
        (mates, originals), index = self._mates, Store({"spectra": self._spectra})
        block = Block([MemoryPart(self._sample)], index_of=lambda _: index)
        missing = np.arange(len(mates))
        for number in range(MAX_ROUNDS):
            one_round = replace(sifting, rounds=range(number, number + 1))
            sought = (mates[missing], originals[missing], NO_STOP)
            missing = missing[~found_mates(self._backend, *sought, block, one_round)]
            if len(missing) <= (1 - self._recall) * len(mates):
                return number + 1
        return 0

    def rounds(self, choice: Choice, sifting: Sifting) -> int:
        """The fewest that find `recall` of the planted mates; 0 if too many would be needed."""
        return int(self._remembered(choice.sizes, lambda: self._count_rounds(sifting)))
