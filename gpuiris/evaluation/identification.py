"""Open-set error rates, from what a system returned for each probe of each split.

A rate is its events over its trials, each summed over the splits. A rate at an FPIR takes its
threshold from each split's own impostors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuiris.core.templates import Array
from gpuiris.evaluation.answers import RANKS, Answers
from gpuiris.evaluation.intervals import Rate, Tally, estimate

FPIRS = ("0", "0.001", "0.01")
SUPPORTING_ERRORS = 3  # with fewer expected, even none seen would not confirm a rate at 95%
CURVE_POINTS = 60


@dataclass(frozen=True)
class Searches:
    """One split's searches. Each array has a value for each search."""

    answers: Answers
    person: Array
    mated: Array
    baseline_matched: Array  # whether exhaustive search matched the mate
    enrolled: int

    def either_eye(self, pairs: Array) -> "Searches":
        """Each of `pairs` (2, count) as one search, where the better of the two eyes counts."""
        left, right = pairs
        matched = self.baseline_matched[left] | self.baseline_matched[right]
        answers = self.answers.either_eye(pairs)
        return Searches(answers, self.person[left], self.mated[left], matched, self.enrolled)


def gamma(hit: float, penetration: float) -> float:
    """Equation 16 of Proenca and Neves."""
    return math.sqrt(hit * (1 - penetration))


def tau(hit: float, penetration: float) -> float:
    """Equation 17 of Proenca and Neves: the distance from the ideal point."""
    return math.hypot(1 - hit, penetration)


def _tally(weights: Array, trials: Array, *events: Array) -> Tally:
    """`weights` is (resamples, searches). `trials` and each of `events` are true or false."""
    sums = weights[:, trials] @ np.array([trials, *events], np.float64)[:, trials].T
    return Tally(sums[:, 1:], sums[:, :1])


def _sorted_totals(scores: Array, weights: Array) -> tuple[Array, Array]:
    """The scores in rising order, and their running totals of weight. Those are (resamples,
    scores + 1): column k holds the weight of the k lowest scores."""
    order = np.argsort(scores)
    return scores[order], np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))


def _at_fpirs(searches: Searches, weights: Array, fpirs: Sequence[float]) -> dict[str, Tally]:
    """The mated searches that succeed at the loosest threshold that keeps to each FPIR.

    A mate is `found` if it passes the threshold, and `identified` if it also ranks first.
    """
    answers, mated = searches.answers, searches.mated
    impostors, passed = _sorted_totals(answers.best_score[~mated], weights[:, ~mated])
    allowed = np.floor(passed[:, -1:] * fpirs + 1e-9)
    first_refused = np.array([(passed[:, 1:] <= most[:, None]).sum(axis=1) for most in allowed.T])
    limits = np.append(impostors, np.inf)[first_refused.T]  # a mate must score below these
    first_ranked = np.where(answers.mate_rank == 1, answers.mate_score, np.inf)
    tallies = {}
    for name, mate_scores in (("found", answers.mate_score), ("identified", first_ranked)):
        scores, totals = _sorted_totals(mate_scores[mated], weights[:, mated])
        successes = np.take_along_axis(totals, np.searchsorted(scores, limits), axis=1)
        tallies[name] = Tally(successes, totals[:, -1:])
    return tallies


def _count_errors(searches: Searches, person_weights: Array) -> dict[str, Tally]:
    weights, answers, mated = person_weights[:, searches.person], searches.answers, searches.mated
    return _at_fpirs(searches, weights, [float(fpir) for fpir in FPIRS]) | {
        "found_at_threshold": _tally(weights, mated, answers.mate_accepted),
        "false_at_threshold": _tally(weights, ~mated, answers.accepted),
    }


def _count_all(searches: Searches, person_weights: Array) -> dict[str, Tally]:
    weights, answers, mated = person_weights[:, searches.person], searches.answers, searches.mated
    rank, matched = answers.mate_rank, answers.mate_accepted
    within_ranks = [(rank > 0) & (rank <= most) for most in range(1, RANKS + 1)]
    gallery_rows = weights.sum(axis=1, keepdims=True) * searches.enrolled
    return _count_errors(searches, person_weights) | {
        "identified_at_threshold": _tally(weights, mated, matched & (rank == 1)),
        "lost": _tally(weights, searches.baseline_matched, ~matched),
        "within_rank": _tally(weights, mated, *within_ranks),
        "hit": _tally(weights, mated, answers.hit),
        "penetration": Tally(weights @ answers.candidates[:, None], gallery_rows),
    }


def _shares_at(
    splits: Sequence[Searches], name: str, fpirs: Sequence[float], left_out: Array | None = None
) -> list[float]:
    """The shares found or identified, with no interval, and without the people `left_out`."""
    successes, trials = np.zeros(len(fpirs)), 0.0
    for searches in splits:
        counted = ~np.isin(searches.person, [] if left_out is None else left_out)
        tally = _at_fpirs(searches, counted[None].astype(np.float64), fpirs)[name]
        successes, trials = successes + tally.events[0], trials + tally.trials[0, 0]
    return [float(count / trials) for count in successes] if trials else []


