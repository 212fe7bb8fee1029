"""95% intervals by the bootstrap. One person's captures succeed and fail together, so what is
drawn again is whole subjects, and whole splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from gpuiris.core.templates import Array, chunks
from gpuiris.search.recall import wilson_interval

RESAMPLES = 400
HELD_WEIGHTS = 1 << 22

OneSplit = TypeVar("OneSplit")


class Tally(NamedTuple):
    """Weighted `events` (resamples, figures) among weighted `trials` (resamples, 1)."""

    events: Array
    trials: Array


@dataclass(frozen=True)
class Rate:
    """`value` is None where there was no trial."""

    value: float | None
    interval: list[float]

    def complement(self) -> "Rate":
        low, high = self.interval
        return Rate(None if self.value is None else 1 - self.value, [1 - high, 1 - low])


def resampled_weights(random: np.random.Generator, count: int, resamples: int) -> Array:
    """(resamples, count): how often each item comes up in `count` draws with replacement."""
    return random.multinomial(count, np.full(count, 1 / count), resamples).astype(np.float64)


def percentile_interval(resampled: Array, value: float, trials: int) -> list[float]:
    """The middle 95% of a resampled rate, but no narrower than for `trials` independent trials.

    That floor matters where no error was seen, since then no resample has one either.
    """
    low, high = wilson_interval(round(value * trials), trials)
    middle = np.percentile(resampled, [2.5, 97.5]) if len(resampled) else (0.0, 1.0)
    return [float(min(low, value, middle[0])), float(max(high, value, middle[1]))]


def _pooled(
    splits: Sequence[OneSplit],
    count: Callable[[OneSplit, Array], Mapping[str, Tally]],
    person_weights: Array,
    split_weights: Array,
) -> dict[str, Tally]:
    tallies = [count(split, person_weights) for split in splits]
    weights = split_weights.T[..., None]
    return {
        name: Tally(
            (weights * [tally[name].events for tally in tallies]).sum(axis=0),
            (weights * [tally[name].trials for tally in tallies]).sum(axis=0),
        )
        for name in tallies[0]
    }


def estimate(
    splits: Sequence[OneSplit],
    count: Callable[[OneSplit, Array], Mapping[str, Tally]],
    people: int,
    most_probes: int,
) -> dict[str, list[Rate]]:
    """Each of the rates that `count(split, person_weights)` tallies, over all the splits.

    Every call draws the same resamples, so that two systems are judged on the same ones.
    """
    random = np.random.default_rng(0)
    observed = _pooled(splits, count, np.ones((1, people)), np.ones((1, len(splits))))
    parts = []
    for chunk in chunks(RESAMPLES, max(1, HELD_WEIGHTS // max(people, most_probes))):
        person_weights = resampled_weights(random, people, chunk.stop - chunk.start)
        split_weights = resampled_weights(random, len(splits), chunk.stop - chunk.start)
        parts.append(_pooled(splits, count, person_weights, split_weights))
    rates = {}
    for name, (events, trials) in observed.items():
        total = float(trials[0, 0])
        if not total:
            rates[name] = [Rate(None, [0.0, 1.0])] * events.shape[1]
            continue
        drawn_events = np.concatenate([part[name].events for part in parts])
        drawn_trials = np.concatenate([part[name].trials for part in parts])
        tried = drawn_trials[:, 0] > 0
        resampled = drawn_events[tried] / drawn_trials[tried]
        # Two splits use each probe about once. More splits use the same probes again.
        distinct = max(1, round(total * min(1, 2 / len(splits))))
        rates[name] = [
            Rate(value, percentile_interval(resampled[:, column], value, distinct))
            for column, value in enumerate((events[0] / total).tolist())
        ]
    return rates
