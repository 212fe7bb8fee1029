"""Bit-sliced arithmetic.

A *plane* is a vector that holds one bit of each of `LANES` templates. A *number* is a run of
planes, least significant first, so one logic instruction advances a sum for all templates.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.vectors import (
    BYTES,
    I64,
    LANES,
    REGISTER,
    WORDS,
    helper,
    kernel,
    primitive,
)
from gpuiris.core.templates import Array

BLOCK, SHORT = 64, 16  # planes that one pass of the adder tree takes, and a pass at the end
COUNT_PLANES = 13
MAX_BLOCKS = (1 << COUNT_PLANES) // BLOCK - 1


def _full_add(builder: Any, a: Any, b: Any, c: Any, invert: bool = False) -> tuple[Any, Any]:
    """The sum and carry of three planes; with `invert`, of `a`, `b` and the complement of `c`."""
    if WORDS == 8:
        # Left to itself LLVM shares b ^ c between the results, which doubles the instructions.
        low = v.emit_logic(builder, 0x69 if invert else 0x96, a, b, c)
        return low, v.emit_logic(builder, 0x71 if invert else 0xD4, b, c, low)
    c = builder.not_(c) if invert else c
    odd = builder.xor(b, c)
    return builder.xor(odd, a), builder.or_(builder.and_(b, c), builder.and_(odd, a))


def _add_block(
    builder: Any, base: Any, offsets: Any, size: int, slots: list[Any], signed: bool
) -> None:
    """Add `size` planes, a power of two, to the number in `slots`."""
    sums = [builder.load(slot) for slot in slots]

    def two_planes(term: int) -> list[Any]:
        pair = v.emit_load(builder, builder.add(offsets, I64(4 * term)), I64)
        halves = builder.and_(pair, I64(0xFFFFFFFF)), builder.lshr(pair, I64(32))
        return [v.emit_load(builder, builder.add(base, offset)) for offset in halves]

    def carry_of(first: int, level: int) -> Any:
        """Add 2^level planes; return the carry of that weight."""
        if level == 2:
            # Three planes meet before the running sum does, which halves its chain of latency.
            a, b, c, d = *two_planes(first), *two_planes(first + 2)
            low, one = _full_add(builder, a, c, b, invert=signed)
            sums[0], other = _full_add(builder, low, sums[0], d, invert=signed)
        else:
            one, other = (carry_of(first + (half << level - 1), level - 1) for half in (0, 1))
        sums[level - 1], carry = _full_add(builder, sums[level - 1], one, other)
        return carry

    depth = size.bit_length() - 1
    carry = carry_of(0, depth)
    for level in range(depth, COUNT_PLANES):
        sums[level], carry = builder.xor(sums[level], carry), builder.and_(sums[level], carry)
    for slot, value in zip(slots, sums, strict=True):
        builder.store(value, slot)


def _emit_count(
    builder: Any, base: Any, offsets: Any, terms: Any, start: Any, out: Any, signed: bool
) -> None:
    plane_starts = [I64(plane * BYTES) for plane in range(COUNT_PLANES)]
    slots = [cgutils.alloca_once(builder, REGISTER) for _ in plane_starts]
    for slot, offset in zip(slots, plane_starts, strict=True):
        builder.store(v.emit_load(builder, builder.add(start, offset)), slot)
    whole = builder.and_(terms, I64(-BLOCK))
    for first, stop, size in ((I64(0), whole, BLOCK), (whole, terms, SHORT)):
        with cgutils.for_range_slice(builder, first, stop, I64(size)) as (term, _):
            _add_block(
                builder, base, builder.add(offsets, builder.mul(term, I64(4))), size, slots, signed
            )
    for slot, offset in zip(slots, plane_starts, strict=True):
        v.emit_store(builder, builder.add(out, offset), builder.load(slot))


@primitive(types.none, v.word, v.word, v.word, v.word, v.word)
def count(builder: Any, *arguments: Any) -> None:
    """count(base, offsets, terms, start, out): store at `out` the number at `start` plus a signed
    sum of planes, modulo 2^COUNT_PLANES.

    `offsets` addresses uint32 byte offsets from `base`: `terms` of them, a multiple of `SHORT`.
    Terms 0, 2, 4, ... add their plane, and terms 1, 3, 5, ... add its complement.
    """
    _emit_count(builder, *arguments, signed=True)  # type: ignore[misc]


@primitive(types.none, v.word, v.word, v.word, v.word, v.word)
def count_unsigned(builder: Any, *arguments: Any) -> None:
    """As `count`, but every term adds its plane."""
    _emit_count(builder, *arguments, signed=False)  # type: ignore[misc]


@helper
def reaches(number: int, limit: int) -> v.Vector:
    """The lanes in which a count is at least `limit`.

    Both are taken modulo 2^COUNT_PLANES, and must truly differ by less than half of that.
    """
    carry, addend = v.splat(0), -limit
    for plane in range(COUNT_PLANES - 1):
        bit, added = v.load(number + plane * BYTES), v.splat(-(addend >> plane & 1))
        carry = v.either(v.both(bit, added), v.both(carry, v.either(bit, added)))
    sign = v.differ(v.load(number + (COUNT_PLANES - 1) * BYTES), carry)
    return v.differ(sign, v.splat((addend >> COUNT_PLANES - 1 & 1) - 1))


@helper
def fill(number: int, planes: int, value: int) -> None:
    """Set every lane to `value`, modulo 2^planes."""
    for plane in range(planes):
        v.store(number + plane * BYTES, v.splat(-((value >> plane) & 1)))


@helper
def accumulate(number: int, addend: int, planes: int) -> None:
    """number += addend, modulo 2^planes."""
    carry = v.splat(0)
    for offset in range(0, planes * BYTES, BYTES):
        a, b = v.load(number + offset), v.load(addend + offset)
        odd = v.differ(a, b)
        v.store(number + offset, v.differ(odd, carry))
        carry = v.either(v.both(a, b), v.both(odd, carry))


@helper
def keep_larger(number: int, other: int, planes: int) -> None:
    """number = max(number, other), lane by lane."""
    larger = v.splat(0)
    for offset in range(0, planes * BYTES, BYTES):
        b = v.load(other + offset)
        decides = v.differ(v.load(number + offset), b)
        larger = v.differ(larger, v.both(decides, v.differ(larger, b)))
    for offset in range(0, planes * BYTES, BYTES):
        a = v.load(number + offset)
        v.store(number + offset, v.differ(a, v.both(larger, v.differ(a, v.load(other + offset)))))


@helper
def _transpose(square: int) -> None:
    """Transpose `WORDS` bit matrices of 64 x 64, one in each word of 64 vectors."""
    width, pattern = 32, 0xFFFFFFFF
    while width:
        distance, keep = v.splat(width), v.splat(pattern)
        for first in range(0, 64, 2 * width):
            for low in range(square + first * BYTES, square + (first + width) * BYTES, BYTES):
                a, b = v.load(low), v.load(low + width * BYTES)
                moved = v.both(v.differ(v.shift_right(a, distance), b), keep)
                v.store(low, v.differ(a, v.shift_left(moved, distance)))
                v.store(low + width * BYTES, v.differ(b, moved))
        width >>= 1
        pattern ^= pattern << width


@helper
def slice_tile(rows: Array, plane_offsets: Array, planes: int, squares: Array) -> None:
    """Transpose up to `LANES` byte rows into planes; lanes without a row become zero.

    Bit i of byte j goes to the byte offset `plane_offsets[8 * j + i]` from `planes`.
    `squares` is scratch, int64 (8, 65, WORDS); the 65th vector keeps the squares out of one
    cache set.
    """
    row_bytes = rows.shape[1]
    for line in range(0, row_bytes, 64):
        size = min(64, row_bytes - line)
        if len(rows) < LANES or size < 64:
            squares[:] = 0
        for lane in range(len(rows)):
            source = v.address(rows) + lane * row_bytes + line
            for word in range(size // 8):
                squares[word, lane & 63, lane >> 6] = v.load_word(source + 8 * word)
            for byte in range(size // 8 * 8, size):
                value = np.int64(rows[lane, line + byte])
                squares[byte >> 3, lane & 63, lane >> 6] |= value << 8 * (byte & 7)
        for word in range((size + 7) // 8):
            square = v.address(squares) + word * 65 * BYTES
            _transpose(square)
            for bit in range(min(64, 8 * (size - 8 * word))):
                v.store(
                    planes + plane_offsets[8 * line + 64 * word + bit], v.load(square + bit * BYTES)
                )


@kernel
def candidate_pairs(candidates: Array) -> Array:
    """The row and the bit number of each set bit of an int64 matrix, as int32 (2, count)."""
    found = 0
    for row in range(candidates.shape[0]):
        for word in range(candidates.shape[1]):
            found += v.word_ones(candidates[row, word])
    pairs = np.empty((2, found), np.int32)
    found = 0
    for row in range(candidates.shape[0]):
        for word in range(candidates.shape[1]):
            bits = candidates[row, word]
            while bits:
                pairs[0, found], pairs[1, found] = row, 64 * word + v.trailing_zeros(bits)
                bits &= bits - 1
                found += 1
    return pairs


def new_squares() -> Array:
    return v.aligned((8, 65, WORDS), np.int64)


def new_planes(count: int) -> Array:
    return v.aligned((count, WORDS), np.int64)
