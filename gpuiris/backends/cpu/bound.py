"""The exact bound that rules out almost every pair of an exhaustive search.

Write a bit as +1, -1 or 0 where masked. At shift s, m(s) = n - 2d is the sum of a[c] * b[c + s]
over the probe a and the gallery template b, and

    m(s + 1) - m(s) = sum of (a[c - 1] - a[c]) * b[c + s],

which has a term only where the probe changes from one column to the next. Iris codes are smooth,
so one full sum and a short one for each further shift give every m(s) exactly. The largest,
with limits on n taken from the masks, bounds the pair's rank key.

The gallery tile is bit-sliced: for each position, a plane of valid zeros, then one of valid
ones. Each row repeats `max_shift` columns at either end, so a shift is an offset.
"""

from dataclasses import dataclass

import numpy as np

from gpuiris.backends.cpu import exact, slicing
from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.slicing import BLOCK, MAX_BLOCKS
from gpuiris.backends.cpu.vectors import BYTES, helper, kernel
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array

POSITION = 2 * BYTES
BAND_BYTES = 300_000  # the rows of a tile that are worked on at once, to stay in the L2 cache
GROUP = 8  # probes that share each band
NUMBER_PLANES = 24

# A probe's three lists of terms: its valid bits, its mask's edges, its code's flips (weight 2).
FULL, EDGES, FLIPS = 0, 1, 2


