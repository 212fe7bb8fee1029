"""How often impostors reach each score, from the gallery's own templates and no labels.

Templates that are rotated far round are impostors to the rest. The tail of their scores is taken
as a straight line in log(rate), which is extended to the rate that the gallery's size asks for.
Real tails are much heavier than normal ones, so no bell curve is fitted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery
from gpuiris.search.artefacts import EXTREME_REDUNDANCY
from gpuiris.search.redundancy import redundancy

# Draws up to so many templates, with a seed.
Draw: TypeAlias = Callable[[int, int], Templates]

EYES = 768
EYE_BITS = 1 << 24  # large templates make do with fewer eyes
MIN_EYES = 6
DRAWS = 16  # of fresh samples, where copies leave too few distinct eyes
COMPARISONS = 500_000
MAX_ROTATIONS = 48
COPY_SCORE = 0.40  # the loosest score at which two sampled templates count as one eye
# Shares of the tail's distance from the impostors' median. The second fades with more eyes.
MARGIN, FEW_EYES_MARGIN = 0.03, 1.2
# Unrotated scores count as wider from this ratio on, measured at a quantile no nearer the median.
WIDER, MAX_SPREAD_LEVEL = 1.3, 0.1

# The gallery is cut into stretches of enrolment numbers, to find those from a noisier sensor.
STRETCHES, STRETCH_SAMPLE, MIN_STRETCH_SAMPLE = 32, 128, 64
NOISIER = 1.25  # times the redundancy of an ordinary stretch


@dataclass(frozen=True)
class Tail:
    """Impostors reach `score` at `rate`, and each factor of ten rarer is `slope` lower.

    This holds among a `share` of the gallery's records.
    """

    score: float
    rate: float
    slope: float
    share: float = 1.0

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
        """The score, rounded down, that a probe of the worst group reaches with this chance for
        each record of the gallery. It is 0 without tails."""
        scores = (tail.score_at(rate / tail.share) for tail in self.tails)
        return math.floor(1e4 * min(scores, default=0)) / 1e4

    def false_rate(self, threshold: float) -> float | None:
        """The share of all pairs of impostors that match."""
        return max((tail.rate_at(threshold) * tail.share**2 for tail in self.tails), default=None)


NOT_FITTED = Calibration(0, ())


def _impostor_scores(
    backend: Backend, probes: Templates, eyes: Templates, scoring: Scoring
) -> Array:
    """`probes` holds one or more rotations of `eyes`. Pairs of an eye with itself are left out."""
    min_keys = np.full(len(probes), NO_MIN_KEY)
    hits = backend.scan(probes, eyes, slice(0, len(eyes)), scoring, min_keys)
    hits = hits[hits.probe % len(eyes) != hits.gallery]
    return scoring.score(hits.differing, hits.valid)


def _with_few_shifts(scoring: Scoring) -> Scoring:
    """With few enough shifts that they cannot undo a quarter of a rotation."""
    return replace(scoring, max_shift=min(scoring.max_shift, scoring.geometry.columns // 8))


def _copy_min_key(backend: Backend, sample: Templates, scoring: Scoring) -> int:
    """Two templates are one eye if they are three times as far from 0.5 as usual impostors."""
    rotated = sample.rotated(sample.columns // 2)
    usual = _impostor_scores(backend, rotated, sample, _with_few_shifts(scoring))
    return scoring.min_key(min(COPY_SCORE, 3 * np.median(usual) - 1) if len(usual) else COPY_SCORE)


def _distinct_eyes(draw: Draw, backend: Backend, scoring: Scoring) -> Templates:
    """A sample without near-duplicates: many copies of one eye would give a far too thin tail.

    Codes of extreme redundancy are left out too. Their matches are doubted, and must not make
    the threshold stricter for everyone else.
    """
    wanted = max(64, min(EYES, EYE_BITS // scoring.geometry.bits))
    # A raw score would take heavily masked impostors, the very tail, for copies.
    scoring = replace(scoring, normalised=True)
    eyes = draw(0, 0)
    copy_key = _copy_min_key(backend, draw(wanted, 0)[:48], scoring)
    for seed in range(DRAWS):
        asked = wanted if seed == 0 else 4 * wanted
        drawn = draw(asked, seed)
        min_keys = np.full(len(drawn), copy_key)
        known = backend.scan(drawn, eyes, slice(0, len(eyes)), scoring, min_keys).probe
        new = drawn[np.setdiff1d(np.arange(len(drawn)), known)[:wanted]]
        hits = backend.scan(new, new, slice(0, len(new)), scoring, min_keys[: len(new)])
        copies = hits.gallery[hits.probe < hits.gallery]
        # A template too masked to match itself still has copies.
        visible = (new.codes & new.masks).reshape(len(new), new.geometry.code_bytes)
        _, different = np.unique(visible, return_index=True, axis=0)
        eyes = Templates.join([eyes, new[np.setdiff1d(different, copies)]])[:wanted]
        if 2 * len(eyes) >= wanted or len(drawn) < asked:
            break
    values = redundancy(eyes)
    return eyes[values <= EXTREME_REDUNDANCY * np.median(values)] if len(eyes) else eyes


def _far_rotations(eyes: Templates, scoring: Scoring) -> Templates:
    """The eyes, each rotated by several amounts from a quarter to three quarters of the way."""
    columns = eyes.columns
    comparisons = COMPARISONS * min(1.0, EYE_BITS / EYES / scoring.geometry.bits)
    without_overlap = columns // (4 * scoring.max_shift + 2) + 1
    count = min(MAX_ROTATIONS, math.ceil(comparisons / len(eyes) ** 2), without_overlap)
    amounts = np.linspace(columns / 4, 3 * columns / 4, count).round().astype(int)
    return Templates.join([eyes.rotated(amount) for amount in amounts])


def _fit_tail(scores: Array, upright: Array, margin: float) -> Tail | None:
    """`upright` are the scores of eyes that were not rotated."""
    if min(len(scores), len(upright)) < MIN_EYES * (MIN_EYES - 1):
        return None
    rare = min(0.04, max(1e-4, 10 / len(scores)))
    common = min(0.4, 100 * rare)
    rare_score, common_score, median = np.quantile(scores, [rare, common, 0.5])
    if rare_score == common_score:
        return None
    # A pattern that all of an encoder's codes share shows only without a rotation.
    level = max(0.01, min(0.5, 50 / len(upright)))
    shared_pattern = max(0.0, np.quantile(scores, level) - np.quantile(upright, level))
    slope = (common_score - rare_score) / math.log10(common / rare)
    score = rare_score - shared_pattern - margin * (median - rare_score)
    tail = Tail(float(score), rare, float(slope * (1 + margin)))
    # Where bits mean the same in every code, as an embedding's do, a rotation narrows the scores.
    spread = median - np.quantile(scores, level)
    upright_spread = np.median(upright) - np.quantile(upright, level)
    if level <= MAX_SPREAD_LEVEL and upright_spread > WIDER * spread > 0:
        wider = float(upright_spread / spread)
        score = np.median(upright) - wider * (1 + margin) * (median - rare_score)
        return Tail(min(tail.score, float(score)), rare, wider * tail.slope)
    return tail


def _fit(draw: Draw, backend: Backend, scoring: Scoring, share: float = 1.0) -> Calibration:
    eyes, fitted = _distinct_eyes(draw, backend, scoring), _with_few_shifts(scoring)
    count = len(eyes)
    if count < MIN_EYES:
        return Calibration(count, ())
    # Rotated masks misalign the eyelids, and unrotated ones expose zero-filled bits. Each biases
    # impostor scores, so fit both and use the stricter.
    rotated = _far_rotations(eyes, fitted)
    unrotated_masks = np.tile(eyes.masks, (len(rotated) // count, 1, 1))
    upright = _impostor_scores(backend, eyes[: 32768 // count + 1], eyes, fitted)
    margin = MARGIN * (1 if fitted == scoring else 2) + FEW_EYES_MARGIN / count**0.75
    # More shifts give impostors at most proportionally more chances.
    more_chances = len(scoring.shifts) / len(fitted.shifts)
    tails = []
    for probes in (rotated, Templates(rotated.codes, unrotated_masks, eyes.columns)):
        tail = _fit_tail(_impostor_scores(backend, probes, eyes, fitted), upright, margin)
        if tail is None:
            return Calibration(count, ())
        tails.append(replace(tail, rate=tail.rate * more_chances, share=share))
    return Calibration(count, tuple(tails))


def _noisier_group(gallery: Gallery) -> tuple[Templates, float] | None:
    """A sample of the records that match by chance more easily than the rest, and their share."""
    numbers = np.sort(gallery.sample_numbers(STRETCHES * STRETCH_SAMPLE, seed=4))
    templates = gallery.templates(numbers)
    values = redundancy(templates)
    rows = np.flatnonzero(values <= EXTREME_REDUNDANCY * np.median(values))
    count = min(STRETCHES, len(rows) // MIN_STRETCH_SAMPLE)
    if count < 2:
        return None
    stretches = np.array_split(rows, count)
    levels = np.array([np.median(values[stretch]) for stretch in stretches])
    ordinary = np.quantile(levels, 0.25, method="lower")
    if levels.max() < NOISIER * ordinary:
        return None
    noisy = levels >= math.sqrt(ordinary * levels.max())
    group = np.concatenate([stretches[index] for index in np.flatnonzero(noisy)])
    return templates[np.random.default_rng(0).permutation(group)], float(noisy.mean())


def fit_calibration(gallery: Gallery, backend: Backend, scoring: Scoring) -> Calibration:
    """The tails of the whole gallery, and of its noisier group of records if it has one."""
    whole = _fit(gallery.sample, backend, scoring)
    if whole.tails and (noisier := _noisier_group(gallery)):
        sample, share = noisier
        group = _fit(lambda count, _: sample[:count], backend, scoring, share)
        if 2 * group.eyes >= MIN_STRETCH_SAMPLE:  # fewer are copies of a few eyes, not a sensor
            return replace(whole, tails=whole.tails + group.tails)
    return whole
