"""The definitions, written as directly as possible, in exact arithmetic."""

from fractions import Fraction
from math import inf

import numpy as np


def shifts(max_shift):
    return [0, *(sign * step for step in range(1, max_shift + 1) for sign in (-1, 1))]


def closeness(differing, valid, bits, normalised):
    """A fraction that rises as the score falls: (1 - 2 * score), squared with its sign kept."""
    margin = 1 - 2 * Fraction(int(differing), int(valid))
    return margin * abs(margin) * (Fraction(int(valid), bits) if normalised else 1)


def is_match(differing, valid, bits, normalised, threshold):
    margin = 1 - 2 * Fraction(str(threshold))
    return closeness(differing, valid, bits, normalised) >= margin * abs(margin)


def compare(code, mask, other_code, other_mask, max_shift, normalised):
    """(differing, valid, shift) at the first best shift; None if the pair never overlaps."""
    tried = []
    for shift in shifts(max_shift):
        valid = np.roll(mask, shift, axis=-1) & other_mask
        if valid.any():
            differing = (np.roll(code, shift, axis=-1) != other_code) & valid
            tried.append((int(differing.sum()), int(valid.sum()), shift))
    return max(tried, key=lambda t: closeness(t[0], t[1], code.size, normalised), default=None)


def all_pairs(probes, gallery, max_shift, normalised):
    """{(probe, row): (differing, valid, shift)}, from two (codes, masks) of booleans."""
    results = {
        (p, g): compare(*probe, *other, max_shift, normalised)
        for p, probe in enumerate(zip(*probes, strict=True))
        for g, other in enumerate(zip(*gallery, strict=True))
    }
    return {pair: result for pair, result in results.items() if result}


def bloom_filters(code, mask, height, width, bands, extremes=False):
    """One set of column values for each block."""
    filters = []
    for top in bands:
        for first in range(0, code.shape[1], width):
            columns = range(first, min(first + width, code.shape[1]))
            values = {
                sum(int(code[top + digit, column]) << digit for digit in range(height))
                for column in columns
                if 2 * mask[top : top + height, column].sum() >= height
            }
            filters.append(values if extremes else values - {0, 2**height - 1})
    return filters


def similarity(one, other):
    """The thesis's 1 - DS (equations 4.2 and 4.3), summed over filters in fixed point."""
    pairs = zip(one, other, strict=True)
    return sum(
        int(np.float32(len(a & b) << 17) / np.float32(len(a) + len(b))) for a, b in pairs if a or b
    )


def union(nodes):
    return [set().union(*filters) for filters in zip(*nodes, strict=True)]


def descend(probe, leaves, previous, quick=False, ordered=False, enough=inf, leap=inf):
    """Algorithms 4.1 and 5.2 and the acceptances of section 5.3, in similarities.

    Returns the node reached, its similarity, the comparisons and the largest gain of a step.
    """
    node, comparisons, gain = 1, 0, 0
    while len(leaves) > 1 and gain < leap and (previous is None or previous < enough):
        halves = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
        left, right = (similarity(probe, union(half)) for half in halves)
        if quick and previous is not None:
            child = 0 if left >= previous else 1
            comparisons += 1 + child
        else:
            child = 1 if right > left else 0
            comparisons += 2
        node, leaves, current = 2 * node + child, halves[child], (left, right)[child]
        if previous is not None:
            gain = max(gain, current - previous)
            if ordered and current < previous:
                return [0, current, comparisons, gain]
        previous = current
    return [node, previous, comparisons, gain]
