"""What every backend offers, with identical results.

A search prepares a batch of probes once, and queues it against blocks of the gallery. The call
may return before the work is done, so the caller can queue the next batch before it collects
this one. A few primitives on plain arrays serve calibration, tuning and indexing.

Arrays that are passed in must not change while a batch or a block holds them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.sketches import Screen, Sketches, SketchShape
from gpuiris.backends.spectra import Basis, Candidates, ProbeSpectra, Sifting
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring
from gpuiris.core.templates import Array, Geometry, Templates

SIMILARITY_SCALE = 1 << 17
FULL_WEIGHT = 1 << 15
FILTER_GROUP = 16
UNKNOWN_SIMILARITY, NEVER = -1, (1 << 31) - 1  # similarities
NO_STOP = 1 << 62
UNREACHABLE_KEY = 1 << 62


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
class ForestSearch:
    """A search of each part's forest, whose index holds `roots`, `nodes` and `weights`.

    The probes' filters are made from `templates` at `shifts`. Of the trees that hold records
    below a probe's stop, the best `descended(trees)` are descended by `rule`.
    """

    templates: Templates
    shape: FilterShape
    shifts: Array
    leaves: int
    rule: Descent
    descended: Callable[[int], int]

    def compares_roots(self, trees: int) -> bool:
        """False where neither the choice of trees and shifts nor the descent needs the roots."""
        return self.descended(trees) < trees or len(self.shifts) > 1 or self.rule.quick


class MirroredScoring(Scoring):
    """For pairs whose probe and gallery record will be exchanged afterwards.

    That negates every shift and changes no score. So +1 must win a tie against -1 here.
    """

    @property
    def shifts(self) -> Array:
        return -super().shifts


def mirrored(scoring: Scoring) -> Scoring:
    kind = Scoring if isinstance(scoring, MirroredScoring) else MirroredScoring
    return kind(scoring.geometry, scoring.max_shift, scoring.normalised)


@dataclass(frozen=True, eq=False)
class Request:
    """Probes, and what is wanted for each.

    A pair is wanted if its rank key reaches the probe's entry in `min_keys`, and the gallery
    record's number is below its entry in `stops`. Both are int64, and the stops never fall from
    one probe to the next. With `top`, pairs outside a probe's best `top` may be left out, unless
    they reach `kept_key`.

    `origin` is a block that holds the probes, and the row of the first. A backend that has that
    block resident need not be sent them again.
    """

    probes: Templates
    scoring: Scoring
    min_keys: Array
    stops: Array
    top: int | None = None
    kept_key: int = UNREACHABLE_KEY
    origin: tuple[Block, int] | None = None

    @classmethod
    def of(cls, probes: Templates, scoring: Scoring, min_keys: Array) -> "Request":
        return cls(probes, scoring, min_keys, np.full(len(probes), NO_STOP))

    def only(self, probes: Array) -> "Request":
        """This request for only the probes of these indexes, which must be in rising order."""
        subset = (self.probes[probes], self.scoring, self.min_keys[probes], self.stops[probes])
        return Request(*subset, self.top, self.kept_key)

    def pruned(self, hits: Hits) -> Hits:
        """Drop most of the hits that cannot be among their probe's best `top`, and none that can.
        Each pair must be there only once.

        An index offers many times the top K, and sorting plain integers is quicker than ranking.
        """
        if not self.top:
            return hits
        keys = hits.rank_key(self.scoring)
        coarse = (keys - NO_MIN_KEY >> 30) + (hits.probe << 33)
        # Each probe's K-th best. With fewer than K hits it gets an earlier probe's key instead,
        # which lies below all of its own, so that it keeps them all.
        least = np.sort(coarse)[np.maximum(np.cumsum(np.bincount(hits.probe)) - self.top, 0)]
        return hits[(coarse >= least[hits.probe]) | (keys >= self.kept_key)]

    def rows_met(self, first: int, rows: int) -> Array:
        """How many of `rows` records, numbered from `first`, each probe is searched against."""
        met: Array = np.clip(self.stops - first, 0, rows)
        return met

    def runs(self, first: int, rows: int) -> list[tuple[slice, int]]:
        """Each run of probes that meets the same number of those records, and that number."""
        met = self.rows_met(first, rows)
        edges = [*np.flatnonzero(np.diff(met, prepend=0)).tolist(), len(met)]
        return [(slice(*edges[i : i + 2]), int(met[edges[i]])) for i in range(len(edges) - 1)]


class Found(NamedTuple):
    """Each pair once, in any order, with the gallery record's number as `hits.gallery`.

    `scored` counts each probe's exactly scored candidates, and `compared` its comparisons with
    nodes of a forest. A scan counts neither.
    """

    hits: Hits
    scored: Array | int = 0
    compared: Array | int = 0


Queued: TypeAlias = Callable[[], Found]  # waits for the result


class Batch(Protocol):
    """A request's probes, prepared on a backend. Blocks are given in the order of enrolment."""

    def as_block(self) -> Block:
        """The probes as a gallery, numbered from zero, for another batch to search."""

    def scan(self, blocks: Sequence[Block]) -> Queued:
        """Every wanted pair."""

    def screen(self, blocks: Sequence[Block], screen: Screen) -> Queued:
        """The wanted pairs among those that pass both stages of the screen."""

    def search_forests(self, blocks: Sequence[Block], search: ForestSearch) -> Queued:
        """The wanted pairs among the leaves that the descents reach."""

    def score(self, blocks: Sequence[Block], pairs: Array) -> Hits:
        """Those of `pairs` that reach their min key, even beyond a probe's stop.

        `pairs` is (2, count): probes' indexes, and the numbers of records in the blocks. It is
        fastest when it is sorted by probe.
        """


class Capacity(NamedTuple):
    """How to cut work up for a backend. It never changes a result.

    An exhaustive search compares very roughly `bits_per_second`, and `queue_depth` batches may be
    queued behind the one that is being collected. On a device, a batch's probes may take up to
    `batch_bytes`, a block's templates `block_bytes`, and all resident blocks `resident_bytes`.
    The sieve may take `sifting_bytes`; on the host, it goes by the memory of the process.
    """

    bits_per_second: float
    queue_depth: int = 0
    batch_bytes: int = 0
    block_bytes: int = 1 << 40
    resident_bytes: int = 0
    sifting_bytes: int = 0


class Backend(Protocol):
    name: str

    @property
    def description(self) -> str:
        """What it runs on, in a few words."""

    @property
    def details(self) -> str:
        """The description, and whatever more `doctor` should show."""

    @property
    def capacity(self) -> Capacity: ...

    def prepare(self, request: Request) -> Batch: ...

    def scan(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, min_keys: Array
    ) -> Hits:
        """Every pair of a probe and one of the `rows` whose rank key reaches the probe's min key.

        `min_keys` is int64, one for each probe. The hits come in any order.
        """

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        """As `scan`, for `pairs`: (2, count) probe and gallery rows. Sorted by probe is fastest."""

    def sketch(
        self, templates: Templates, shape: SketchShape, shifts: Array, query: bool
    ) -> Sketches:
        """Of the templates rotated by each shift, as queries or as gallery rows."""

    def spectra(self, templates: Templates, basis: Basis) -> Array:
        """int8 (N, DIMENSIONS). That of a template with no valid bit is zero."""

    def sift(
        self,
        probes: ProbeSpectra,
        blocks: Sequence[Block],
        sifting: Sifting,
        advance: Callable[[int], None],
    ) -> Candidates:
        """The sieve's candidates among the blocks, whose indexes hold `spectra`. After each round
        of a block, `advance` is told how many of its rows took part."""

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
