"""The screen: stage one on bit-sliced tiles of sketches, stage two by population counts.

A tile has a plane for each bit of the narrow sketch, then a plane of zeros and one of ones. The
count for a probe's first query is the sum of the planes at its set bits. Neighbouring queries
differ in few bits, so each later count is the one before, plus the planes of the bits that come
on, less those of the bits that go off. Each plane that is added or taken away is a *term*.
"""

import numpy as np

from gpuiris.backends.cpu import slicing
from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.slicing import COUNT_PLANES, SHORT
from gpuiris.backends.cpu.vectors import BYTES, LANES, WORDS, helper, kernel
from gpuiris.core.templates import Array

SPARE_PLANES = 2


@kernel
def slice_sketches(sketches: Array, plane_offsets: Array, tiles: Array, squares: Array) -> None:
    """Fill `tiles` (tiles, planes, WORDS), which start as zeros."""
    for tile in range(len(tiles)):
        rows = sketches[tile * LANES : (tile + 1) * LANES]
        slicing.slice_tile(rows, plane_offsets, v.address(tiles[tile]), squares)
        tiles[tile, -1] = -1


@helper
def _list_planes(bits: int, word: int, terms: Array, index: int, stride: int) -> int:
    """Write the offsets of a word's set bits from `terms[index]` on; return the next index."""
    while bits:
        terms[index] = (64 * word + v.trailing_zeros(bits)) * BYTES
        bits &= bits - 1
        index += stride
    return index


@helper
def _list_terms(queries: Array, cuts: Array, terms: Array, starts: Array, limits: Array) -> None:
    """List the terms of int64 `queries` (probes, groups, words), one query after another.

    Query i has the terms from `starts[i]` up to `starts[i + 1]`, and passes the rows whose running
    count reaches `limits[i]`.
    """
    probes, groups, words = queries.shape
    zeros_plane, ones_plane = 64 * words * BYTES, (64 * words + 1) * BYTES
    start = 0
    for probe in range(probes):
        excess = 0
        for group in range(groups):
            added, removed, stride = start, start + 1, 2 if group else 1
            for word in range(words):
                now = queries[probe, group, word]
                before = queries[probe, group - 1, word] if group else 0
                added = _list_planes(now & ~before, word, terms, added, stride)
                removed = _list_planes(before & ~now, word, terms, removed, stride)
            # A plane is taken away by adding its complement, which adds one too many.
            excess += (removed - start) // 2
            stop = start + (max(added, removed - 1) - start + SHORT - 1) // SHORT * SHORT
            terms[added:stop:stride] = zeros_plane
            if group:
                terms[removed:stop:stride] = ones_plane
            query = probe * groups + group
            starts[query], starts[query + 1] = start, stop
            limits[query] = min(max(cuts[probe, group], 0), 64 * words + 1) + excess
            start = stop


@kernel
def screen_tiles(
    narrow_queries: Array,
    narrow_cuts: Array,
    wide_queries: Array,
    wide_cuts: Array,
    groups: Array,
    tiles: Array,
    wide_rows: Array,
    bias: Array,
    rows_met: Array,
) -> Array:
    """The probes and rows that pass both stages, as int32 (2, count) in order of probe.

    A probe meets the first `rows_met[probe]` rows.
    """
    (probes, group_count, words), size = narrow_queries.shape, wide_rows.shape[1]
    queries = probes * group_count
    # At worst, every bit comes on and is paired with a term that does nothing.
    terms = np.empty(queries * (128 * words + SHORT), np.uint32)
    starts, limits = np.empty((2, queries + 1), np.int64)
    _list_terms(narrow_queries, narrow_cuts, terms, starts, limits)
    # Two numbers, of which the first stays zero, and one plane. They start on a cache line.
    numbers = np.zeros((2 * COUNT_PLANES + 3, WORDS), np.int64)
    survivors = np.empty((queries * LANES, 2), np.int64)
    candidates = np.zeros((probes, len(tiles) * WORDS), np.int64)
    for tile in range(len(tiles)):
        zero = (v.address(numbers) + 63) & -64
        running, passed = zero + COUNT_PLANES * BYTES, zero + 2 * COUNT_PLANES * BYTES
        planes, listed = v.address(tiles) + tile * tiles.strides[0], 0
        for probe in range(probes):
            if rows_met[probe] <= tile * LANES:
                continue
            for query in range(probe * group_count, (probe + 1) * group_count):
                offsets = v.address(terms) + 4 * starts[query]
                length = starts[query + 1] - starts[query]
                if query == probe * group_count:
                    slicing.count_unsigned(planes, offsets, length, zero, running)
                else:
                    slicing.count(planes, offsets, length, running, running)
                lanes = slicing.reaches(running, limits[query])
                if not v.any_set(lanes):
                    continue
                v.store(passed, lanes)
                for word in range(WORDS):
                    bits = v.load_word(passed + 8 * word)
                    while bits:
                        row = tile * LANES + 64 * word + v.trailing_zeros(bits)
                        bits &= bits - 1
                        if row < rows_met[probe]:
                            survivors[listed, 0], survivors[listed, 1] = query, row
                            listed += 1
                            # The wide sketch arrives from memory while stage one goes on.
                            for line in range(0, size, 64):
                                v.prefetch(v.address(wide_rows) + row * size + line)
        for survivor in range(listed):
            probe, group = divmod(survivors[survivor, 0], group_count)
            row = survivors[survivor, 1]
            row_bits = v.address(wide_rows) + row * size
            for shift in range(groups[group], groups[group + 1]):
                query_bits = v.address(wide_queries) + (probe * wide_cuts.shape[1] + shift) * size
                sums = v.splat(0)
                for at in range(0, size, BYTES):
                    common = v.both(v.load(query_bits + at), v.load(row_bits + at))
                    sums = v.add(sums, v.count_ones(common))
                if v.total(sums) + bias[row] >= wide_cuts[probe, shift]:
                    candidates[probe, row >> 6] |= 1 << (row & 63)
                    break
    # Numba frees an array after its last use by name, and these two are used by their addresses.
    v.keep_alive(terms)
    v.keep_alive(numbers)
    return slicing.candidate_pairs(candidates)
