"""The cascade's screen: stage one on bit-sliced tiles, stage two by population counts."""

import numpy as np

from gpuiris.backends.cpu import slicing
from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.slicing import BLOCK, COUNT_PLANES
from gpuiris.backends.cpu.vectors import BYTES, LANES, WORDS, kernel
from gpuiris.backends.protocol import LEVELS, MAX_CHOSEN_BITS
from gpuiris.templates import Array, count_bits

TERM_BYTES = 1 << 18  # of patterns' terms that stay in the L2 cache while every tile passes
SIGN = (COUNT_PLANES - 1) * BYTES


def term_starts(codes: Array, chosen: Array) -> Array:
    """The block of terms that each pattern starts at, and the end of the last."""
    longer = np.maximum(count_bits(chosen & codes), count_bits(chosen & ~codes))
    return np.concatenate([[0], np.cumsum(-(-2 * longer // BLOCK))])


@kernel
def list_terms(codes: Array, chosen: Array, starts: Array, terms: Array) -> None:
    """Fill `terms` with each pattern's planes for `slicing.count`.

    A chosen zero differs where its plane is set, and a chosen one where it is not. The shorter
    of the two lists is filled with the planes that follow the grid's: all zeros, then all ones.
    """
    for pattern in range(len(codes)):
        for value in range(2):
            at = starts[pattern] * BLOCK + value
            for word in range(codes.shape[1]):
                bits = chosen[pattern, word] & (codes[pattern, word] ^ (value - 1))
                while bits:
                    terms[at] = (64 * word + v.trailing_zeros(bits)) * BYTES
                    bits &= bits - 1
                    at += 2
            while at < starts[pattern + 1] * BLOCK:
                terms[at] = (64 * codes.shape[1] + value) * BYTES
                at += 2


@kernel
def screen_run(
    terms: Array,
    starts: Array,
    own_codes: Array,
    second: Array,
    cuts: Array,
    second_cuts: Array,
    codes: Array,
    levels: Array,
    places: Array,
    planes: Array,
    numbers: Array,
    squares: Array,
) -> Array:
    """The patterns, rows and second counts that pass, as (count, 3).

    The rows come in order of level, so most tiles have one cut-off. Each tile takes a plane for
    each bit, two constant ones, and one that marks each level's lanes; all start as zeros.
    """
    size, tiles = codes.shape[1], (len(codes) + LANES - 1) // LANES
    tile_planes = 8 * size + 2 + LEVELS
    base, start = v.address(planes), v.address(numbers)
    counted = start + COUNT_PLANES * BYTES
    for tile in range(tiles):
        first = tile * tile_planes
        slicing.slice_tile(
            codes[tile * LANES : (tile + 1) * LANES], places, base + first * BYTES, squares
        )
        planes[first + 8 * size + 1] = -1
        for lane in range(min(LANES, len(codes) - tile * LANES)):
            planes[first + 8 * size + 2 + levels[tile * LANES + lane], lane >> 6] |= 1 << (
                lane & 63
            )
    group = max(1, TERM_BYTES * len(cuts) // max(1, 4 * BLOCK * (starts[-1] - starts[0])))
    marks = np.empty((min(group, len(cuts)), tiles * WORDS), np.int64)
    found, count = np.empty((1024, 3), np.int32), 0
    for first in range(0, len(cuts), group):
        last = min(first + group, len(cuts))
        for tile in range(tiles):
            own = base + tile * tile_planes * BYTES
            lowest, highest = levels[tile * LANES], levels[min(len(codes), (tile + 1) * LANES) - 1]
            present = v.splat(0)
            for level in range(lowest, highest + 1):
                present = v.either(present, v.load(own + (8 * size + 2 + level) * BYTES))
            for pattern in range(first, last):
                # The count starts so that its top bit is set once it passes the cut-off.
                slicing.fill(start, COUNT_PLANES, MAX_CHOSEN_BITS - cuts[pattern, lowest])
                for level in range(lowest + 1, highest + 1):
                    lanes = v.load(own + (8 * size + 2 + level) * BYTES)
                    value = MAX_CHOSEN_BITS - cuts[pattern, level]
                    for plane in range(COUNT_PLANES):
                        old = v.load(start + plane * BYTES)
                        change = v.both(lanes, v.differ(old, v.splat(-((value >> plane) & 1))))
                        v.store(start + plane * BYTES, v.differ(old, change))
                offsets = v.address(terms) + 4 * BLOCK * starts[pattern]
                slicing.count(own, offsets, starts[pattern + 1] - starts[pattern], start, counted)
                passed = v.differ(present, v.both(present, v.load(counted + SIGN)))
                v.store(v.address(marks) + ((pattern - first) * tiles + tile) * BYTES, passed)
        listed = slicing.marked_pairs(marks[: last - first])
        if count + listed.shape[1] > len(found):
            room = np.empty((count + listed.shape[1], 3), np.int32)
            found = np.concatenate((found[:count], room))
        for i in range(listed.shape[1]):
            pattern, row = first + listed[0, i], np.int64(listed[1, i])
            own, bits = v.address(own_codes) + pattern * size, v.address(second) + pattern * size
            theirs = v.address(codes) + row * size
            ahead = v.address(codes) + np.int64(listed[1, min(i + 6, listed.shape[1] - 1)]) * size
            sums = v.splat(0)
            for at in range(0, size, BYTES):
                v.prefetch(ahead + at)
                differing = v.differ(v.load(own + at), v.load(theirs + at))
                sums = v.add(sums, v.count_ones(v.both(differing, v.load(bits + at))))
            if v.total(sums) <= second_cuts[pattern, levels[row]]:
                found[count, 0], found[count, 1], found[count, 2] = pattern, row, v.total(sums)
                count += 1
    return found[:count]
