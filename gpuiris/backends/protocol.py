"""The array primitives that every backend offers, with identical results.

Arrays passed in must never change: a backend may keep a copy, on a device or in another layout,
for as long as the array lives. Rows that a call does not name are never used.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Geometry, Templates

SIMILARITY_SCALE = 1 << 17
FULL_WEIGHT = 1 << 15
FILTER_GROUP = 16
UNKNOWN_SIMILARITY, NEVER = -1, (1 << 31) - 1  # similarities

LEVELS = 8
MAX_CHOSEN_BITS = 2047
GRID_ALIGNMENT = 64


@dataclass(frozen=True)
class FilterShape:
    """How a template becomes Bloom filters.

    Each band of `height` rows, starting at a row in `bands`, is cut into blocks of `width`
    columns, and each block gives one filter of 2^height bits. A column sets the bit whose number
    it spells, with its top row as the least significant digit. Left out are columns with more
    than half their bits masked and, unless `extremes`, those of all zeros or all ones.

    A *node* is uint32 (words + 1, filters): one filter in each column, its size in the last row.
    """

    geometry: Geometry
    height: int
    width: int
    bands: tuple[int, ...]
    extremes: bool = False

    @property
    def blocks(self) -> int:
        return -(-self.geometry.columns // self.width)

    @property
    def filters(self) -> int:
        return len(self.bands) * self.blocks

    @property
    def node_shape(self) -> tuple[int, int]:
        """With empty filters added to fill a whole number of vectors."""
        filters = -(-self.filters // FILTER_GROUP) * FILTER_GROUP
        return max(1, (1 << self.height) // 32) + 1, filters

    @property
    def bits(self) -> int:
        return self.filters << self.height


class Descent(NamedTuple):
    """How to go down a tree. The plain way takes the more similar child, or the left in a tie.

    `quick` takes the left child if it is at least as similar as its parent, and else the right.
    `ordered` gives up when a step loses similarity. A descent stops short once the similarity
    reaches `enough`, or one step gains `leap`. Where the root's similarity is unknown, the first
    step is a plain one.
    """

    quick: bool = False
    ordered: bool = False
    enough: int = NEVER
    leap: int = NEVER


@dataclass(frozen=True, eq=False)
class Patterns:
    """Probes laid on a grid, as uint8 (Q, a multiple of `GRID_ALIGNMENT`): their `codes`, and the
    bits that each stage compares. `first` has at most `MAX_CHOSEN_BITS` in a row.

    Patterns 2i and 2i + 1 are a *couple*. What both compare in stage one may be counted only once.
    """

    codes: Array
    first: Array
    second: Array


class Backend(Protocol):
    name: str
    description: str

    def scan(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, min_keys: Array
    ) -> Hits:
        """Every pair of a probe and one of the `rows` whose rank key reaches the probe's min key.

        `min_keys` is int64, one for each probe. The hits come in any order.
        """

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        """As `scan`, for `pairs`: (2, count) probe and gallery rows, best grouped by probe."""

    def screen(self, patterns: Patterns, grid: Array, levels: Array, cuts: Array) -> Array:
        """The int32 (3, count) pattern, grid row and second count of each pair that passes.

        A stage counts its bits that differ, and passes up to `cuts[stage, pattern, level]`, int32
        from -1 up. `levels` is uint8 below `LEVELS`, one for each of the rows to screen, which are
        the first of `grid`. The pairs come in any order.
        """

    def bloom_filters(self, templates: Templates, shape: FilterShape, shifts: Array) -> Array:
        """The nodes (N, len(shifts), *node_shape) of the templates rotated by each shift."""

    def select_roots(self, probes: Array, roots: Array, weights: Array, count: int) -> Array:
        """For each probe, the `count` best of the first `len(weights)` roots, by the whole part
        of similarity * weight / FULL_WEIGHT. `weights` is int32, from 0 to `FULL_WEIGHT`.

        The *similarity* of two nodes sums, over their filters a and b, the whole part of
        float32(|a & b| * SIMILARITY_SCALE) / float32(max(|a| + |b|, 1)). A probe's similarity is
        that of its first best shift, and ties go to the earlier tree. Returns int32
        (3, probes, count): the trees in rising order, the index of that shift, and the similarity.
        """

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        """For each of `selected`, as int32 (4, probes, count): the node that its descent ends at
        (0 if it gave up), that node's similarity, the comparisons made, and a step's largest gain.

        The root is node 1, and n has the children 2n and 2n + 1. `nodes` is (trees,
        2 * leaves - 2, *node_shape), with node n at n - 2. A root's similarity may be
        `UNKNOWN_SIMILARITY`.
        """
