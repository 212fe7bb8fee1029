"""The cascade's screen: stage one on bit-sliced tiles, stage two by population counts.

Stage one takes the patterns in couples. Each couple has three lists of terms: the bits that both
compare with the same value, which are counted once; and what is left of each.
"""

import numpy as np

from gpuiris.backends.cpu import slicing
from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.slicing import COUNT_PLANES, SHORT
from gpuiris.backends.cpu.vectors import BYTES, LANES, WORDS, helper, kernel
from gpuiris.backends.protocol import LEVELS
from gpuiris.core.templates import Array

TERM_BYTES = 1 << 18  # of patterns' terms that stay in the L2 cache while every tile passes
NUMBER = COUNT_PLANES * BYTES


@helper
def _split(codes: Array, chosen: Array, couple: int, lists: Array) -> None:
    """Fill `lists` (3, 2, words) with each list's zeros and ones. A last odd pattern is doubled."""
    one, other = 2 * couple, min(2 * couple + 1, len(codes) - 1)
    for word in range(codes.shape[1]):
        a, b = codes[one, word], codes[other, word]
        shared = chosen[one, word] & chosen[other, word] & ~(a ^ b)
        only_a, only_b = chosen[one, word] ^ shared, chosen[other, word] ^ shared
        lists[0, 0, word], lists[0, 1, word] = shared & ~a, shared & a
        lists[1, 0, word], lists[1, 1, word] = only_a & ~a, only_a & a
        lists[2, 0, word], lists[2, 1, word] = only_b & ~b, only_b & b


@kernel
def count_terms(codes: Array, chosen: Array, lengths: Array) -> None:
    """Fill `lengths`, three for each couple."""
    lists = np.empty((3, 2, codes.shape[1]), np.int64)
    for couple in range(len(lengths) // 3):
        _split(codes, chosen, couple, lists)
        for kind in range(3):
            zeros = ones = 0
            for word in range(codes.shape[1]):
                zeros += v.word_ones(lists[kind, 0, word])
                ones += v.word_ones(lists[kind, 1, word])
            lengths[3 * couple + kind] = (2 * max(zeros, ones) + SHORT - 1) // SHORT * SHORT


@kernel
def list_terms(codes: Array, chosen: Array, starts: Array, terms: Array) -> None:
    """Fill `terms` with each list's planes for `slicing.count`.

    A chosen zero differs where its plane is set, and a chosen one where it is not. The fewer of
    the two are filled up with the planes that follow the grid's: all zeros, then all ones.
    """
    words = codes.shape[1]
    lists, planes = np.empty((3, 2, words), np.int64), np.empty((2, 64 * words + SHORT), np.int64)
    for couple in range(len(starts) // 3):
        _split(codes, chosen, couple, lists)
        for kind in range(3):
            first, stop = starts[3 * couple + kind], starts[3 * couple + kind + 1]
            for value in range(2):
                own = at = v.address(planes) + value * planes.strides[0]
                for word in range(words):
                    bits = lists[kind, value, word]
                    end = at + 8 * v.word_ones(bits)
                    # Six at a time, whether they are there or not, spares a mispredicted branch.
                    while True:
                        for _ in range(6):
                            v.store_word(at, 64 * word + v.trailing_zeros(bits))
                            bits, at = bits & bits - 1, at + 8
                        if not bits:
                            break
                    at = end
                for spare in range(at, own + 4 * (stop - first), 8):
                    v.store_word(spare, 64 * words + value)
            for term in range((stop - first) // 2):
                both = (planes[0, term] | planes[1, term] << 32) * BYTES
                v.store_word(v.address(terms) + 4 * first + 8 * term, both)


@helper
def _first_stage(
    tile: int,
    lanes: int,
    levels: range,
    terms: int,
    starts: Array,
    cuts: Array,
    numbers: int,
    marks: Array,
) -> None:
    """Write a vector at the start of each pattern's row of `marks`. `lanes` addresses a plane for
    each level, and `numbers` a zero and room for two more."""
    shared, counted = numbers + NUMBER, numbers + 2 * NUMBER
    for number in range(len(starts) - 1):
        kind, pattern = number % 3, number // 3 * 2 + number % 3 - 1
        offsets, length = terms + 4 * starts[number], starts[number + 1] - starts[number]
        start, out = (shared, counted) if kind else (numbers, shared)
        slicing.count(tile, offsets, length, start, out)
        if kind and pattern < len(cuts):
            passed = v.splat(0)
            for level in levels:
                own, above = (
                    v.load(lanes + level * BYTES),
                    slicing.exceeds(out, cuts[pattern, level]),
                )
                passed = v.either(passed, v.differ(own, v.both(own, above)))
            v.store(v.address(marks) + pattern * marks.strides[0], passed)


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
    base = v.address(planes)
    for tile in range(tiles):
        first = tile * tile_planes
        slicing.slice_tile(
            codes[tile * LANES : (tile + 1) * LANES], places, base + first * BYTES, squares
        )
        planes[first + 8 * size + 1] = -1
        for lane in range(min(LANES, len(codes) - tile * LANES)):
            level = levels[tile * LANES + lane]
            planes[first + 8 * size + 2 + level, lane >> 6] |= 1 << (lane & 63)
    couples = max(1, TERM_BYTES * (len(starts) // 3) // max(1, 4 * (starts[-1] - starts[0])))
    marks = np.empty((min(2 * couples, len(cuts)), tiles * WORDS), np.int64)
    found, count = np.empty((1024, 3), np.int32), 0
    for first in range(0, len(cuts), 2 * couples):
        last = min(first + 2 * couples, len(cuts))
        lists = starts[first // 2 * 3 : (last + 1) // 2 * 3 + 1]
        for tile in range(tiles):
            own = base + tile * tile_planes * BYTES
            held = range(levels[tile * LANES], levels[min(len(codes), (tile + 1) * LANES) - 1] + 1)
            _first_stage(
                own,
                own + (8 * size + 2) * BYTES,
                held,
                v.address(terms),
                lists,
                cuts[first:last],
                v.address(numbers),
                marks[:, tile * WORDS :],
            )
        listed = slicing.candidate_pairs(marks[: last - first])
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
