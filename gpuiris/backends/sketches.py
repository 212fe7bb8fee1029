"""Sketches, and the integer rule by which a screen passes a pair of them.

A *sketch* is a few evenly spread bits of a template. A gallery row has one. A probe has one for
each shift that is tried, and each of those is a *query*. A pair passes a stage of the screen if

    popcount(query & row) + bias[row] >= cut[query].

In stage one the bias is part of the product: a sketch ends in *ballast* bits, which are all ones
in a query, and of which a row sets as many as its bias.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from gpuiris.core.templates import Array, Geometry, Templates, count_bits

STEP_BITS = 256  # stage one's sketches are a multiple of this long: one tensor-core instruction
WIDE_STEP_BITS = 1024  # and stage two's of this: 16 bytes for each of eight lanes
MAX_STEPS = 12
LEVELS = 1024  # of the share of a template that a sketch can rely on; as in kernels/sketch.cu
UNREACHABLE = 1 << 29  # as a cut; and its negative, as a bias


class Sketches(NamedTuple):
    """`bits` is uint8 (N, shifts, bytes), with the first bit the least significant of its byte.

    `ones` counts the sampled bits that are set, and `seen` those that were not masked. Both are
    int32 (N, shifts).
    """

    bits: Array
    ones: Array
    seen: Array


@dataclass(frozen=True)
class SketchShape:
    """A sketch of `bits` bits, of which the last `ballast` are not sampled from the template.

    Both are multiples of 32.
    """

    geometry: Geometry
    bits: int
    ballast: int = 0

    @property
    def sampled(self) -> int:
        return self.bits - self.ballast

    @property
    def combs(self) -> int:
        """After this many bytes of a sketch, the rows that its bits come from repeat."""
        return self.geometry.rows // math.gcd(self.geometry.rows, 8)

    @cached_property
    def positions(self) -> tuple[Array, Array]:
        """The row and the column of each sampled bit.

        The bits lie on a lattice: the column rises evenly, and the row jumps so that neighbouring
        rows, which say much the same, are sampled far apart. Within every byte the columns have
        the same offsets, which lets the CPU move whole bytes.
        """
        rows, columns = self.geometry.rows, self.geometry.columns
        coprime = [step for step in range(1, rows + 1) if math.gcd(step, rows) == 1]
        neighbour_step = min(coprime, key=lambda step: abs(step - 0.382 * rows))
        index = np.arange(self.sampled)
        byte_start = index // 8 * 8 * columns // self.sampled
        within_byte = index % 8 * columns // self.sampled
        return index * pow(neighbour_step, -1, rows) % rows, byte_start + within_byte

    @lru_cache(maxsize=32)  # noqa: B019 (a shape is a few numbers)
    def patterns(self, query: bool) -> Array:
        """uint8 (2, bytes): the fill that stands in for masked bits, and the bits to invert.

        The two sides' fills agree on a checkerboard, so a region that both have masked adds
        nothing to their agreement. Inverting the same random bits on both sides changes no
        agreement, and leaves any encoder's sketches with about half their bits set.
        """
        size = self.sampled // 8
        # A hash, unlike NumPy's generators, gives the same bytes in every release.
        hashes = b"".join(xxhash.xxh3_64_digest(b"", seed) for seed in range(size // 4))
        fill, inverted = np.frombuffer(hashes, np.uint8).reshape(2, size)
        patterns = np.zeros((2, self.bits // 8), np.uint8)
        patterns[:, :size] = fill, inverted
        if query:
            cell = np.arange(self.sampled) // self.geometry.rows
            squares = (cell + self.positions[0]) % 2
            patterns[0, :size] ^= np.packbits(squares, bitorder="little")
            patterns[1, size:] = 0xFF
        return patterns

    def levels(self, valid_bits: Array, seen: Array, steadiness: Array | int = LEVELS) -> Array:
        """The share of a template, out of `LEVELS`, that its sketch can rely on.

        That is its share of valid bits, reduced if its mask hides the sampled bits more than the
        others, or if it has a `steadiness` below `LEVELS`.
        """
        valid, bits = valid_bits.astype(np.int64), self.geometry.bits
        # By chance, a sketch may sample 1/32 fewer valid bits than the template's share of them.
        visible = seen.astype(np.int64) * bits * (LEVELS + LEVELS // 32)
        visible = np.minimum(LEVELS, visible // (self.sampled * np.maximum(valid, 1)))
        factor = visible * steadiness // LEVELS
        levels: Array = valid * factor * factor // (bits * LEVELS)
        return levels


@dataclass(frozen=True, eq=False)
class Stage:
    """A probe has a query at each of `shifts`. `table` is int32, with an entry for each level."""

    shape: SketchShape
    shifts: Array
    table: Array

    def cuts(self, queries: Sketches, valid_bits: Array, steadiness: Array | int = LEVELS) -> Array:
        """int32 (probes, shifts). `steadiness` is one number, or a column of one for each probe."""
        levels = self.shape.levels(valid_bits[:, None], queries.seen, steadiness)
        cuts: Array = (self.table[levels] + 2 * queries.ones >> 2).astype(np.int32)
        return cuts


@dataclass(frozen=True, eq=False)
class Screen:
    """Stage one tries the `narrow` queries. Query i stands for the `wide` queries from
    `groups[i]` up to `groups[i + 1]`, which stage two tries on the rows that passed it.

    A group's shifts are at most `lag` from its narrow query's. Over that distance, the gallery's
    codes keep a correlation of `usual_correlation` / `LEVELS`, and stage one asks less of a probe
    that keeps less. Probes with fewer than `least_valid_bits` are not screened.

    A block's index holds uint8 `narrow` and `wide` (rows, bytes), and the int32 `bias` of `wide`.
    """

    narrow: Stage
    wide: Stage
    groups: Array
    lag: int
    usual_correlation: int
    least_valid_bits: int

    def narrow_cuts(self, queries: Sketches, valid_bits: Array, lagged: Array) -> Array:
        """`lagged` is each probe's agreement with itself, `lag` columns on."""
        usual = self.usual_correlation * np.maximum(valid_bits, 1).astype(np.int64)
        steadiness = np.clip(lagged.astype(np.int64) * LEVELS * LEVELS // usual, 0, LEVELS)
        cuts = self.narrow.cuts(queries, valid_bits, steadiness[:, None])
        cuts[valid_bits < self.least_valid_bits] = UNREACHABLE
        return cuts


def lagged_agreement(templates: Templates, lag: int) -> Array:
    """Each template's agreement with itself, rotated by `lag`."""
    rotated = templates.rotated(lag)
    valid = rotated.masks & templates.masks
    differing = valid & (rotated.codes ^ templates.codes)
    agreement: Array = count_bits(valid) - 2 * count_bits(differing)
    return agreement
