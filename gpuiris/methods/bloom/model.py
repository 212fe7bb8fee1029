"""The thesis's statistical model of a forest (section 4.3) and its comparison counts (5.1)."""

import math

import numpy as np

from gpuiris.core.templates import Array

MAX_THETA = 0.44  # fuller roots no longer tell a gallery's many trees apart
LEAVES = (2, 4, 8, 16, 32, 64)
BASELINE_SHIFTS = 17  # the thesis compares with an exhaustive search at shifts of up to 8


def duplicates(draws: float, values: int) -> float:
    """Equation 4.5: the expected repeats among uniform draws."""
    return float(draws - values * (1 - (1 - 1 / values) ** draws))


def filter_size(height: int, width: int, epsilon: float = 0) -> float:
    """Equation 4.6. `epsilon` is how many fewer bits real columns set than random ones."""
    return width - duplicates(width, 1 << height) - epsilon


def root_size(height: int, size: float, leaves: int) -> float:
    """Equation 4.8, for filters of `size` set bits."""
    return leaves * size - duplicates(leaves * size, 1 << height)


def theta(height: int, size: float, leaves: int) -> float:
    """Equation 4.11 as the tables give it: the share of an impostor's bits that a root holds."""
    return root_size(height, size, leaves) / (1 << height)


def overlap_distribution(height: int, width: int, size: float, leaves: int) -> Array:
    """Equation 4.10: the chance of each overlap from 0 to `width`, for rounded sizes."""
    from scipy.stats import hypergeom

    root = round(root_size(height, size, leaves))
    return np.asarray(hypergeom.pmf(np.arange(width + 1), 1 << height, round(size), root))


def hellinger(one: Array, other: Array) -> float:
    """Equations 4.12 and 4.13."""
    return math.sqrt(max(0.0, 1 - np.sqrt(one * other).sum()))


def most_leaves(height: int, size: float) -> int:
    """The largest tree whose root stays sparse enough."""
    return max((n for n in LEAVES if theta(height, size, n) <= MAX_THETA), default=LEAVES[0])


def comparisons(
    enrolled: int, trees: int, selected: int | None = None, first: bool = False
) -> float:
    """Equation 5.1; 5.2 with `first`; or 5.3 with `selected`; as the thesis's tables apply them.

    They count one level too few: a descent to one of 32 leaves takes 10 comparisons, not 8.
    """
    if 2 * trees >= enrolled:
        return enrolled
    descent = 2 * (math.log2(enrolled / trees) - 1)
    if trees == 1:
        return descent
    return trees * descent / (1 + first) if selected is None else trees + selected * descent


def workload_fraction(compared: float, filter_bits: int, enrolled: int, code_bits: int) -> float:
    """F: equation 3.1 for the forest, over the same for the thesis's baseline."""
    return compared * filter_bits / (enrolled * BASELINE_SHIFTS * code_bits)
