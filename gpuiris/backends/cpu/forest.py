"""Bloom filters and tree descent. A vector holds one word of many filters."""

from typing import Any

import numpy as np
from llvmlite import ir

from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.vectors import BYTES, REGISTER, WORDS, helper, kernel, primitive
from gpuiris.backends.protocol import SIMILARITY_SCALE, UNKNOWN_SIMILARITY
from gpuiris.core.templates import Array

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


@helper
def similarity_of(probe: int, node: int, words: int, row_bytes: int) -> int:
    total = v.splat(0)
    for group in range(0, row_bytes, BYTES):
        common, at = v.splat(0), group
        for _ in range(words):
            common = v.add(common, _count_halves(v.both(v.load(probe + at), v.load(node + at))))
            at += row_bytes
        total = v.add(total, _ratios(common, v.add(v.load(probe + at), v.load(node + at))))
    halves = v.total(total)
    return int((halves >> 32) + (halves & 0xFFFFFFFF))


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
    for index in range(len(shifts)):
        for column in range(columns):
            block_of[index, column] = (column + shifts[index]) % columns // width
    for template in range(len(codes)):
        for band in range(len(bands)):
            values[:], valid[:] = 0, 0
            for digit in range(height):
                code = codes[template, bands[band] + digit]
                mask = masks[template, bands[band] + digit]
                for byte in range(len(code)):
                    for bit in range(8):
                        values[8 * byte + bit] |= ((code[byte] >> (7 - bit)) & 1) << digit
                        valid[8 * byte + bit] += (mask[byte] >> (7 - bit)) & 1
            for column in range(columns):
                value = values[column]
                extreme = not extremes and (value == 0 or value == (1 << height) - 1)
                bit = np.uint32(2 * valid[column] >= height and not extreme) << (value & 31)
                for index in range(len(shifts)):
                    nodes[template, index, value >> 5, band * blocks + block_of[index, column]] |= (
                        bit
                    )
        for index in range(len(shifts)):
            node = v.address(nodes) + (template * len(shifts) + index) * nodes.strides[1]
            row_bytes = 4 * nodes.shape[3]
            for group in range(node, node + row_bytes, BYTES):
                sizes = v.splat(0)
                for word in range(nodes.shape[2] - 1):
                    sizes = v.add(sizes, _count_halves(v.load(group + word * row_bytes)))
                v.store(group + (nodes.shape[2] - 1) * row_bytes, sizes)


@helper
def _by_tree(trees: Array, first: int, stop: int) -> Array:
    """The indexes of those `trees` that lie from `first` up to `stop`, sorted by tree."""
    starts = np.zeros(stop - first + 2, np.int64)
    for tree in trees:
        if first <= tree < stop:
            starts[tree - first + 2] += 1
    for index in range(2, len(starts)):
        starts[index] += starts[index - 1]
    order = np.empty(starts[-1], np.int64)
    for index, tree in enumerate(trees):
        if first <= tree < stop:
            order[starts[tree - first + 1]] = index
            starts[tree - first + 1] += 1
    return order


@kernel
def descend(
    probes: Array,
    nodes: Array,
    selected: Array,
    trees: tuple[int, int],
    rule: tuple[int, ...],
    ends: Array,
) -> None:
    """Fill `ends` (4, descents) for those of `selected` (3, descents) in the range `trees`.

    They are taken tree by tree, so that each tree is read from memory once.
    """
    words, row_bytes = nodes.shape[2] - 1, 4 * nodes.shape[3]
    size, leaves = (words + 1) * row_bytes, nodes.shape[1] // 2 + 1
    quick, ordered, enough, leap = rule
    each = selected.shape[1] // len(probes)
    for i in _by_tree(selected[0], trees[0], trees[1]):
        query = v.address(probes) + (i // each * probes.shape[1] + selected[1, i]) * size
        tree = selected[0, i] * nodes.shape[1]
        node, similarity, compared, gain = 1, selected[2, i], 0, 0
        while 0 < node < leaves and similarity < enough and gain < leap:
            child, before = v.address(nodes) + (tree + 2 * node - 2) * size, similarity
            quick_step = quick and before != UNKNOWN_SIMILARITY
            node, similarity = 2 * node, similarity_of(query, child, words, row_bytes)
            compared += 1
            if not quick_step or similarity < before:
                right = similarity_of(query, child + size, words, row_bytes)
                compared += 1
                if quick_step or right > similarity:
                    node, similarity = node + 1, right
            if before != UNKNOWN_SIMILARITY:
                gain = max(gain, similarity - before)
            if ordered and similarity < before:
                node = 0
        ends[0, i], ends[1, i], ends[2, i], ends[3, i] = node, similarity, compared, gain
