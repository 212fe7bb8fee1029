"""One-to-one comparisons. Scores go into histograms, so memory does not grow with their number."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import InputError
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.evaluation.dataset import LabelledSet
from gpuiris.evaluation.exact import all_scores
from gpuiris.evaluation.forest import full_similarity
from gpuiris.evaluation.intervals import RESAMPLES, percentile_interval, resampled_weights
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.bloom.filters import similarities

BINS, SHOWN_BINS = 4000, 200
GROUPS = 50  # of subjects, which have a histogram each, so that they can be resampled
CODE_BLOCK, BLOOM_BLOCK = 4096, 256  # templates that are all compared with each other
CHUNK_ROWS = 320  # more than a Bloom block with the rest of its last eye, as a rule
HEIGHTS, WIDTHS = (5, 8, 10, 12), (16, 32, 64)


def _blocks(dataset: LabelledSet, size: int) -> list[Array]:
    """The usable rows in blocks of about `size`, each with all the rows of its eyes."""
    rows = np.flatnonzero(dataset.records.templates.valid_bits)
    rows = rows[np.argsort(dataset.eye[rows], kind="stable")]
    block = np.searchsorted(dataset.eye[rows], dataset.eye[rows]) // size
    return np.split(rows, np.flatnonzero(np.diff(block)) + 1)


def _histograms(
    dataset: LabelledSet, block_size: int, score_matrix: Callable[[Templates, Templates], Array]
) -> Array:
    """(groups, 2, bins) of genuine and impostor scores from 0 to 1, by the later record's subject.

    Every genuine pair is counted, and the impostor pairs within each block. `score_matrix` is
    given probes, and all of the block's templates up to and including those probes.
    """
    person = np.unique(dataset.person, return_inverse=True)[1]
    counts = np.zeros((min(GROUPS, person.max() + 1), 2, BINS), np.int64)
    for rows in _blocks(dataset, block_size):
        templates, eye = dataset.records.templates[rows], dataset.eye[rows]
        group = person[rows] % len(counts)
        for chunk in chunks(len(rows), CHUNK_ROWS):
            scores = score_matrix(templates[chunk], templates[: chunk.stop])
            bins = np.clip(scores * BINS, 0, BINS - 1).astype(np.int64)
            is_impostor = eye[chunk, None] != eye[: chunk.stop]
            is_earlier = np.arange(chunk.start, chunk.stop)[:, None] > np.arange(chunk.stop)
            cells = (2 * group[chunk, None] + is_impostor) * BINS + bins
            np.add.at(counts.reshape(-1), cells[is_earlier], 1)
    return counts


def _equal_error_rates(below: Array) -> Array:
    """From (resamples, 2, thresholds): the genuine and impostor pairs below each threshold, of
    which the first passes none and the last all. The rates are taken as linear in between."""
    rejected, accepted = 1 - below[:, 0] / below[:, 0, -1:], below[:, 1] / below[:, 1, -1:]
    return np.array(
        [
            np.interp(0, false - missed, false)
            for false, missed in zip(accepted, rejected, strict=True)
        ]
    )


def summarise(grouped: Array) -> dict[str, Any] | None:
    """From `_histograms`. None if there is no genuine pair, or no impostor pair."""
    counts = grouped.sum(axis=0)
    totals, centres = counts.sum(axis=1), (np.arange(BINS) + 0.5) / BINS
    if not totals.all():
        return None
    shares = counts / totals[:, None]
    means = shares @ centres
    deviations = np.sqrt((shares * (centres - means[:, None]) ** 2).sum(axis=1))

    below = np.pad(grouped[..., counts.any(axis=0)].cumsum(axis=-1), ((0, 0), (0, 0), (1, 0)))
    eer = float(_equal_error_rates(below.sum(axis=0, keepdims=True))[0])
    weights = resampled_weights(np.random.default_rng(0), len(grouped), RESAMPLES)
    weights = weights[(weights @ below[..., -1]).all(axis=1)]
    resampled = _equal_error_rates(np.tensordot(weights, below, axes=1))
    summary: dict[str, Any] = {
        "eer": eer,
        "eer_interval": percentile_interval(resampled, eer, int(totals.min())),
        "d_prime": float((means[1] - means[0]) / max(np.sqrt((deviations**2).mean()), 1e-9)),
    }
    for row, name in enumerate(("genuine", "impostor")):
        summary[name] = {
            "count": int(totals[row]),
            "mean": float(means[row]),
            "deviation": float(deviations[row]),
        }
    return summary


def _of_codes(dataset: LabelledSet, backend: Backend, scoring: Scoring) -> dict[str, Any]:
    grouped = _histograms(
        dataset, CODE_BLOCK, lambda probes, others: all_scores(backend, probes, others, scoring)
    )
    summary = summarise(grouped)
    if summary is None:
        raise InputError("There are too few usable templates: eyes need two or more each.")
    shown = grouped.sum(axis=0).reshape(2, SHOWN_BINS, -1).sum(axis=2)
    return summary | {"histograms": shown.tolist()}


def _of_filters(
    dataset: LabelledSet, backend: Backend, height: int, width: int
) -> dict[str, Any] | None:
    """Unshifted Bloom templates, by equation 4.2."""
    templates = dataset.records.templates
    options = {"height": height, "width": width, "leaves": 2}
    bloom = Bloom.configure(templates[:0], 1, backend, options)
    full = full_similarity(bloom.shape(templates.geometry))

    def dissimilarities(probes: Templates, others: Templates) -> Array:
        filters = bloom.filters(others, backend)
        scores: Array = 1 - similarities(backend, filters[-len(probes) :], filters[:, 0]) / full
        return scores

    summary = summarise(_histograms(dataset, BLOOM_BLOCK, dissimilarities))
    return summary and {"height": height, "width": width, **summary}


def measure(
    dataset: LabelledSet, backend: Backend, scoring: Scoring, with_bloom: bool
) -> dict[str, Any]:
    """Failures to enrol are left out."""
    heights = [height for height in HEIGHTS if with_bloom and height <= scoring.geometry.rows]
    codes = _of_codes(dataset, backend, scoring)
    filters = [_of_filters(dataset, backend, *shape) for shape in product(heights, WIDTHS)]
    return {"codes": codes, "bloom": [summary for summary in filters if summary]}