@dataclass(frozen=True)
class TileLayout:
    """Where a tile keeps each bit: `plane_offsets` has a byte offset for each bit of a packed code.

    A tile has `positions` pairs of planes, and `band_rows` of its rows fit in the L2 cache.
    """

    plane_offsets: Array
    positions: int
    band_rows: int

    @classmethod
    def of(cls, scoring: Scoring) -> "TileLayout":
        geometry = scoring.geometry
        width = geometry.columns + 2 * scoring.max_shift
        column = np.arange(8 * geometry.row_bytes) ^ 7
        position = np.arange(geometry.rows)[:, None] * width + scoring.max_shift + column
        spare = geometry.rows * width
        plane_offsets = np.where(column < geometry.columns, position, spare).ravel() * POSITION
        return cls(
            v.frozen(plane_offsets, np.int64), spare + 1, max(1, BAND_BYTES // (width * POSITION))
        )


@helper
def _term(zeros: int, sign: int) -> int:
    """Two uint32 offsets: ones less zeros for a positive sign, and the reverse for a negative."""
    return zeros * 0x100000001 + (BYTES << (sign >> 63 & 32))


@kernel
def list_terms(
    codes: Array,
    masks: Array,
    columns: int,
    shifts: Array,
    band_rows: int,
    terms: Array,
    ends: Array,
    steady_masks: Array,
    scratch: Array,
) -> None:
    """Fill, for each probe: `terms` (3, capacity), pairs of planes to add and to subtract;
    `ends` (3, bands + 1), the blocks of terms done after each band; and `steady_masks`, the bits
    that are valid at every shift.
    """
    rows, max_shift, stride = codes.shape[1], len(shifts) // 2, scratch.shape[2]
    value, change_columns = np.empty((2, 8 * codes.shape[2] + 1), np.int64)
    values, changed = v.address(value), v.address(change_columns)
    rotated = v.address(scratch)
    for probe in range(len(codes)):
        first = v.address(terms) + probe * terms.strides[0]
        full, edges, flips = first, first + terms.strides[1], first + 2 * terms.strides[1]
        for row in range(rows):
            for byte in range(codes.shape[2]):
                code, mask = np.int64(codes[probe, row, byte]), np.int64(masks[probe, row, byte])
                for bit in range(8):
                    one, valid = (code >> (7 - bit)) & 1, (mask >> (7 - bit)) & 1
                    value[8 * byte + bit + 1] = valid * (2 * one - 1)
            value[0], zeros = value[columns], row * (columns + 2 * max_shift) * POSITION
            # A branch here would mispredict. So every term is written, and the write position
            # advances only past those that are wanted.
            changes = 0
            for column in range(columns):
                here = v.load_word(values + 8 * column + 8)
                v.store_word(full, _term(zeros + column * POSITION, here))
                full += 8 * (here & 1)
                v.store_word(changed + 8 * changes, column)
                changes += here != v.load_word(values + 8 * column)
            for column in change_columns[:changes]:
                step = value[column] - value[column + 1]
                v.store_word(edges, _term(zeros + column * POSITION, step))
                v.store_word(flips, _term(zeros + column * POSITION, step))
                edges += 8 * (step & 1)
                flips += 8 * (~step & 1)
            for kind, end in enumerate((full, edges, flips)):
                used = (end - first - kind * terms.strides[1]) // 4
                ends[probe, kind, row // band_rows + 1] = used // BLOCK
                if row == rows - 1:
                    terms[probe, kind, used : used + BLOCK] = 0  # a plane minus itself
                    ends[probe, kind, -1] = (used + BLOCK - 1) // BLOCK
        exact.rotate(masks[probe], columns, shifts, rotated, 2 * stride, scratch[-1].reshape(-1))
        for at in range(0, steady_masks.shape[1], BYTES):
            steady = v.splat(-1)
            for index in range(len(shifts)):
                steady = v.both(steady, v.load(rotated + 2 * index * stride + at))
            v.store(v.address(steady_masks) + probe * steady_masks.shape[1] + at, steady)


@helper
def _finish_tile(tile: int, rows: int, columns: int, max_shift: int) -> None:
    """Convert code and mask planes into valid zeros and valid ones, and repeat the row ends."""
    for row in range(rows):
        first = tile + (row * (columns + 2 * max_shift) + max_shift) * POSITION
        end = first + columns * POSITION
        for at in range(first, end, POSITION):
            mask = v.load(at + BYTES)
            ones = v.both(v.load(at), mask)
            v.store(at, v.differ(ones, mask))
            v.store(at + BYTES, ones)
        v.copy(first - max_shift * POSITION, end - max_shift * POSITION, max_shift * POSITION)
        v.copy(end, first, max_shift * POSITION)


@helper
def _may_reach(m: int, least: int, most: int, normalised: bool, min_key: float) -> bool:
    """Whether the agreement m reaches `min_key` for any n from `least` to `most`."""
    agreement = m * abs(m) if normalised else m
    return agreement >= min_key * (max(least, abs(m), 1) if min_key >= 0 else most)


@kernel
def bound_tile(
    terms: Array,
    ends: Array,
    steady_masks: Array,
    probe_valid: Array,
    min_keys: Array,
    codes: Array,
    masks: Array,
    gallery_valid: Array,
    plane_offsets: Array,
    shape: tuple[int, int, int],
    normalised: bool,
    planes: Array,
    numbers: Array,
    squares: Array,
    candidates: Array,
    first_word: int,
) -> None:
    """Set candidates[probe][row] for each pair that may reach the probe's min key.

    `min_keys` are rank keys as plain fractions, rounded down. `numbers` is scratch for
    `GROUP * shifts + 3` numbers; the last one stays zero.
    """
    rows, columns, max_shift = shape
    bits, shifts, size = rows * columns, 2 * max_shift + 1, codes.shape[1]
    width = 1
    while 1 << width <= 2 * bits:
        width += 1
    number = NUMBER_PLANES * BYTES
    tile, sums = v.address(planes), v.address(numbers)
    counted = sums + GROUP * shifts * number
    largest, zero = counted + number, counted + 2 * number
    slicing.slice_tile(codes, plane_offsets, tile, squares)
    slicing.slice_tile(masks, plane_offsets, tile + BYTES, squares)
    _finish_tile(tile, rows, columns, max_shift)
    lanes = np.empty(64, np.int64)
    for first in range(0, len(terms), GROUP):
        group = range(first, min(first + GROUP, len(terms)))
        # Each complemented plane adds one too many; `bits` keeps the running sum positive.
        for probe in group:
            running = sums + (probe - first) * shifts * number
            slicing.fill(running, width, bits - BLOCK // 2 * ends[probe, FULL, -1])
            excess = BLOCK // 2 * (ends[probe, EDGES, -1] + 2 * ends[probe, FLIPS, -1])
            for step in range(1, shifts):
                slicing.fill(running + step * number, width, -excess)
        for band in range(ends.shape[2] - 1):
            for probe in group:
                for kind in range(3):
                    listed = v.address(terms) + (3 * probe + kind) * terms.strides[1]
                    weight, last = kind >> 1, ends[probe, kind, band + 1]
                    running = sums + ((probe - first) * shifts + (kind != FULL)) * number
                    for block in range(ends[probe, kind, band], last, MAX_BLOCKS):
                        length = BLOCK * min(MAX_BLOCKS, last - block)
                        offsets = listed + 4 * BLOCK * block
                        for step in range(1 if kind == FULL else shifts - 1):
                            slicing.count(tile + step * POSITION, offsets, length, zero, counted)
                            target = running + step * number + weight * BYTES
                            slicing.accumulate(target, counted, width - weight)
        for probe in group:
            running = sums + (probe - first) * shifts * number
            v.copy(largest, running, width * BYTES)
            for step in range(1, shifts):
                slicing.accumulate(running, running + step * number, width)
                slicing.keep_larger(largest, running, width)
            valid, min_key = probe_valid[probe], min_keys[probe]
            for word in range((len(codes) + 63) // 64):
                lanes[:] = -bits
                for plane in range(width):
                    value = v.load_word(largest + plane * BYTES + 8 * word)
                    for lane in range(64):
                        lanes[lane] += ((value >> lane) & 1) << plane
                row_valid, passed = gallery_valid[64 * word : 64 * word + 64], 0
                for lane in range(len(row_valid)):
                    least, most = valid + row_valid[lane] - bits, min(valid, row_valid[lane])
                    passed |= int(_may_reach(lanes[lane], least, most, normalised, min_key)) << lane
                unchecked = passed
                while unchecked:
                    # The masks' sizes alone allow two heavy masks to share nothing, which lets
                    # the pair pass. Count the bits that they really share, and test again.
                    lane = v.trailing_zeros(unchecked)
                    unchecked &= unchecked - 1
                    steady = v.address(steady_masks) + probe * steady_masks.shape[1]
                    mask, shared = v.address(masks) + (64 * word + lane) * size, v.splat(0)
                    for at in range(0, size - BYTES + 1, BYTES):
                        both = v.both(v.load(steady + at), v.load(mask + at))
                        shared = v.add(shared, v.count_ones(both))
                    if not _may_reach(lanes[lane], v.total(shared), valid, normalised, min_key):
                        passed ^= 1 << lane
                candidates[probe, first_word + word] = passed
