"""A cheap screen in two stages, then exact scores for what is left."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.protocol import LEVELS, Backend
from gpuiris.core.progress import log
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, index_in_run
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, Options, ProbeBatch
from gpuiris.methods.cascade.screen import OVERLAP_SAMPLE, Laid, Layout, least_overlap, screenable
from gpuiris.methods.cascade.tuning import tune

# In a search for the top K, each stage passes at least a multiple of K and a fixed number of
# impostors, and a smaller multiple, the most alike, is scored.
TOP_PASSED, TOP_LEAST, TOP_SCORED = 30, 200, 5
EXACT_FROM = 6  # a probe that cannot be screened below this level is not screened at all
TUNING_STEPS = 200  # in a threshold of one


@dataclass(frozen=True)
class _Prepared:
    """`needs` (2, Q, levels) is what each stage asks. A probe is screened from `lowest` up.

    `cuts` keeps the cut-offs that the first segment needed, for all the others of its size.
    """

    laid: Laid
    needs: Array
    lowest: Array
    cuts: dict[float, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Cascade(Method):
    """Without `cells` there is no screen, and every pair is scored exactly.

    A template's level is the last of `floors` that its valid bits reach. Each stage's cut-off
    lies `margins` below what it expects of a pair at the threshold; `spreads` are impostors'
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

    def prepare(self, batch: ProbeBatch) -> _Prepared | None:
        if self.exact:
            return None
        laid = self.layout.lay(batch.probes, batch.goal.scoring)
        overlap = least_overlap(batch.probes, batch.gallery.sample(OVERLAP_SAMPLE, seed=2))
        floors, margins, spreads = map(np.array, (self.floors, self.margins, self.spreads))
        needs = laid.needs(batch.goal, floors, overlap.repeat(self.groups), margins, spreads)
        useful = screenable(needs, spreads, self.groups)
        lowest = LEVELS - useful[:, ::-1].cumprod(axis=1).sum(axis=1)
        return _Prepared(laid, needs, np.where(lowest < EXACT_FROM, lowest, LEVELS))

    def search(
        self, batch: ProbeBatch, prepared: _Prepared | None, segment: Segment, rows: int
    ) -> Hits:
        share = max(TOP_LEAST, TOP_PASSED * top) / rows if (top := batch.goal.top) else 0
        if prepared is None or share > 0.25:
            return batch.scan(segment.templates(slice(rows)), rows)
        index = self.index(segment, batch.backend)
        levels, valid_bits = np.zeros(rows, np.uint8), index.read("valid_bits")[:rows]
        for floor in self.floors[1:]:
            levels += valid_bits >= floor
        found = [
            batch.score(segment, *self._screen(batch, prepared, index.read("codes"), levels, share))
        ]

        # What the screen cannot vouch for is searched exactly.
        live, lowest = segment.valid_bits[:rows] > 0, prepared.lowest
        for level in np.unique(lowest[batch.probes.valid_bits > 0]):
            which = np.flatnonzero(lowest == level)
            if level == LEVELS:
                found.append(batch.scan(segment.templates(slice(rows)), rows, which))
            elif len(left := np.flatnonzero(live & (levels < level))):
                found.append(batch.scan_rows(segment, left, which))
        return Hits.join(found)

    def _cuts(self, prepared: _Prepared, share: float) -> Array:
        """The most bits that may differ, loose enough to pass at least a `share` of impostors."""
        needs, compared = prepared.needs, prepared.laid.compared[..., None]
        if share:
            loose = -NormalDist().inv_cdf(share / self.groups) * np.array(self.spreads)
            needs = np.minimum(needs.T, loose).T
        most = (compared - needs * np.sqrt(np.maximum(compared, 1))) / 2
        cuts: Array = np.floor(most.clip(-1, compared)).astype(np.int32, order="C")
        cuts[0, np.arange(LEVELS) < np.repeat(prepared.lowest, self.groups)[:, None]] = -1
        return cuts

    def _screen(
        self, batch: ProbeBatch, prepared: _Prepared, grid: Array, levels: Array, share: float
    ) -> tuple[Array, Array]:
        """The probes and rows that pass both stages."""
        if share not in prepared.cuts:
            prepared.cuts[share] = self._cuts(prepared, share)
        laid, cuts, top = prepared.laid, prepared.cuts[share], batch.goal.top
        patterns, rows, differing = batch.backend.screen(laid.patterns, grid, levels, cuts)
        batch.spend("screened_pairs", len(levels), laid.compared[0].reshape(-1, self.groups).sum(1))
        probes = patterns.astype(np.int64) // self.groups
        if not top:
            return probes, rows
        compared = laid.compared[1, patterns]
        seen = (compared - 2 * differing) / np.sqrt(np.maximum(compared, 1))
        # One integer sorts by probe, falling likeness, and row.
        order = np.argsort((probes << 40) - (np.rint(1024 * seen).astype(np.int64) << 16) + rows)
        kept = seen >= prepared.needs[1, patterns, levels[rows]]
        kept[order[index_in_run(probes[order]) < TOP_SCORED * top]] = True
        return probes[kept], rows[kept]
