"""Measures the false matches that the calibration only predicts.

A decoy is a probe that has been rotated far round. It has no mate, so whatever it matches in the
whole gallery is a false match. One decoy is searched for every hundred probes. The run's
canaries go in the same batches, so that one pass over the gallery serves both.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuiris.core.progress import log, track
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.search.artefacts import Fetch, Grade, Grader
from gpuiris.search.base_runner import Advance
from gpuiris.search.calibration import Tail
from gpuiris.search.canaries import Canaries, CanaryCount, search_canaries
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup
from gpuiris.search.threshold import Threshold

PROBES_PER_DECOY = 100
DECOYS_AT_ONCE = 1 << 16
# The threshold tightens if at least two decoys match, and so many would this rarely by chance.
LEAST_MATCHING, SIGNIFICANCE = 2, 1e-3


@dataclass(frozen=True)
class _DecoyMatches:
    """What `count` decoys matched: the `decoy` and `score` of each match that is not doubted, and
    the number that are `doubted`."""

    count: int
    decoy: Array
    score: Array
    doubted: int


def decoy_rotation(scoring: Scoring) -> int | None:
    """How many columns to rotate a decoy by, or None if the search's shifts would undo any amount.

    A quarter turn is best, since half a turn would match an eye that was enrolled upside down.
    """
    columns = scoring.geometry.columns
    for amount in (columns // 4, columns // 2):
        if amount >= max(2 * scoring.max_shift, 1):
            return amount
    return None


def _search_mixed(
    setup: Setup, runner: Runner, decoys: Templates, canaries: Canaries, advance: Advance
) -> tuple[Hits, CanaryCount]:
    """The decoys' hits. The two kinds are shuffled, so that every task has its share of both."""
    both = Templates.join([decoys, canaries.templates])
    order = np.random.default_rng(0).permutation(len(both))
    hits = find_hits(setup, both[order], runner, advance, as_a_check=True).renumbered(probes=order)
    of_decoys = hits.probe < len(decoys)
    return hits[of_decoys], canaries.count(setup, hits[~of_decoys].offset(-len(decoys), 0))


def _search(
    setup: Setup, runner: Runner, rows: Array, fetch: Fetch, rotation: int, canaries: Canaries
) -> tuple[_DecoyMatches, CanaryCount]:
    gallery, goal = setup.gallery, setup.goal
    grader = Grader(gallery, goal)
    count, doubted, decoys, scores = 0, 0, [np.empty(0, np.int64)], [np.empty(0)]
    pairs = (len(rows) + len(canaries)) * gallery.end
    with track("Searching decoys and canaries", pairs, "pairs") as advance:
        for chunk in chunks(len(rows), DECOYS_AT_ONCE):
            probes = fetch(rows[chunk])
            # Stripes would match their crowd at any rotation.
            probes = probes[(probes.valid_bits > 0) & ~grader.is_extreme(probes)].rotated(rotation)
            if chunk.start == 0:
                hits, canary_count = _search_mixed(setup, runner, probes, canaries, advance)
            else:
                hits = find_hits(setup, probes, runner, advance)
            hits = hits[goal.matches(hits)]
            counted = hits[
                grader.grades(hits, probes.__getitem__, gallery.templates) >= Grade.PLAIN
            ]
            decoys.append(count + counted.probe)
            scores.append(goal.scoring.score(counted.differing, counted.valid))
            count, doubted = count + len(probes), doubted + len(hits) - len(counted)
    return _DecoyMatches(
        count, np.concatenate(decoys), np.concatenate(scores), doubted
    ), canary_count


def too_many_matched(matching: int, expected: float) -> bool:
    if matching < LEAST_MATCHING:
        return False
    from scipy.special import gammainc

    return bool(gammainc(matching, expected) <= SIGNIFICANCE)  # the chance of so high a count


def _measured_tail(threshold: Threshold, matches: _DecoyMatches, size: int) -> Tail | None:
    """The tail that the decoys show, if a derived threshold lets far too many of them match."""
    matching = len(np.unique(matches.decoy))
    if not threshold.fpir or not too_many_matched(matching, matches.count * threshold.fpir):
        return None
    # In a tail that is straight in log(rate), half the scores lie within log10(2) slopes of any
    # point. A few scores tell little, so the slope stays near the fitted one.
    fitted = max(tail.slope for tail in threshold.calibration.tails)
    measured = float(np.median(threshold.value - matches.score)) / math.log10(2)
    slope = min(max(measured, fitted), 2 * fitted)
    return Tail(threshold.value, len(matches.score) / (matches.count * size), slope)


def search_decoys(
    setup: Setup, runner: Runner, probe_rows: range, fetch: Fetch, pairs: int, canaries: Canaries
) -> tuple[Setup, dict[str, Any] | None, CanaryCount]:
    """Search decoys made from the probes `fetch(probe_rows)`, ahead of a search of `pairs`.

    Returns the setup, with a stricter threshold if a derived one proves too loose, and what the
    decoys and the `canaries` measured at the threshold that was searched. With under a hundred
    probes there is no decoy.
    """
    rotation, size = decoy_rotation(setup.goal.scoring), len(setup.gallery)
    count = len(probe_rows) // PROBES_PER_DECOY
    if not count or not rotation or not size:
        return setup, None, search_canaries(setup, runner, canaries)
    drawn = np.random.default_rng(5).choice(len(probe_rows), count, replace=False)
    rows = probe_rows.start + np.sort(drawn)
    matches, canary_count = _search(setup, runner, rows, fetch, rotation, canaries)
    if not matches.count:
        return setup, None, canary_count
    searched, decoy_pairs = setup.threshold, matches.count * size
    rate = searched.calibration.false_rate(searched.value)
    if tail := _measured_tail(searched, matches, size):
        threshold = searched.tightened(tail, setup.gallery, setup.goal.scoring)
        log.info(
            f"The decoys had {len(matches.score):,} false matches at {searched.value}, "
            f"so the threshold tightens to {threshold.value}."
        )
        setup = Setup.make(setup.gallery, setup.settings, setup.goal.top, threshold)
    remaining = int(np.count_nonzero(matches.score <= setup.threshold.value))
    measured = {
        "count": matches.count,
        "pairs": decoy_pairs,
        "threshold": searched.value,
        "predicted_matches": None if rate is None else rate * decoy_pairs,
        "matches": len(matches.score),
        "doubted_matches": matches.doubted,
        "measured_false_pairs": remaining * pairs / decoy_pairs,
    }
    return setup, measured, canary_count
