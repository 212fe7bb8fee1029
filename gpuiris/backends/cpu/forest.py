"""Bloom filters, root pre-selection and tree descent. A vector holds one word of many filters."""

from typing import Any

import numpy as np
from llvmlite import ir

from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.vectors import BYTES, REGISTER, WORDS, kernel, primitive
from gpuiris.backends.protocol import SIMILARITY_SCALE, UNKNOWN
from gpuiris.templates import Array

ROOT_BYTES = 1 << 18  # of roots that stay in the L2 cache while every probe passes over them

_HALVES = ir.VectorType(ir.IntType(32), 2 * WORDS)
_FLOATS = ir.VectorType(ir.FloatType(), 2 * WORDS)


@primitive(v.vector, v.vector)
def _count_halves(builder: Any, value: Any) -> Any:
    name = f"llvm.ctpop.v{2 * WORDS}i32"
    counts = v.emit_call(builder, name, _HALVES, builder.bitcast(value, _HALVES))
    return builder.bitcast(counts, REGISTER)


@primitive(v.vector, v.vector, v.vector)
def _ratios(builder: Any, common: Any, sizes: Any) -> Any:
    """Each filter's term of the similarity, in 32-bit lanes."""
    common, sizes = (builder.bitcast(value, _HALVES) for value in (common, sizes))
    one = _HALVES([1] * _HALVES.count)
    sizes = v.emit_call(builder, f"llvm.smax.v{2 * WORDS}i32", _HALVES, sizes, one)
    scale = _FLOATS([float(SIMILARITY_SCALE)] * _FLOATS.count)
    scaled = builder.fmul(builder.sitofp(common, _FLOATS), scale)
    ratios = builder.fptosi(builder.fdiv(scaled, builder.sitofp(sizes, _FLOATS)), _HALVES)
    return builder.bitcast(ratios, REGISTER)


@kernel
def _similarities(
    probe: int, node: int, step: int, words: int, row_bytes: int
) -> tuple[int, int, int, int]:
    """The probe's similarity to four nodes, `step` bytes apart, which share its loads."""
    a = b = c = d = v.splat(0)
    for group in range(0, row_bytes, BYTES):
        in_a = in_b = in_c = in_d = v.splat(0)
        at = group
        for _ in range(words):
            own, theirs = v.load(probe + at), node + at
            in_a = v.add(in_a, _count_halves(v.both(own, v.load(theirs))))
            in_b = v.add(in_b, _count_halves(v.both(own, v.load(theirs + step))))
            in_c = v.add(in_c, _count_halves(v.both(own, v.load(theirs + 2 * step))))
            in_d = v.add(in_d, _count_halves(v.both(own, v.load(theirs + 3 * step))))
            at += row_bytes
        own, theirs = v.load(probe + at), node + at
        a = v.add(a, _ratios(in_a, v.add(own, v.load(theirs))))
        b = v.add(b, _ratios(in_b, v.add(own, v.load(theirs + step))))
        c = v.add(c, _ratios(in_c, v.add(own, v.load(theirs + 2 * step))))
        d = v.add(d, _ratios(in_d, v.add(own, v.load(theirs + 3 * step))))
    return _fold(a), _fold(b), _fold(c), _fold(d)


@kernel
def _fold(halves: v.Vector) -> int:
    total = v.total(halves)
    return int((total >> 32) + (total & 0xFFFFFFFF))


@kernel
def _similarity(probe: int, node: int, words: int, row_bytes: int) -> int:
    total = v.splat(0)
    for group in range(0, row_bytes, BYTES):
        common, at = v.splat(0), group
        for _ in range(words):
            common = v.add(common, _count_halves(v.both(v.load(probe + at), v.load(node + at))))
            at += row_bytes
        total = v.add(total, _ratios(common, v.add(v.load(probe + at), v.load(node + at))))
    return _fold(total)


