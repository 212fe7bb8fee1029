"""Makes spectra, and ranks them for a round of the sieve. The rule is in `backends/spectra.py`.

Ranking gives each version a *line* of eight words, which is one cache line: its signs, and in the
last word its `RANKS` strongest directions of the second list, the strongest lowest. Each even
word of signs is stored as the XOR of itself and all those before it, for `buckets._differing`.
"""

from functools import lru_cache

import numpy as np

from gpuiris.backends.cpu import shorts as s
from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.shorts import SHORTS
from gpuiris.backends.cpu.vectors import BYTES, Vector, frozen, helper, kernel
from gpuiris.backends.spectra import (
    COMPONENTS,
    DIMENSIONS,
    DIRECTION_BITS,
    LENGTH,
    MAGNITUDE_SHIFT,
    MAX_MAGNITUDE,
    PEAK_LIMIT,
    RANKS,
    SIGN_BITS,
    TURN_SHIFT,
    Basis,
)
from gpuiris.core.templates import Array, Templates

LINE_BYTES = 64
SIGN_WORDS = SIGN_BITS // 64
DIRECTION_MASK = (1 << DIRECTION_BITS) - 1
TOGETHER = 64  # templates whose rows are mixed at once
SHORT_SUM_BYTES = 128  # of a row, whose waves add up within int16

assert SIGN_BITS == 8 * (LINE_BYTES - 8) and RANKS == 7 and DIMENSIONS == 8**3


