"""The array primitives that every backend offers, with identical results.

Arrays passed in must never change: a backend may keep a copy, on a device or in another layout,
for as long as the array lives. Rows that a call does not name are never used.
"""

from dataclasses import dataclass
from typing import Protocol

from gpuiris.scores import Hits, Scoring
from gpuiris.templates import Array, Geometry, Templates

SIMILARITY_SCALE = 1 << 17
FILTER_GROUP = 16

LEVELS = 8
MAX_CHOSEN_BITS = 2047
GRID_ALIGNMENT = 64


@dataclass(frozen=True)
class FilterShape:
    """How a template becomes Bloom filters.

    Each band of `height` rows, starting at a row in `bands`, is cut into blocks of `width`
    columns, and each block gives one filter of 2^height bits. A column sets the bit whose number
    it spells, with its top row as the least significant digit. Left out are columns with more
    than half their bits masked and, from a height of 3, those of all zeros or all ones.

    A *node* is uint32 (words + 1, filters): one filter in each column, its size in the last row.
    """

    geometry: Geometry
    height: int
    width: int
    bands: tuple[int, ...]

    @property
    def blocks(self) -> int:
        return -(-self.geometry.columns // self.width)

    @property
    def node_shape(self) -> tuple[int, int]:
        """With empty filters added to fill a whole number of vectors."""
        filters = -(-len(self.bands) * self.blocks // FILTER_GROUP) * FILTER_GROUP
        return max(1, (1 << self.height) // 32) + 1, filters

    @property
    def bits(self) -> int:
        return len(self.bands) * self.blocks << self.height


@dataclass(frozen=True, eq=False)
class Patterns:
    """Probes laid on a grid, as uint8 (Q, a multiple of `GRID_ALIGNMENT`): their `codes`, and the
    bits that each stage compares. `first` has at most `MAX_CHOSEN_BITS` in a row."""

    codes: Array
    first: Array
    second: Array


class Backend(Protocol):
    name: str
    description: str

    def scan(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, bars: Array
    ) -> Hits:
        """Every pair of a probe and a gallery row in `rows` whose merit reaches the probe's bar.

        `bars` is int64, one for each probe. The hits come in any order.
        """

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, bars: Array
    ) -> Hits:
        """As `scan`, for `pairs`: (2, count) probe and gallery rows, best grouped by probe."""

    def screen(self, patterns: Patterns, grid: Array, levels: Array, cuts: Array) -> Array:
        """The int32 (3, count) pattern, grid row and second count of each pair that passes.

        A stage counts its bits that differ, and passes up to `cuts[stage, pattern, level]`, int32
        from -1 up. `levels` is uint8 below `LEVELS`, one for each of the rows to screen, which are
        the first of `grid`. The pairs come in any order.
        """

    def bloom_filters(self, templates: Templates, shape: FilterShape, shifts: Array) -> Array:
        """The nodes (N, len(shifts), *node_shape) of the templates rolled by each shift."""

    def select_roots(self, probes: Array, roots: Array, trees: int, count: int) -> Array:
        """For each probe, the `count` most similar of the first `trees` roots.

        The *similarity* of two nodes sums, over their filters a and b, the whole part of
        float32(|a & b| * SIMILARITY_SCALE) / float32(max(|a| + |b|, 1)). A probe's similarity is
        that of its first best shift, and ties go to the earlier tree. Returns int32
        (2, probes, count): the trees in rising order, and for each the place of that shift.
        """

    def descend(self, probes: Array, nodes: Array, selected: Array) -> Array:
        """The leaf (probes, count) that each descent of `select_roots`' result ends at.

        `nodes` is (trees, 2 * leaves - 2, *node_shape): each tree below its root, level by
        level. A descent takes the more similar child, or the left one in a tie.
        """
