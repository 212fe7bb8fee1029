"""How much a code repeats itself, which decides how often it matches by chance.

By Bartlett's formula, the variance of a code's impostor scores is proportional to the sum of its
squared autocorrelations. Blur, stripes and a flat region that the mask misses all raise that sum.
"""

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.gallery import Gallery

# The lags that are measured, and how many lags around it each one stands for.
COLUMN_LAGS = {1: 1.0, 2: 1.5, 4: 3.0, 8: 6.0, 16: 12.0, 32: 12.0}
ROW_LAGS = {1: 1.0, 2: 1.5, 4: 2.0}
TYPICAL_SAMPLE = 256


def _words(packed: Array) -> Array:
    """Each template as one string of bits, in words that start with their earliest column."""
    flat = packed.reshape(len(packed), -1)
    padded = np.pad(flat, ((0, 0), (0, -flat.shape[1] % 8))) if flat.shape[1] % 8 else flat
    return np.ascontiguousarray(padded).view(">u8").astype(np.uint64)


def _correlation(differing: Array, valid: Array) -> Array:
    correlation: Array = (valid - 2.0 * differing) / np.maximum(valid, 1)
    return correlation


def _redundancy(templates: Templates) -> Array:
    along, across = np.ones((2, len(templates)))
    codes, masks = _words(templates.codes), _words(templates.masks)
    for lag, weight in COLUMN_LAGS.items():
        valid = masks & (masks << lag)
        differing = (codes ^ (codes << lag)) & valid
        counts = (np.bitwise_count(bits).sum(axis=1, dtype=np.int32) for bits in (differing, valid))
        along += 2 * weight * _correlation(*counts) ** 2
    codes, masks = templates.codes, templates.masks
    for lag, weight in ROW_LAGS.items():
        if lag < templates.geometry.rows:
            valid = masks[:, lag:] & masks[:, :-lag]
            differing = (codes[:, lag:] ^ codes[:, :-lag]) & valid
            across += 2 * weight * _correlation(count_bits(differing), count_bits(valid)) ** 2
    product: Array = along * across
    return product


def redundancy(templates: Templates) -> Array:
    """For each template, about how many of its bits it takes to make one independent bit."""
    parts = chunks(len(templates), templates.geometry.chunk_rows)
    return np.concatenate([np.empty(0), *(_redundancy(templates[part]) for part in parts)])


def typical_redundancy(gallery: Gallery) -> float:
    def median() -> float:
        sample = gallery.sample(min(TYPICAL_SAMPLE, 8 * gallery.geometry.chunk_rows))
        return float(np.median(redundancy(sample))) if len(sample) else 1.0

    return gallery.derived("typical redundancy", median)
