"""Makes sketches, a byte at a time.

A template is first unpacked to one uint16 for each bit, with the code in bit 0 and the mask in
bit 8. Eight of its rows, each at its own offset, then merge into a *comb*: one uint16 for each
column, whose low byte is a byte of the sketch and whose high byte is that byte's mask. At any
shift, a byte of the sketch is then a single load from a comb.
"""

from dataclasses import dataclass

import numpy as np

from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.vectors import frozen, helper, kernel
from gpuiris.backends.sketches import Sketches, SketchShape
from gpuiris.core.templates import Array, Templates

# Each byte's eight bits, most significant first, as the uint16 lanes of two words.
_SPREAD = frozen(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype("<u2").view("<i8")
)


@helper
def _unpack(codes: Array, masks: Array, columns: int, spread: Array, unpacked: Array) -> None:
    """Fill `unpacked` (rows, columns and more). Each row goes on with its own start."""
    for row in range(len(codes)):
        line = unpacked[row]
        target = v.address(line)
        for byte in range(codes.shape[1]):
            code, mask = codes[row, byte], masks[row, byte]
            v.store_word(target + 16 * byte, spread[code, 0] | spread[mask, 0] << 8)
            v.store_word(target + 16 * byte + 8, spread[code, 1] | spread[mask, 1] << 8)
        for column in range(len(line) - columns):
            line[columns + column] = line[column]


@kernel
def _sketch(
    codes: Array,
    masks: Array,
    columns: int,
    spread: Array,
    taps: Array,
    sources: Array,
    patterns: Array,
    lag: int,
    bits: Array,
    counts: Array,
    lagged: Array,
) -> None:
    """Fill `bits` (N, shifts, bytes), `counts` (2, N, shifts) and, if `lag` >= 0, `lagged` (N).

    `taps` (2, combs, 8) has the row and column offset of each bit of each comb. `sources`
    (shifts, sampled bytes) says where in the combs each byte of a sketch lies.
    """
    sampled = sources.shape[1]
    unpacked = np.empty((codes.shape[1], columns + max(lag, taps[1].max()) + 8), np.uint16)
    combs = np.empty(taps.shape[1] * columns, np.uint16)
    gathered, seen_bits = np.empty(sampled, np.uint16), np.empty(sampled, np.uint8)
    fill, inverted = patterns[0], patterns[1]
    for template in range(len(codes)):
        _unpack(codes[template], masks[template], columns, spread, unpacked)
        if lag >= 0:
            agreement = 0
            for row in range(len(unpacked)):
                here, there = unpacked[row, :columns], unpacked[row, lag:]
                for column in range(columns):
                    valid = (here[column] & there[column]) >> 8
                    agreement += valid - 2 * (valid & (here[column] ^ there[column]))
            lagged[template] = agreement
        combs[:] = 0
        for number in range(taps.shape[1]):
            comb = combs[number * columns : (number + 1) * columns]
            for tap in range(8):
                line = unpacked[taps[0, number, tap], taps[1, number, tap] :]
                weight = np.uint16(1 << tap)
                for column in range(columns):
                    comb[column] |= line[column] * weight
        for shift in range(len(sources)):
            source, sketch = sources[shift], bits[template, shift]
            for byte in range(sampled):
                gathered[byte] = combs[source[byte]]
            for byte in range(sampled):
                mask = gathered[byte] >> 8
                sketch[byte] = (gathered[byte] & mask | fill[byte] & ~mask) ^ inverted[byte]
                seen_bits[byte] = mask
            for byte in range(sampled, len(sketch)):
                sketch[byte] = inverted[byte]
            counts[0, template, shift] = _count_ones(v.address(sketch), sampled)
            counts[1, template, shift] = _count_ones(v.address(seen_bits), sampled)


@helper
def _count_ones(address: int, size: int) -> int:
    """In `size` bytes, a multiple of four."""
    ones = v.word_ones(v.load_word(address + size - 8) >> 32 & 0xFFFFFFFF) if size % 8 else 0
    for word in range(size // 8):
        ones += v.word_ones(v.load_word(address + 8 * word))
    return int(ones)


@dataclass(frozen=True)
class Sketcher:
    """The tables for one shape of sketch at given shifts."""

    shape: SketchShape
    taps: Array
    sources: Array
    patterns: Array

    @classmethod
    def of(cls, shape: SketchShape, shifts: Array, query: bool) -> "Sketcher":
        rows, columns = (axis.reshape(-1, 8) for axis in shape.positions)
        width, combs = shape.geometry.columns, min(shape.combs, len(rows))
        taps = np.array([rows, columns - columns[:, :1]])[:, :combs]
        sources = np.arange(len(rows)) % combs * width + (columns[:, 0] - shifts[:, None]) % width
        return cls(shape, frozen(taps), frozen(sources, np.uint32), frozen(shape.patterns(query)))

    def empty(self, count: int) -> Sketches:
        shifts = len(self.sources)
        bits = v.aligned((count, shifts, self.shape.bits // 8), np.uint8)
        return Sketches(bits, *np.empty((2, count, shifts), np.int32))

    def __call__(self, templates: Templates, lag: int = -1) -> tuple[Sketches, Array]:
        """The sketches; and, given a `lag`, each template's `lagged_agreement`."""
        bits = self.empty(len(templates)).bits
        counts, lagged = np.empty((2, *bits.shape[:2]), np.int32), np.empty(len(bits), np.int32)
        packed = frozen(templates.codes), frozen(templates.masks), templates.columns
        _sketch(*packed, _SPREAD, self.taps, self.sources, self.patterns, lag, bits, counts, lagged)
        return Sketches(bits, *counts), lagged
