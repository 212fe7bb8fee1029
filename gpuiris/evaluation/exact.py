"""Exact scores of templates in memory, for the systems that are not one of our methods."""

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring
from gpuiris.core.templates import Array, Templates

UNRELATED_SCORE = 0.5  # stands in for a pair whose masks do not overlap


def all_scores(backend: Backend, probes: Templates, gallery: Templates, scoring: Scoring) -> Array:
    """The score of every pair, as a (probes, gallery) matrix."""
    min_keys = np.full(len(probes), NO_MIN_KEY)
    hits = backend.scan(probes, gallery, slice(0, len(gallery)), scoring, min_keys)
    scores = np.full((len(probes), len(gallery)), UNRELATED_SCORE)
    scores[hits.probe, hits.gallery] = scoring.score(hits.differing, hits.valid)
    return scores


def score_pairs(
    backend: Backend, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring
) -> Hits:
    """Those of `pairs`, (2, count) probe and gallery rows, whose masks overlap, in any order."""
    return backend.score_pairs(probes, gallery, pairs, scoring, np.full(len(probes), NO_MIN_KEY))
