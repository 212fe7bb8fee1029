"""One-to-one comparisons. Scores go into histograms, so memory does not grow with their number."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.evaluation.dataset import Dataset
from gpuiris.evaluation.forest import full_similarity
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.bloom.filters import similarities
from gpuiris.search.recall import wilson_interval

UNRELATED_SCORE = 0.5  # stands in for a pair whose masks do not overlap
BINS, SHOWN_BINS = 4000, 200
CODE_BLOCK, BLOOM_BLOCK = 4096, 256  # templates that are all compared with each other
HEIGHTS, WIDTHS = (5, 8, 10, 12), (16, 32, 64)


def _blocks(eye: Array, size: int) -> list[Array]:
    """Rows in blocks of about `size`, each with all the rows of its eyes."""
    order = np.argsort(eye, kind="stable")
    block = np.searchsorted(eye[order], eye[order]) // size
    return np.split(order, np.flatnonzero(np.diff(block)) + 1)


def summarise(counts: Array) -> dict[str, Any]:
    """From histograms (2, bins) over 0 to 1 of genuine and impostor scores."""
    totals, centres = counts.sum(axis=1), (np.arange(counts.shape[1]) + 0.5) / counts.shape[1]
    shares = counts / totals[:, None]
    means = shares @ centres
    deviations = np.sqrt((shares * (centres - means[:, None]) ** 2).sum(axis=1))
    rejected, accepted = 1 - np.r_[0, shares[0].cumsum()], np.r_[0, shares[1].cumsum()]
    eer = max(0.0, float(np.interp(0, accepted - rejected, accepted)))
    return {
        "eer": eer,
        "eer_interval": wilson_interval(round(eer * totals.min()), int(totals.min())),
        "d_prime": float((means[1] - means[0]) / max(np.sqrt((deviations**2).mean()), 1e-9)),
        **{
            name: {"count": int(total), "mean": float(mean), "deviation": float(deviation)}
            for name, total, mean, deviation in zip(
                ("genuine", "impostor"), totals, means, deviations, strict=True
            )
        },
    }


def _histograms(
    dataset: Dataset, size: int, score: Callable[[Templates, Templates], Array]
) -> Array:
    """`score` gives a matrix. Every genuine pair is counted, and the impostors within a block."""
    counts = np.zeros((2, BINS), np.int64)
    for rows in _blocks(dataset.eye, size):
        templates, eye = dataset.records.templates[rows], dataset.eye[rows]
        for chunk in chunks(len(rows), BLOOM_BLOCK + 64):
            scores = score(templates[chunk], templates[: chunk.stop])
            probe, other = np.nonzero(
                np.arange(chunk.start, chunk.stop)[:, None] > np.arange(chunk.stop)
            )
            bins = np.clip(scores[probe, other] * BINS, 0, BINS - 1).astype(np.int64)
            impostor = eye[chunk][probe] != eye[other]
            counts += np.bincount(impostor * BINS + bins, minlength=2 * BINS).reshape(2, BINS)
    return counts


def all_scores(backend: Backend, probes: Templates, gallery: Templates, scoring: Scoring) -> Array:
    """The exact scores, as a (probes, gallery) matrix."""
    hits = backend.scan(
        probes, gallery, slice(0, len(gallery)), scoring, np.full(len(probes), NO_MIN_KEY)
    )
    scores = np.full((len(probes), len(gallery)), UNRELATED_SCORE)
    scores[hits.probe, hits.gallery] = scoring.score(hits.differing, hits.valid)
    return scores


def of_codes(dataset: Dataset, backend: Backend, scoring: Scoring) -> dict[str, Any]:
    counts = _histograms(dataset, CODE_BLOCK, lambda a, b: all_scores(backend, a, b, scoring))
    return summarise(counts) | {
        "histograms": counts.reshape(2, SHOWN_BINS, -1).sum(axis=2).tolist()
    }


def of_filters(dataset: Dataset, backend: Backend, height: int, width: int) -> dict[str, Any]:
    """Unshifted Bloom templates, by equation 4.2."""
    templates = dataset.records.templates
    method = Bloom.configure(
        templates[:0], 1, backend, {"height": height, "width": width, "leaves": 2}
    )
    full = full_similarity(method.shape(templates.geometry))

    def score(probes: Templates, others: Templates) -> Array:
        nodes = method.filters(others, backend)[:, 0]
        scores: Array = 1 - similarities(backend, method.filters(probes, backend), nodes) / full
        return scores

    return {"height": height, "width": width, **summarise(_histograms(dataset, BLOOM_BLOCK, score))}


def measure(
    dataset: Dataset, backend: Backend, scoring: Scoring, with_bloom: bool
) -> dict[str, Any]:
    heights = [height for height in HEIGHTS if with_bloom and height <= scoring.geometry.rows]
    return {
        "codes": of_codes(dataset, backend, scoring),
        "bloom": [
            of_filters(dataset, backend, height, width) for height in heights for width in WIDTHS
        ],
    }
