"""The rule of one stage of the screen, and its translation into integers.

The *agreement* of two sketches is the bits that agree less those that differ. A pair passes if

    agreement >= slope * (weight(probe) + weight(row) - 1) - margin,

where a template's weight follows its share of valid bits. The right side is what a pair exactly
at the threshold shows if its two masks overlap as little as they can, less a margin for the noise
of sampling. It is a sum of one term for the probe and one for the row, and

    agreement = sampled - 2 * ones(query) - 2 * ones(row) + 4 * popcount(query & row),

so the test is one product with a cut for each query and a bias for each row.
"""

from dataclasses import dataclass

import numpy as np

from gpuiris.backends.sketches import LEVELS, Sketches, SketchShape, Stage
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array

USUAL_BIAS = 1 / 3  # of the ballast. The rest is room for heavy masks.


def weights(normalised: bool) -> Array:
    """For each level.

    Two masks with the valid shares a and b overlap in at least a + b - 1. At the threshold, raw
    scores need an agreement in proportion to that, and normalised scores to its root. The root is
    close to sqrt(a) + sqrt(b) - 1, and the last term below takes off most of the difference.
    """
    shares = np.arange(LEVELS + 1) / LEVELS
    roots = np.sqrt(shares)
    return roots - np.square(1 - roots) / 2 if normalised else shares


def query_shifts(scoring: Scoring, queries: int) -> Array:
    """The shifts of stage one's queries. The outer two lie at the limits: a mate that is rotated
    too far matches there, and agrees far less a shift or two further in."""
    if queries == 1:
        return np.zeros(1, np.int64)
    return np.linspace(-scoring.max_shift, scoring.max_shift, queries).round().astype(np.int64)


def nearest_query(scoring: Scoring, queries: int) -> Array:
    """For each shift from the lowest up, the index of the query that stands for it."""
    every = np.arange(-scoring.max_shift, scoring.max_shift + 1)
    nearest: Array = np.abs(every[:, None] - query_shifts(scoring, queries)).argmin(axis=1)
    return nearest


def offsets(scoring: Scoring, queries: int) -> Array:
    """For each shift from the lowest up, how far its query's shift lies from it."""
    every = np.arange(-scoring.max_shift, scoring.max_shift + 1)
    distances: Array = query_shifts(scoring, queries)[nearest_query(scoring, queries)] - every
    return distances


@dataclass(frozen=True)
class StageRule:
    """`usual_level` is the gallery's median level."""

    shape: SketchShape
    normalised: bool
    slope: float
    margin: float
    usual_level: int

    @property
    def _row_terms(self) -> Array:
        return np.rint(self.slope * weights(self.normalised)).astype(np.int64)

    @property
    def _bias_offset(self) -> int:
        """Added to both sides of the test, so that a usual row's bias fits the ballast."""
        usual_need = (self._row_terms[self.usual_level] + self.shape.sampled) // 4
        return int(usual_need + USUAL_BIAS * self.shape.ballast)

    def bias(self, rows: Sketches, valid_bits: Array) -> Array:
        """int32, for sketches at one shift."""
        terms = self._row_terms[self.shape.levels(valid_bits, rows.seen[:, 0])]
        bias: Array = self._bias_offset - (terms + 2 * rows.ones[:, 0] + 2) // 4
        return bias.astype(np.int32)

    def stage(self, shifts: Array, steeper: float = 0, most: float = np.inf) -> Stage:
        """The probes' side of the rule.

        For a threshold that is a little stricter than the index was built for, the slope is
        `steeper` by that share. No probe is asked for more than the agreement `most` with a usual
        row.
        """
        weight = weights(self.normalised)
        usual_overlap = weight + weight[self.usual_level] - 1
        terms = self.slope * (weight - 1 + steeper * usual_overlap) - self.margin
        terms = np.minimum(terms, most - self._row_terms[self.usual_level])
        table = np.rint(terms) - self.shape.sampled + 4 * self._bias_offset + 2
        return Stage(self.shape, shifts, table.astype(np.int32))