@lru_cache(maxsize=2)
def _nibble_sums(basis: Basis) -> Array:
    """int16 (nibbles of a row, 16, values): the sum of the waves at each pattern of four bits."""
    geometry, waves = basis.geometry, basis.waves.reshape(basis.geometry.columns, -1)
    spare = (0, 8 * geometry.row_bytes - geometry.columns), (0, -waves.shape[1] % SHORTS)
    padded = np.pad(waves, spare).astype(np.int16)
    patterns = np.unpackbits(np.arange(16, dtype=np.uint8)[:, None], axis=1)[:, 4:].astype(np.int16)
    sums = v.aligned((len(padded) // 4, 16, padded.shape[1]), np.int16)
    return np.matmul(patterns, padded.reshape(len(sums), 4, -1), out=sums)


@helper
def _add_waves(code: Array, mask: Array, first: int, table: Array, sums: Array) -> None:
    """Fill `sums` from the bytes of one row, starting at byte `first`."""
    nibble_stride, stride = table.strides[0], table.strides[1]
    for at in range(0, stride, BYTES):
        total = v.splat(0)
        for byte in range(first, min(first + SHORT_SUM_BYTES, len(code))):
            ones = np.int64(code[byte] & mask[byte])
            zeros = ones ^ mask[byte]
            high = v.address(table) + 2 * byte * nibble_stride + at
            low = high + nibble_stride
            plus = s.add(v.load(high + (ones >> 4) * stride), v.load(low + (ones & 15) * stride))
            minus = s.add(v.load(high + (zeros >> 4) * stride), v.load(low + (zeros & 15) * stride))
            total = s.add(total, s.subtract(plus, minus))
        v.store(v.address(sums) + at, total)


@helper
def _limit_peaks(values: Array, magnitudes: Array) -> None:
    """In one spectrum. `magnitudes` is scratch."""
    total = 0
    for k in range(COMPONENTS):
        power = np.int64(values[2 * k]) ** 2 + np.int64(values[2 * k + 1]) ** 2
        magnitudes[k] = np.sqrt(np.float64(power))
        total += magnitudes[k]
    limit = PEAK_LIMIT * total // COMPONENTS
    for k in range(COMPONENTS):
        if magnitudes[k] > limit:
            for index in (2 * k, 2 * k + 1):
                values[index] = np.rint(values[index] * (limit / magnitudes[k]))


@kernel
def _spectra(
    codes: Array, masks: Array, table: Array, wave_of: Array, mixes: Array, out: Array
) -> None:
    rows, width = codes.shape[1], 2 * (wave_of.max() + 1)
    short_sums = np.empty(table.shape[2], np.int16)
    sums = np.empty((width, TOGETHER), np.int32)
    values = np.empty((DIMENSIONS, TOGETHER), np.int32)
    magnitudes = np.empty(COMPONENTS, np.int64)
    for start in range(0, len(codes), TOGETHER):
        count = min(TOGETHER, len(codes) - start)
        values[:] = 0
        for row in range(rows):
            sums[:] = 0
            for member in range(count):
                code, mask = codes[start + member, row], masks[start + member, row]
                for first in range(0, len(code), SHORT_SUM_BYTES):
                    _add_waves(code, mask, first, table, short_sums)
                    for index in range(width):
                        sums[index, member] += short_sums[index]
            for k in range(COMPONENTS):
                a, b = np.int32(mixes[k, row, 0]), np.int32(mixes[k, row, 1])
                re, im = sums[2 * wave_of[k]], sums[2 * wave_of[k] + 1]
                real, imaginary = values[2 * k], values[2 * k + 1]
                for member in range(TOGETHER):
                    real[member] += re[member] * a - im[member] * b
                    imaginary[member] += re[member] * b + im[member] * a
        for member in range(count):
            _limit_peaks(values[:, member], magnitudes)
            squares = np.int64(0)
            for index in range(DIMENSIONS):
                squares += np.int64(values[index, member]) ** 2
            scale = LENGTH / np.sqrt(np.float64(squares if squares else 1))
            for index in range(DIMENSIONS):
                scaled = np.rint(values[index, member] * scale)
                out[start + member, index] = np.int8(min(127.0, max(-127.0, scaled)))


def fill_spectra(templates: Templates, basis: Basis, out: Array) -> None:
    tables = map(frozen, (_nibble_sums(basis), basis.wave_of, basis.mixes))
    _spectra(frozen(templates.codes), frozen(templates.masks), *tables, out)


@helper
def parts(components: Vector) -> tuple[Vector, Vector]:
    """The real and imaginary parts of components, each of which fills one lane."""
    eight = s.splat(8)
    return s.shift_signed(s.shift_left(components, eight), eight), s.shift_signed(components, eight)


@helper
def _butterfly(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    return s.add(a, b), s.subtract(a, b)


@helper
def _hadamard(values: int, step: int) -> None:
    """Three of the transform's nine levels, on registers that lie `step` apart."""
    gap = step * BYTES
    for group in range(DIMENSIONS // 8):
        at = values + (8 * (group & -step) + (group & step - 1)) * BYTES
        a, b = _butterfly(v.load(at), v.load(at + gap))
        c, d = _butterfly(v.load(at + 2 * gap), v.load(at + 3 * gap))
        e, f = _butterfly(v.load(at + 4 * gap), v.load(at + 5 * gap))
        g, h = _butterfly(v.load(at + 6 * gap), v.load(at + 7 * gap))
        (a, c), (b, d) = _butterfly(a, c), _butterfly(b, d)
        (e, g), (f, h) = _butterfly(e, g), _butterfly(f, h)
        _store_butterfly(at, 4 * gap, a, e)
        _store_butterfly(at + gap, 4 * gap, b, f)
        _store_butterfly(at + 2 * gap, 4 * gap, c, g)
        _store_butterfly(at + 3 * gap, 4 * gap, d, h)


@helper
def _store_butterfly(at: int, gap: int, a: Vector, b: Vector) -> None:
    v.store(at, s.add(a, b))
    v.store(at + gap, s.subtract(a, b))


@helper
def _sorted(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    return s.larger(a, b), s.smaller(a, b)


@helper
def _strongest(values: int, size: int, out: int) -> None:
    """Write the `RANKS` largest keys of a list: each a magnitude, and below it the direction."""
    a = b = c = d = e = f = g = v.splat(0)
    for coordinate in range(size):
        value = v.load(values + coordinate * BYTES)
        magnitude = s.larger_signed(value, s.subtract(v.splat(0), value))
        coarse = s.shift_right(magnitude, s.splat(MAGNITUDE_SHIFT))
        key = s.shift_left(s.smaller(coarse, s.splat(MAX_MAGNITUDE)), s.splat(DIRECTION_BITS))
        key = v.either(key, v.either(s.splat(2 * coordinate), s.shift_right(value, s.splat(15))))
        a, key = _sorted(a, key)
        b, key = _sorted(b, key)
        c, key = _sorted(c, key)
        d, key = _sorted(d, key)
        e, key = _sorted(e, key)
        f, key = _sorted(f, key)
        g = s.larger(g, key)
    v.store(out, a)
    v.store(out + BYTES, b)
    v.store(out + 2 * BYTES, c)
    v.store(out + 3 * BYTES, d)
    v.store(out + 4 * BYTES, e)
    v.store(out + 5 * BYTES, f)
    v.store(out + 6 * BYTES, g)


@helper
def _turn(components: int, weights: Array, order: Array, values: int) -> None:
    half, shift = s.splat(1 << TURN_SHIFT - 1), s.splat(TURN_SHIFT)
    for k in range(COMPONENTS):
        re, im = parts(v.load(components + k * BYTES))
        for index in (2 * k, 2 * k + 1):
            a, b = s.splat(weights[index, 0]), s.splat(weights[index, 1])
            value = s.add(s.add(s.multiply(re, a), s.multiply(im, b)), half)
            v.store(values + order[index] * BYTES, s.shift_signed(value, shift))


@helper
def _pack_line(values: int, keys: int, out: int) -> None:
    """Write a line as 32 registers, each with 16 of its bits for every lane's version."""
    for part in range(SIGN_BITS // 16):
        bits = v.splat(0)
        for bit in range(16):
            sign = v.both(v.load(values + (16 * part + bit) * BYTES), s.splat(0x8000))
            bits = v.either(s.shift_right(bits, s.splat(1)), sign)
        v.store(out + part * BYTES, bits)
    for part in range(4):
        running = v.splat(0)
        for word in range(SIGN_WORDS):
            at = out + (4 * word + part) * BYTES
            running = v.differ(running, v.load(at))
            if word % 2 == 0:
                v.store(at, running)
    for part in range(4):
        bits = v.splat(0)
        for rank in range(RANKS):
            direction = v.both(v.load(keys + rank * BYTES), s.splat(DIRECTION_MASK))
            offset = DIRECTION_BITS * rank - 16 * part
            if 0 <= offset < 16:
                bits = v.either(bits, s.shift_left(direction, s.splat(offset)))
            elif -16 < offset < 0:
                bits = v.either(bits, s.shift_right(direction, s.splat(-offset)))
        v.store(out + (SIGN_BITS // 16 + part) * BYTES, bits)


@kernel
def rank(
    spectra: Array, weights: Array, order: Array, size: int, lines: Array, firsts: Array
) -> None:
    """Fill `lines` (records, versions, 8), and `firsts` (tiles, versions, RANKS, SHORTS) with the
    keys of the first list. A tile is `SHORTS` records, and `spectra` is whole tiles."""
    scratch = np.empty((COMPONENTS + DIMENSIONS + RANKS + 32 + 2) * BYTES, np.uint8)
    components = (v.address(scratch) + 63) & -64
    values = components + COMPONENTS * BYTES
    keys = values + DIMENSIONS * BYTES
    packed = keys + RANKS * BYTES
    for tile in range(len(firsts)):
        source = v.address(spectra) + tile * SHORTS * DIMENSIONS
        for at in range(0, DIMENSIONS, BYTES):
            s.transpose(source + at, DIMENSIONS, components + at * SHORTS, BYTES)
        for version in range(len(weights)):
            _turn(components, weights[version], order, values)
            _hadamard(values, 1)
            _hadamard(values, 8)
            _hadamard(values, 64)
            _strongest(values, size, v.address(firsts[tile, version]))
            _strongest(values + DIMENSIONS // 2 * BYTES, size, keys)
            _pack_line(values, keys, packed)
            target = v.address(lines[tile * SHORTS, version])
            for at in range(0, LINE_BYTES, BYTES):
                s.transpose(packed + at * SHORTS, BYTES, target + at, lines.strides[0])
    v.keep_alive(scratch)
