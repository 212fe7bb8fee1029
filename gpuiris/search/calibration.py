"""The default threshold, from the gallery's own impostors and no labels.

Templates turned far round are impostors to the rest. The tail of their scores is taken as a
straight line in log(rate) and extended to the rate that the gallery's size asks for. Real tails
are much heavier than normal ones, so no bell curve is fitted.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery

EYES = 768
EYE_BITS = 1 << 24  # large templates make do with fewer eyes
MIN_EYES = 6
DRAWS = 16  # of fresh samples, where copies leave too few distinct eyes
COMPARISONS = 500_000
MAX_TURNS = 48
COPY_SCORE = 0.40  # the loosest score at which two sampled templates count as one eye
# Shares of the tail's distance from impostors' median. The second fades as eyes grow in number.
MARGIN, FEW_EYES_MARGIN = 0.03, 1.2


@dataclass(frozen=True)
class Tail:
    """Impostors reach `score` at `rate`, and each factor of ten rarer is `slope` lower."""

    score: float
    rate: float
    slope: float

    def score_at(self, rate: float) -> float:
        return self.score - self.slope * math.log10(self.rate / rate)

    def rate_at(self, score: float) -> float:
        return 10 ** min(0.0, math.log10(self.rate) + (score - self.score) / self.slope)


@dataclass(frozen=True)
class Calibration:
    """With too few distinct `eyes`, or scores too coarse to fit, there are no `tails`."""

    eyes: int
    tails: tuple[Tail, ...]

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "Calibration":
        return cls(stored["eyes"], tuple(Tail(**tail) for tail in stored["tails"]))

    def threshold(self, rate: float) -> float:
        """The score that a pair of impostors reaches with this chance, rounded down."""
        return math.floor(1e4 * min(tail.score_at(rate) for tail in self.tails)) / 1e4

    def false_rate(self, threshold: float) -> float | None:
        return max((tail.rate_at(threshold) for tail in self.tails), default=None)


def _scores(backend: Backend, probes: Templates, gallery: Templates, scoring: Scoring) -> Array:
    """The scores of all pairs but a template's own, of which `probes` may hold several rounds."""
    hits = backend.scan(
        probes, gallery, slice(0, len(gallery)), scoring, np.full(len(probes), NO_MIN_KEY)
    )
    hits = hits[hits.probe % len(gallery) != hits.gallery]
    return scoring.score(hits.differing, hits.valid)


def _distinct_eyes(gallery: Gallery, backend: Backend, scoring: Scoring) -> Templates:
    """A sample without near-duplicates: many copies of one eye would give a far too thin tail."""
    wanted = max(64, min(EYES, EYE_BITS // scoring.geometry.bits))
    # A raw score would take heavily masked impostors, the very tail, for copies.
    scoring = replace(scoring, normalised=True)
    eyes = gallery.sample(0)
    for draw in range(DRAWS):
        drawn = gallery.sample(wanted * (1 if draw == 0 else 4), seed=draw)
        if draw == 0:
            few = drawn[:48]
            usual = _scores(backend, few.rotated(few.columns // 2), few, _clear_of_turns(scoring))
            min_key = scoring.min_key(
                min(COPY_SCORE, 3 * np.median(usual) - 1) if len(usual) else COPY_SCORE
            )
        min_keys = np.full(len(drawn), min_key)
        known = backend.scan(drawn, eyes, slice(0, len(eyes)), scoring, min_keys).probe
        new = drawn[np.setdiff1d(np.arange(len(drawn)), known)[:wanted]]
        hits = backend.scan(new, new, slice(0, len(new)), scoring, min_keys[: len(new)])
        copies = hits.gallery[hits.probe < hits.gallery]
        # A template too masked to match itself still has copies.
        unique = np.unique(
            (new.codes & new.masks).reshape(len(new), new.geometry.code_bytes), True, axis=0
        )[1]
        eyes = Templates.join([eyes, new[np.setdiff1d(unique, copies)]])[:wanted]
        if 2 * len(eyes) >= wanted or len(drawn) == len(gallery):
            break
    return eyes


def _clear_of_turns(scoring: Scoring) -> Scoring:
    """With few enough shifts that they cannot undo a quarter turn."""
    return replace(scoring, max_shift=min(scoring.max_shift, scoring.geometry.columns // 8))


def _fit(gallery: Gallery, backend: Backend, scoring: Scoring) -> Calibration:
    eyes = _distinct_eyes(gallery, backend, scoring)
    count, columns, clear = len(eyes), eyes.columns, _clear_of_turns(scoring)
    if count < MIN_EYES:
        return Calibration(count, ())
    budget = COMPARISONS * min(1.0, EYE_BITS / EYES / scoring.geometry.bits)
    turn_count = min(
        MAX_TURNS, math.ceil(budget / count**2), columns // (4 * clear.max_shift + 2) + 1
    )
    turns = np.linspace(columns / 4, 3 * columns / 4, turn_count).round().astype(int)
    turned = Templates.join([eyes.rotated(turn) for turn in turns])
    # Turning the masks parts the eyelids; leaving them bares the bits that an encoder zeroed.
    unmoved = Templates(turned.codes, np.tile(eyes.masks, (len(turns), 1, 1)), columns)
    # A pattern that all of an encoder's codes share shows only without a turn.
    upright = _scores(backend, eyes[: 32768 // count + 1], eyes, clear)
    tails = []
    for probes in (turned, unmoved):
        scores = _scores(backend, probes, eyes, clear)
        if min(len(scores), len(upright)) < MIN_EYES * (MIN_EYES - 1):
            return Calibration(count, ())
        rare = min(0.04, max(1e-4, 10 / len(scores)))
        common = min(0.4, 100 * rare)
        far, near, median = np.quantile(scores, [rare, common, 0.5])
        if far == near:
            return Calibration(count, ())
        level = max(0.01, min(0.5, 50 / len(upright)))
        shared = max(0.0, np.quantile(scores, level) - np.quantile(upright, level))
        slope = (near - far) / math.log10(common / rare)
        margin = (
            MARGIN * (1 if clear.max_shift == scoring.max_shift else 2)
            + FEW_EYES_MARGIN / count**0.75
        )
        # More shifts give impostors at most proportionally more chances.
        rate = rare * len(scoring.shifts) / len(clear.shifts)
        tails.append(
            Tail(float(far - shared - margin * (median - far)), rate, float(slope * (1 + margin)))
        )
    return Calibration(count, tuple(tails))


def calibrate(gallery: Gallery, backend: Backend, scoring: Scoring) -> Calibration:
    stored = gallery.remembered(
        "threshold", asdict(scoring), lambda: asdict(_fit(gallery, backend, scoring))
    )
    return Calibration.restore(stored)