def _fewest_impostors(splits: Sequence[Searches]) -> int:
    return min(int(np.count_nonzero(~searches.mated)) for searches in splits)


def _curve(splits: Sequence[Searches], name: str) -> list[list[float]]:
    """[FPIR, share found or identified], from an FPIR of 0 to nearly 1."""
    impostors = _fewest_impostors(splits)
    allowed = np.unique(np.geomspace(1, impostors, CURVE_POINTS).astype(int) - 1)
    fpirs = (allowed / impostors).tolist()
    return [list(point) for point in zip(fpirs, _shares_at(splits, name, fpirs), strict=True)]


def _supported(splits: Sequence[Searches]) -> dict[str, bool]:
    """Whether each FPIR rests on enough impostors. A rate of zero never does."""
    return {fpir: float(fpir) * _fewest_impostors(splits) >= SUPPORTING_ERRORS for fpir in FPIRS}


def _named(name: str, rate: Rate) -> dict[str, Any]:
    return {name: rate.value, f"{name}_interval": rate.interval}


def _by_fpir(name: str, rates: Sequence[Rate]) -> dict[str, Any]:
    pairs = list(zip(FPIRS, rates, strict=True))
    return {
        name: {fpir: rate.value for fpir, rate in pairs},
        f"{name}_interval": {fpir: rate.interval for fpir, rate in pairs},
    }


def _sizes(splits: Sequence[Searches]) -> tuple[int, int]:
    """How many people there are to resample, and the most searches in a split."""
    people = 1 + max(int(searches.person.max()) for searches in splits)
    return people, max(len(searches.person) for searches in splits)


def _irex(splits: Sequence[Searches], rates: dict[str, list[Rate]]) -> dict[str, Any]:
    return {
        **_by_fpir("fnir", [rate.complement() for rate in rates["found"]]),
        "fpir_supported": _supported(splits),
        "at_threshold": _named("fnir", rates["found_at_threshold"][0].complement())
        | _named("fpir", rates["false_at_threshold"][0]),
        "det": [[fpir, 1 - found] for fpir, found in _curve(splits, "found")],
    }


def either_eye_figures(splits: Sequence[Searches]) -> dict[str, Any] | None:
    """FNIR against FPIR for two-eye searches; None if no split has both mated and other ones."""
    usable = [searches for searches in splits if searches.mated.any() and not searches.mated.all()]
    return _irex(usable, estimate(usable, _count_errors, *_sizes(usable))) if usable else None


def fnir_without(splits: Sequence[Searches], people: Array) -> dict[str, float] | None:
    """FNIR at each FPIR without these people's probes; None if that leaves no mated search."""
    found = _shares_at(splits, "found", [float(fpir) for fpir in FPIRS], people)
    return {fpir: 1 - share for fpir, share in zip(FPIRS, found, strict=True)} if found else None


def _shortlist_figures(hit: Rate, penetration: Rate) -> dict[str, Any]:
    assert hit.value is not None and penetration.value is not None
    worst = hit.interval[0], penetration.interval[1]
    best = hit.interval[1], penetration.interval[0]
    return {
        **_named("hit_rate", hit),
        **_named("penetration_rate", penetration),
        **_named("gamma", Rate(gamma(hit.value, penetration.value), [gamma(*worst), gamma(*best)])),
        **_named("tau", Rate(tau(hit.value, penetration.value), [tau(*best), tau(*worst)])),
    }


def figures(splits: Sequence[Searches], threshold: float) -> dict[str, Any]:
    """Every rate of one system. `threshold` is its own, which was fixed without these labels."""
    rates = estimate(splits, _count_all, *_sizes(splits))
    within_rank = rates["within_rank"][: splits[0].enrolled]
    matches = np.concatenate([searches.baseline_matched for searches in splits])
    kept = np.concatenate([searches.answers.mate_accepted for searches in splits])
    return {
        **_named("matches_lost", rates["lost"][0]),
        "matches": {"exhaustive": int(matches.sum()), "lost": int((matches & ~kept).sum())},
        "irex": _irex(splits, rates),
        **_by_fpir("tpir", rates["identified"]),
        "fpir_supported": _supported(splits),
        "operating_point": {"threshold": threshold}
        | _named("tpir", rates["identified_at_threshold"][0])
        | _named("fpir", rates["false_at_threshold"][0]),
        "roc": _curve(splits, "identified"),
        "cmc": [rate.value for rate in within_rank],
        "cmc_interval": [rate.interval for rate in within_rank],
        **_shortlist_figures(rates["hit"][0], rates["penetration"][0]),
    }
