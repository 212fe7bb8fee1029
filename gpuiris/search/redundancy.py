"""How much a code repeats itself, which decides how often it matches by chance.

By Bartlett's formula, the variance of a code's impostor scores is proportional to the sum of its
squared autocorrelations. Blur, stripes and a flat region that the mask misses all raise that sum.
"""

from collections.abc import Collection, Iterable

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.gallery import Gallery

# The lags that are measured, and how many lags around it each one stands for.
COLUMN_LAGS = {1: 1.0, 2: 1.5, 4: 3.0, 8: 6.0, 16: 12.0, 32: 12.0}
ROW_LAGS = {1: 1.0, 2: 1.5, 4: 2.0}
LAG_COUNT = len(COLUMN_LAGS) + len(ROW_LAGS)
TYPICAL_SAMPLE = 256


def _words(packed: Array) -> Array:
    """Each template as one string of bits, in words that start with their earliest column."""
    flat = packed.reshape(len(packed), -1)
    padded = np.pad(flat, ((0, 0), (0, -flat.shape[1] % 8))) if flat.shape[1] % 8 else flat
    return np.ascontiguousarray(padded).view(">u8").astype(np.uint64)


def _correlation(differing: Array, valid: Array) -> Array:
    """Of each template, from the packed bits that differ and those that are valid in both."""
    valid_bits = count_bits(valid.view(np.uint8))
    differing_bits = count_bits((differing & valid).view(np.uint8))
    correlation: Array = (valid_bits - 2.0 * differing_bits) / np.maximum(valid_bits, 1)
    return correlation


def _along_rows(templates: Templates, lags: Iterable[int]) -> Array:
    """(templates, lags): the correlation of valid bits that are so many columns apart."""
    codes, masks = _words(templates.codes), _words(templates.masks)
    by_lag = [_correlation(codes ^ (codes << lag), masks & (masks << lag)) for lag in lags]
    return np.stack(by_lag, axis=1)


def _across_rows(templates: Templates, lags: Iterable[int]) -> Array:
    """As `_along_rows`, for bits that are so many rows apart. Zero if there are too few rows."""
    codes, masks = templates.codes, templates.masks
    by_lag = [
        _correlation(codes[:, lag:] ^ codes[:, :-lag], masks[:, lag:] & masks[:, :-lag])
        for lag in lags
    ]
    return np.stack(by_lag, axis=1)


def correlations_of(
    templates: Templates,
    column_lags: Collection[int] = COLUMN_LAGS,
    row_lags: Collection[int] = ROW_LAGS,
) -> Array:
    """(templates, lags): those along the rows, and then those across them."""
    return np.hstack([_along_rows(templates, column_lags), _across_rows(templates, row_lags)])


def redundancy_from(correlations: Array) -> Array:
    """From what `correlations_of` gives for its usual lags."""
    along, across = correlations[:, : len(COLUMN_LAGS)], correlations[:, len(COLUMN_LAGS) :]
    along_factor = 1 + 2 * along**2 @ list(COLUMN_LAGS.values())
    product: Array = along_factor * (1 + 2 * across**2 @ list(ROW_LAGS.values()))
    return product


def redundancy(templates: Templates) -> Array:
    """For each template, about how many of its bits it takes to make one independent bit."""
    parts = chunks(len(templates), templates.geometry.chunk_rows)
    values = (redundancy_from(correlations_of(templates[part])) for part in parts)
    return np.concatenate([np.empty(0), *values])


def typical_sample(gallery: Gallery) -> Templates:
    return gallery.sample(min(TYPICAL_SAMPLE, 8 * gallery.geometry.chunk_rows))


def typical_correlations(gallery: Gallery) -> Array:
    def measure() -> Array:
        sample = typical_sample(gallery)
        return correlations_of(sample) if len(sample) else np.empty((0, LAG_COUNT))

    return gallery.derived("typical correlations", measure)


def typical_redundancy(gallery: Gallery) -> float:
    def median() -> float:
        values = redundancy_from(typical_correlations(gallery))
        return float(np.median(values)) if len(values) else 1.0

    return gallery.derived("typical redundancy", median)
