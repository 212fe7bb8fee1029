"""Root pre-selection: the similarity of probes' nodes to every root.

A probe's filter has few set bits. So the roots are laid out with one byte of a filter across a
vector, and each of those bits is counted in a whole tile of roots at once.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.forest import similarity_of
from gpuiris.backends.cpu.vectors import BYTES, I64, kernel, primitive
from gpuiris.backends.protocol import FILTER_GROUP, SIMILARITY_SCALE
from gpuiris.core.templates import Array

TILE = 4 * BYTES  # roots
MOST_BITS = 255  # in a probe's filter, since counts are bytes

_I8, _I32, _F32 = ir.IntType(8), ir.IntType(32), ir.FloatType()
_BYTES, _QUARTER = ir.VectorType(_I8, BYTES), BYTES // 4


@primitive(v.vector, v.vector, v.word, v.word)
def _count(builder: Any, counts: Any, address: Any, bit: Any) -> Any:
    """Add one to each byte of `counts` whose byte at `address` has `bit` set."""
    bits = v.emit_splat(builder, builder.trunc(bit, _I8), BYTES)
    found = builder.and_(v.emit_load(builder, address, _BYTES), bits)
    ones = builder.zext(builder.icmp_unsigned("!=", found, _BYTES(None)), _BYTES)
    return builder.bitcast(builder.add(builder.bitcast(counts, _BYTES), ones), v.REGISTER)


@primitive(types.none, v.word, v.word, v.word, types.float32)
def _add_ratios(builder: Any, sums: Any, counts: Any, sizes: Any, probe_size: Any) -> None:
    """int32 `sums` += byte `counts` / (float32 `sizes` + `probe_size`), for a tile."""
    narrow, whole, real = (ir.VectorType(kind, _QUARTER) for kind in (_I8, _I32, _F32))
    probe_sizes = v.emit_splat(builder, probe_size, _QUARTER)
    for first in range(0, TILE, _QUARTER):
        common = v.emit_load(builder, builder.add(counts, I64(first)), narrow)
        size = builder.fadd(
            v.emit_load(builder, builder.add(sizes, I64(4 * first)), real), probe_sizes
        )
        ratios = builder.fdiv(builder.sitofp(builder.zext(common, whole), real), size)
        target = builder.add(sums, I64(4 * first))
        total = builder.add(v.emit_load(builder, target, whole), builder.fptosi(ratios, whole))
        v.emit_store(builder, target, total)


def tile_shape(roots: Array) -> tuple[int, int, int]:
    """For each filter: a row for each of its bytes, and four that hold its size as float32."""
    return roots.shape[2], 4 * roots.shape[1], TILE


@kernel
def transpose_tile(roots: Array, tile: Array) -> None:
    """Fill a tile from up to `TILE` roots.

    Sizes are stored divided by the similarity's scale. That is a power of two, so every ratio
    stays exactly the same.
    """
    words = roots.shape[1] - 1
    for column in range(roots.shape[2]):
        sizes = tile[column, 4 * words :].reshape(-1).view(np.float32)
        for lane in range(TILE):
            root = min(lane, len(roots) - 1)
            sizes[lane] = roots[root, words, column] / SIMILARITY_SCALE
        for word in range(words):
            for lane in range(len(roots)):
                for byte in range(4):
                    tile[column, 4 * word + byte, lane] = roots[lane, word, column] >> 8 * byte


@kernel
def score_tiles(nodes: Array, tiles: Array, scores: Array) -> None:
    """Add to `scores`, int32 (tiles, nodes, TILE)."""
    words, filters = nodes.shape[1] - 1, nodes.shape[2]
    listed = 0
    for node in range(len(nodes)):
        for column in range(filters):
            listed += nodes[node, words, column]
    # The set bits, in the order of their use: a group of filters stays in the L2 cache.
    bits, counts, at = np.empty((listed, 2), np.int32), np.empty(TILE, np.uint8), 0
    for group in range(0, filters, FILTER_GROUP):
        for node in range(len(nodes)):
            for column in range(group, group + FILTER_GROUP):
                for word in range(words):
                    remaining = np.int64(nodes[node, word, column])
                    while remaining:
                        bit = v.trailing_zeros(remaining)
                        bits[at, 0] = (4 * word + (bit >> 3)) * TILE
                        bits[at, 1] = 1 << (bit & 7)
                        remaining &= remaining - 1
                        at += 1
    for tile in range(len(tiles)):
        at = 0
        for group in range(0, filters, FILTER_GROUP):
            for node in range(len(nodes)):
                sums = v.address(scores) + 4 * TILE * (tile * len(nodes) + node)
                for column in range(group, group + FILTER_GROUP):
                    size = nodes[node, words, column]
                    if not size:
                        continue
                    filter_rows = (
                        v.address(tiles) + tile * tiles.strides[0] + column * tiles.strides[1]
                    )
                    a = b = c = d = v.splat(0)
                    for i in range(at, at + size):
                        row, bit = filter_rows + bits[np.uint64(i), 0], bits[np.uint64(i), 1]
                        a, b = _count(a, row, bit), _count(b, row + BYTES, bit)
                        c, d = _count(c, row + 2 * BYTES, bit), _count(d, row + 3 * BYTES, bit)
                    at += size
                    for part, common in enumerate((a, b, c, d)):
                        v.store(v.address(counts) + part * BYTES, common)
                    sizes = filter_rows + 4 * words * TILE
                    _add_ratios(sums, v.address(counts), sizes, size / SIMILARITY_SCALE)


@kernel
def score_each(nodes: Array, roots: Array, scores: Array) -> None:
    """As `score_tiles`, one pair at a time and with no limit on a filter."""
    words, row_bytes = roots.shape[1] - 1, 4 * roots.shape[2]
    size = (words + 1) * row_bytes
    for root in range(len(roots)):
        for node in range(len(nodes)):
            probe_node, root_node = v.address(nodes) + node * size, v.address(roots) + root * size
            scores[root // TILE, node, root % TILE] = similarity_of(
                probe_node, root_node, words, row_bytes
            )