@kernel
def transform(
    codes: Array,
    masks: Array,
    columns: int,
    bands: Array,
    height: int,
    width: int,
    extremes: bool,
    shifts: Array,
    nodes: Array,
) -> None:
    """Fill `nodes`, which start as zeros."""
    blocks = (columns + width - 1) // width
    values, valid = np.empty((2, 8 * codes.shape[2]), np.uint32)
    block_of = np.empty((len(shifts), columns), np.uint32)
    for place in range(len(shifts)):
        for column in range(columns):
            block_of[place, column] = (column + shifts[place]) % columns // width
    for template in range(len(codes)):
        for band in range(len(bands)):
            values[:], valid[:] = 0, 0
            for digit in range(height):
                code, mask = (
                    codes[template, bands[band] + digit],
                    masks[template, bands[band] + digit],
                )
                for byte in range(len(code)):
                    for bit in range(8):
                        values[8 * byte + bit] |= ((code[byte] >> (7 - bit)) & 1) << digit
                        valid[8 * byte + bit] += (mask[byte] >> (7 - bit)) & 1
            for column in range(columns):
                value = values[column]
                extreme = not extremes and (value == 0 or value == (1 << height) - 1)
                bit = np.uint32(2 * valid[column] >= height and not extreme) << (value & 31)
                for place in range(len(shifts)):
                    nodes[template, place, value >> 5, band * blocks + block_of[place, column]] |= (
                        bit
                    )
        for place in range(len(shifts)):
            node = v.address(nodes) + (template * len(shifts) + place) * nodes.strides[1]
            row_bytes = 4 * nodes.shape[3]
            for group in range(node, node + row_bytes, BYTES):
                sizes = v.splat(0)
                for word in range(nodes.shape[2] - 1):
                    sizes = v.add(sizes, _count_halves(v.load(group + word * row_bytes)))
                v.store(group + (nodes.shape[2] - 1) * row_bytes, sizes)


@kernel
def score_roots(probes: Array, roots: Array, best: Array, places: Array) -> None:
    """Raise `best` (probes, trees), which starts at -1, to each root's best similarity."""
    words, row_bytes = roots.shape[1] - 1, 4 * roots.shape[2]
    size, shifts = (words + 1) * row_bytes, probes.shape[1]
    run = max(4, ROOT_BYTES // size // 4 * 4)
    for start in range(0, len(roots), run):
        for probe in range(len(probes)):
            for first in range(start, min(start + run, len(roots)), 4):
                node, count = v.address(roots) + first * size, min(4, len(roots) - first)
                for place in range(shifts):
                    own = v.address(probes) + (probe * shifts + place) * size
                    four = _similarities(own, node, size if count == 4 else 0, words, row_bytes)
                    for k in range(count):
                        value = four[k]
                        if count < 4:
                            value = _similarity(own, node + k * size, words, row_bytes)
                        better = value > best[probe, first + k]
                        best[probe, first + k] = max(value, best[probe, first + k])
                        places[probe, first + k] += better * (place - places[probe, first + k])


@kernel
def descend(probes: Array, nodes: Array, starts: Array, rule: tuple[int, ...], ends: Array) -> None:
    """`starts` (count, 3) holds each descent's probe node, counted along `probes`; its tree; and
    the root's similarity. `ends` is (count, 4).
    """
    words, row_bytes = nodes.shape[2] - 1, 4 * nodes.shape[3]
    size, leaves = (words + 1) * row_bytes, nodes.shape[1] // 2 + 1
    quick, ordered, enough, leap = rule
    for i in range(len(starts)):
        own, tree = v.address(probes) + starts[i, 0] * size, starts[i, 1] * nodes.shape[1]
        node, similarity, compared, gain = 1, starts[i, 2], 0, 0
        while 0 < node < leaves and similarity < enough and gain < leap:
            child, before = v.address(nodes) + (tree + 2 * node - 2) * size, similarity
            hasty = quick and before != UNKNOWN
            node, similarity = 2 * node, _similarity(own, child, words, row_bytes)
            compared += 1
            if not hasty or similarity < before:
                right = _similarity(own, child + size, words, row_bytes)
                compared += 1
                if hasty or right > similarity:
                    node, similarity = node + 1, right
            if before != UNKNOWN:
                gain = max(gain, similarity - before)
            if ordered and similarity < before:
                node = 0
        ends[i, 0], ends[i, 1], ends[i, 2], ends[i, 3] = node, similarity, compared, gain
