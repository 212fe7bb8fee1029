"""A cheap screen in two stages, then exact scores for what is left."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.protocol import LEVELS, Backend, Grid
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, Options, Query
from gpuiris.methods.cascade.screen import OVERLAP_SAMPLE, Laid, Layout, least_overlap, screenable
from gpuiris.methods.cascade.tuning import tune
from gpuiris.progress import log
from gpuiris.scores import Hits
from gpuiris.templates import Array, Templates

# In a search for the top K, stage one passes at least this share and this multiple of K, and the
# strongest few multiples of K are scored.
TOP_SHARE, TOP_PASSED, TOP_SCORED = 0.005, 20, 5
EXACT_FROM = 6  # a probe that cannot be screened below this level is not screened at all
TUNING_STEPS = 200  # in a threshold of one


@dataclass(frozen=True)
class _Prepared:
    """`needs` (2, Q, levels) is what each stage asks. A probe is screened from `lowest` up."""

    laid: Laid
    needs: Array
    lowest: Array


@dataclass(frozen=True)
class Cascade(Method):
    """Without `cells` there is no screen, and every pair is scored exactly.

    A template's level is the last of `floors` that its valid bits reach. Each stage's cut-off
    lies `margins` below what it expects of a pair at the threshold; `spreads` are strangers'
    standard deviations.
    """

    name = "cascade"
    options: ClassVar[Mapping[str, tuple[float, float]]] = {"recall": (0.5, 1.0)}

    recall: float
    cells: int = 0
    members: int = 0
    groups: int = 0
    floors: Sequence[int] = ()
    margins: Sequence[float] = ()
    spreads: Sequence[float] = ()

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        recall = options.get("recall", 0.999)
        # A new layout needs a new index, so appends and the small steps of a default threshold
        # must not bring one. Cut-offs follow the true threshold and each pair's masks regardless.
        part = gallery.settled()
        near = Goal(goal.scoring, math.ceil(goal.threshold * TUNING_STEPS) / TUNING_STEPS)
        key = (asdict(near), recall)
        fields = part.remembered("screen", key, lambda: tune(part, backend, near, recall))
        if not fields:
            log.info("No screen keeps this recall here at less cost; every pair is scored exactly.")
        return cls(recall, **fields)

    @property
    def exact(self) -> bool:
        return not self.cells

    @property
    def layout(self) -> Layout:
        return Layout(self.cells, self.members, self.groups)

    @property
    def index_settings(self) -> Any:
        return None if self.exact else (self.cells, self.members)

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        return self.layout.grid(templates)

    def prepare(self, query: Query) -> _Prepared | None:
        if self.exact:
            return None
        laid = self.layout.lay(query.probes, query.goal.scoring)
        overlap = least_overlap(query.probes, query.gallery.sample(OVERLAP_SAMPLE, seed=2))
        floors, margins = np.array(self.floors), np.array(self.margins)
        needs = laid.needs(query.goal, self.layout, floors, overlap.repeat(self.groups), margins)
        useful = screenable(needs, np.array(self.spreads), self.groups)
        lowest = LEVELS - useful[:, ::-1].cumprod(axis=1).sum(axis=1)
        return _Prepared(laid, needs, np.where(lowest < EXACT_FROM, lowest, LEVELS))

    def search(self, query: Query, prepared: _Prepared | None, segment: Segment, rows: int) -> Hits:
        share = max(TOP_SHARE, TOP_PASSED * (query.goal.top or 0) / rows)
        if prepared is None or share > 0.25:
            return query.scan(segment.templates(slice(rows)), rows)
        index = self.index(segment, query.backend)
        levels = (
            np.searchsorted(self.floors, index.read("valid_bits"), "right").astype(np.uint8) - 1
        )
        grid = Grid(index.read("codes"), index.read("masks"), levels)
        found = [query.score(segment, *self._screen(query, prepared, grid, rows, share))]

        # What the screen cannot vouch for is searched exactly.
        live, lowest = segment.valid_bits[:rows] > 0, prepared.lowest
        for level in range(EXACT_FROM):
            which = np.flatnonzero((lowest > level) & (lowest < LEVELS))
            if len(which) and len(left := np.flatnonzero(live & (levels[:rows] == level))):
                hits = query.scan(segment.templates(left)[left], len(left), which)
                found.append(hits.renumbered(gallery=left))
        if len(which := np.flatnonzero((lowest == LEVELS) & (query.probes.valid_bits > 0))):
            found.append(query.scan(segment.templates(slice(rows)), rows, which))
        return Hits.join(found)

    def _screen(
        self, query: Query, prepared: _Prepared, grid: Grid, rows: int, share: float
    ) -> tuple[Array, Array]:
        """The probes and rows that pass both stages."""
        laid, (first, second), top = prepared.laid, prepared.needs, query.goal.top
        bars = (second * np.abs(second)).astype(np.float32)
        if top:
            first = np.minimum(first, -NormalDist().inv_cdf(share / self.groups) * self.spreads[0])
        chosen = laid.chosen_bits[:, None]
        cuts = np.floor((chosen - first * np.sqrt(chosen)) / 2).clip(-1, chosen).astype(np.int32)
        cuts[np.arange(LEVELS) < np.repeat(prepared.lowest, self.groups)[:, None]] = -1
        asked = np.full_like(bars, -np.inf) if top else bars
        (patterns, found), strengths = query.backend.screen(laid.patterns, grid, rows, cuts, asked)
        query.work["screened_pairs"] += len(query.probes) * rows
        query.work["bit_comparisons"] += int(laid.chosen_bits.sum()) * rows
        probes = patterns // self.groups
        if not top:
            return probes, found
        # By probe, falling strength and row; positive floats order as their bits do.
        weakness = ~np.maximum(strengths, 0).view(np.uint32).astype(np.int64) & 0x7FFFFFFF
        order = np.argsort((probes << 31 | weakness) << 16 | found)
        ranks = np.arange(len(order)) - np.searchsorted(probes[order], probes[order])
        kept = strengths >= bars[patterns, grid.levels[found]]
        kept[order[ranks < TOP_SCORED * top]] = True
        return probes[kept], found[kept]
