"""How the bits of a template correlate with their neighbours."""

import numpy as np

from gpuiris.core.templates import Array, Templates

LAGS = ((0, 1), (0, 2), (0, 4), (0, 8), (1, 0), (2, 0))  # rows, columns


def signs(codes: Array, masks: Array) -> Array:
    """int8: +1 or -1 for a valid bit, and 0 for a masked one."""
    return np.asarray((2 * codes.view(np.int8) - 1) * masks.view(np.int8))


def correlation(first: Array, second: Array) -> float:
    """Of two equal arrays of `signs`, over the positions that are valid in both."""
    products = first * second
    valid = int(np.count_nonzero(products))
    return (2 * int(np.count_nonzero(products > 0)) - valid) / max(valid, 1)


def correlations(templates: Templates) -> Array:
    """The correlation of valid bits at each of `LAGS`."""
    bits = signs(*templates.unpack())
    return np.array([correlation(bits, np.roll(bits, lag, (1, 2))) for lag in LAGS])
