"""Exact scores of listed pairs, by vector population counts."""

import numpy as np

from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.vectors import BYTES, Vector, frozen, helper, kernel
from gpuiris.core.scores import RANK_KEY_BITS, Hits, Scoring
from gpuiris.core.templates import Array, Templates

TOGETHER = 4  # gallery templates that share each load of the probe

Sums = tuple[Vector, Vector]  # of differing and of valid bits


@helper
def _byte_at(row: Array, columns: int, column: int) -> int:
    """Eight bits of a packed row from `column` on, wrapping round."""
    value = 0
    if column + 8 <= columns:
        value = (np.int64(row[column >> 3]) << 8) | row[(column + 7) >> 3]
        return int(value >> (8 - (column & 7))) & 0xFF
    for _ in range(8):
        value = (value << 1) | ((row[column >> 3] >> (7 - (column & 7))) & 1)
        column = column + 1 if column + 1 < columns else 0
    return value


@helper
def rotate(bits: Array, columns: int, shifts: Array, out: int, stride: int, wrapped: Array) -> None:
    """Write the packed rows `bits`, rotated by each shift, at `out + index * stride`.

    Bits that pad a row come out arbitrary, and up to a vector past the last row is overwritten.
    `wrapped` is scratch for one row with its ends repeated, and two vectors more.
    """
    row_bytes = bits.shape[1]
    margin = (len(shifts) // 2 + 7) // 8
    source = v.address(wrapped)
    for row in range(len(bits)):
        line = bits[row]
        whole = columns // 8
        for byte in range(whole):
            wrapped[margin + byte] = line[byte]
        for byte in range(margin):
            wrapped[byte] = _byte_at(line, columns, 8 * (byte - margin) % columns)
        for byte in range(whole, row_bytes + margin + 1):
            wrapped[margin + byte] = _byte_at(line, columns, 8 * byte % columns)
        for index in range(len(shifts)):
            first = 8 * margin - shifts[index]
            up, down = v.splat(first & 7), v.splat(8 - (first & 7))
            upper = v.splat(((0xFF << (first & 7)) & 0xFF) * 0x0101010101010101)
            for byte in range(0, row_bytes, BYTES):
                high = v.shift_left(v.load(source + (first >> 3) + byte), up)
                low = v.shift_right(v.load(source + (first >> 3) + byte + 1), down)
                merged = v.differ(low, v.both(upper, v.differ(low, high)))
                v.store(out + index * stride + row * row_bytes + byte, merged)


@helper
def rank_key(differing: int, valid: int, normalised: bool) -> int:
    """`Scoring.rank_key` for one pair that overlaps."""
    m = valid - 2 * differing
    whole, rest = divmod(m * abs(m) if normalised else m, valid)
    return (whole << RANK_KEY_BITS) + (rest << RANK_KEY_BITS) // valid


@helper
def _counts(sums: Sums, code: Vector, mask: Vector, other: int, stride: int) -> Sums:
    valid = v.both(mask, v.load(other + stride))
    differing = v.both(valid, v.differ(code, v.load(other)))
    return v.add(sums[0], v.count_ones(differing)), v.add(sums[1], v.count_ones(valid))


@helper
def _total(sums: Sums) -> int:
    """Differing bits in the high half, and valid bits in the low."""
    return int(v.total(v.add(v.shift_left(sums[0], v.splat(32)), sums[1])))


@kernel
def score_pairs(
    probe_codes: Array,
    probe_masks: Array,
    codes: Array,
    masks: Array,
    pairs: Array,
    columns: int,
    shifts: Array,
    normalised: bool,
    min_keys: Array,
    scratch: Array,
    out: Array,
) -> int:
    """Write the pairs that reach their probe's min key to the columns of `out`; return how many.

    `scratch` is zeroed uint8 (len(shifts) + TOGETHER + 1, 2, padded code bytes).
    """
    size, stride = codes.shape[1] * codes.shape[2], scratch.shape[2]
    rotated = v.address(scratch)
    gathered = rotated + 2 * len(shifts) * stride
    wrapped = scratch[-1].reshape(-1)
    best = np.empty((TOGETHER, 4), np.int64)
    kept, first, current = 0, 0, -1
    while first < pairs.shape[1]:
        probe = pairs[0, first]
        if probe != current:
            rotate(probe_codes[probe], columns, shifts, rotated, 2 * stride, wrapped)
            rotate(probe_masks[probe], columns, shifts, rotated + stride, 2 * stride, wrapped)
            current = probe
        taken = 0
        while taken < min(TOGETHER, pairs.shape[1] - first) and pairs[0, first + taken] == probe:
            start = np.int64(pairs[1, first + taken]) * size
            v.copy(gathered + 2 * taken * stride, v.address(codes) + start, size)
            v.copy(gathered + (2 * taken + 1) * stride, v.address(masks) + start, size)
            best[taken, 1] = 0
            taken += 1
        for index in range(len(shifts)):
            query = rotated + 2 * index * stride
            # The next templates arrive from memory while these are counted.
            for ahead in range(first + taken, min(first + taken + TOGETHER, pairs.shape[1])):
                start = np.int64(pairs[1, ahead]) * size
                for at in range(start + 64 * index, start + size, 64 * len(shifts)):
                    v.prefetch(v.address(codes) + at)
                    v.prefetch(v.address(masks) + at)
            a = b = c = d = (v.splat(0), v.splat(0))
            if taken > 2:
                for at in range(0, size, BYTES):
                    code, mask = v.load(query + at), v.load(query + stride + at)
                    a = _counts(a, code, mask, gathered + at, stride)
                    b = _counts(b, code, mask, gathered + 2 * stride + at, stride)
                    c = _counts(c, code, mask, gathered + 4 * stride + at, stride)
                    d = _counts(d, code, mask, gathered + 6 * stride + at, stride)
            else:
                for at in range(0, size, BYTES):
                    code, mask = v.load(query + at), v.load(query + stride + at)
                    a = _counts(a, code, mask, gathered + at, stride)
                    b = _counts(b, code, mask, gathered + 2 * stride + at, stride)
            sums = (_total(a), _total(b), _total(c), _total(d))
            for k in range(taken):
                differing, valid = sums[k] >> 32, sums[k] & 0xFFFFFFFF
                m = valid - 2 * differing
                agreement = m * abs(m) if normalised else m
                if valid and (best[k, 1] == 0 or agreement * best[k, 1] > best[k, 3] * valid):
                    best[k, 0], best[k, 1] = differing, valid
                    best[k, 2], best[k, 3] = shifts[index], agreement
        for k in range(taken):
            if best[k, 1] and rank_key(best[k, 0], best[k, 1], normalised) >= min_keys[probe]:
                out[0, kept], out[1, kept] = probe, pairs[1, first + k]
                out[2, kept], out[3, kept], out[4, kept] = best[k, 0], best[k, 1], best[k, 2]
                kept += 1
        first += taken
    return kept


def new_scratch(code_bytes: int, shifts: int) -> Array:
    return v.aligned((shifts + TOGETHER + 1, 2, (code_bytes // 64 + 3) * 64), np.uint8)


def score_listed(
    probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
) -> Hits:
    """`Backend.score_pairs`, on the calling thread."""
    out = np.empty((5, pairs.shape[1]), np.int32)
    kept = score_pairs(
        *map(frozen, (probes.codes, probes.masks, gallery.codes, gallery.masks)),
        frozen(pairs, np.int32),
        probes.columns,
        scoring.shifts,
        scoring.normalised,
        frozen(min_keys, np.int64),
        new_scratch(scoring.geometry.code_bytes, len(scoring.shifts)),
        out,
    )
    return Hits.of(*out[:, :kept].copy())
