"""Finds codes that are so noisy that they would not match their own eye.

Flipping a share p of a code's bits at random multiplies its agreement with a mate by 1 - 2p. It
multiplies the correlation of neighbouring bits by the square of that, which we call the code's
*signal*: 1 for a typical code of the gallery, and 0 for random bits. So a code shows by itself
whether a search for it could succeed.
"""

from dataclasses import dataclass

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.search import redundancy

COLUMN_LAGS, ROW_LAGS = (1, 2, 4), (1,)  # the first of those that `redundancy` measures
FAIR_DISTANCE = 2 / 3  # of the threshold: a mate this far off must still be able to match
# Eyes differ in signal too. It counts as noise below both of these.
ORDINARY_SIGNAL, ORDINARY_DEVIATIONS = 0.7, 5


def least_signal(threshold: float) -> float:
    """The least signal with which a fair mate still matches.

    Masked bits weaken the normalised score just as noise does, so this is also the least share of
    valid bits, and the least product of the two.
    """
    if threshold >= 0.5:
        return 0.0
    return ((0.5 - threshold) / (0.5 - FAIR_DISTANCE * threshold)) ** 2


def of_neighbours(correlations: Array) -> Array:
    """float16 (templates, lags): those of `redundancy.correlations_of` that show noise."""
    across = len(redundancy.COLUMN_LAGS)
    lags = [*range(len(COLUMN_LAGS)), *range(across, across + len(ROW_LAGS))]
    return np.ascontiguousarray(correlations[:, lags], np.float16)


def _neighbour_correlations(templates: Templates) -> Array:
    """As `of_neighbours`, without measuring the other lags."""

    def of_chunk(rows: slice) -> Array:
        return redundancy.correlations_of(templates[rows], COLUMN_LAGS, ROW_LAGS)

    parts = parallel(of_chunk, chunks(len(templates), templates.geometry.chunk_rows))
    return np.concatenate([np.empty((0, len(COLUMN_LAGS + ROW_LAGS))), *parts], dtype=np.float16)


@dataclass(frozen=True)
class _SignalScale:
    """A code's correlations times `weights` are its signal. Eyes have at least `ordinary`."""

    weights: Array
    ordinary: float

    @classmethod
    def of(cls, gallery: Gallery) -> "_SignalScale | None":
        """None if the gallery's own codes cannot be told from random bits, like an embedding's."""
        correlations = of_neighbours(redundancy.typical_correlations(gallery)).astype(np.float32)
        if not len(correlations):
            return None
        typical = np.median(correlations, axis=0)
        size = float(np.linalg.norm(typical))
        if size < ORDINARY_DEVIATIONS / np.sqrt(gallery.geometry.bits):
            return None
        weights = typical / size**2
        # The median deviation, scaled to a standard one, is not widened by the noisy records.
        deviation = 1.48 * float(np.median(np.abs(correlations @ weights - 1)))
        ordinary = min(ORDINARY_SIGNAL, 1 - ORDINARY_DEVIATIONS * deviation)
        return cls(weights, ordinary) if ordinary > 0 else None

    def is_too_low(self, correlations: Array, valid_bits: Array, goal: Goal) -> Array:
        signal = correlations @ self.weights
        valid_share = valid_bits / goal.scoring.geometry.bits if goal.scoring.normalised else 1
        too_low: Array = signal * valid_share < least_signal(goal.threshold)
        return too_low & (signal < self.ordinary) & (valid_bits > 0)


def _signal_scale(gallery: Gallery) -> _SignalScale | None:
    return gallery.derived("signal scale", lambda: _SignalScale.of(gallery))


def too_noisy(gallery: Gallery, goal: Goal, neighbours: Array, valid_bits: Array) -> Array:
    """For each probe, whether it is too noisy for a mate to reach the `goal`'s threshold.
    `neighbours` is what `of_neighbours` gives."""
    scale = _signal_scale(gallery)
    if scale is None:
        return np.zeros(len(valid_bits), bool)
    return scale.is_too_low(neighbours, valid_bits, goal)


def noisy_records(gallery: Gallery, goal: Goal) -> Array:
    """As `too_noisy`, for each enrolment number. A segment's codes are measured only once."""
    noisy = np.zeros(gallery.end, bool)
    if scale := _signal_scale(gallery):
        for segment in gallery.segments():
            stored = segment.index(
                "noise",
                [COLUMN_LAGS, ROW_LAGS],
                lambda templates: {"correlations": _neighbour_correlations(templates)},
            )
            rows = slice(segment.first, segment.first + len(segment))
            noisy[rows] = scale.is_too_low(stored.read("correlations"), segment.valid_bits, goal)
    return noisy
