"""A search as tiles: batches of probes against runs of segments."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.errors import InputError
from gpuiris.gallery import Gallery, Segment
from gpuiris.jobs.plan import Plan
from gpuiris.methods.base import Goal, Method, Query, raised_bars
from gpuiris.scores import NO_BAR, Hits
from gpuiris.templates import Templates, spans

BATCH_PROBES = 2048
BATCH_BYTES = 1 << 23
TILE_SEGMENTS = 16
MAX_BATCH_HITS = 30_000_000


def batch_size(gallery: Gallery, top: int | None = None) -> int:
    """A power of two, so that batches of a gallery's own records never cross a segment."""
    fitting = min(BATCH_BYTES // (2 * gallery.geometry.code_bytes), (1 << 20) // (top or 1))
    return min(BATCH_PROBES, gallery.manifest.segment_rows, 1 << max(fitting, 1).bit_length() - 1)


@dataclass(frozen=True)
class Batch:
    """Probes `start` to `stop`. Without `probes` they are the gallery's own records of those
    numbers, and each meets only the records enrolled before it. A part of a batch keeps the whole
    one's `end`, and so finds just what the whole would for its probes."""

    start: int
    stop: int
    probes: Templates | None = None
    end: int | None = None

    def parts(self, size: int) -> list["Batch"]:
        return [
            Batch(
                self.start + some.start,
                self.start + some.stop,
                None if self.probes is None else self.probes[some],
                self.stop,
            )
            for some in spans(self.stop - self.start, size)
        ]

    def reach(self, gallery: Gallery) -> int:
        """How many enrolment numbers the batch is searched against."""
        return (self.end or self.stop) if self.probes is None else gallery.end

    def pairs(self, gallery: Gallery) -> int:
        return (self.stop - self.start) * self.reach(gallery)

    def segments(self, gallery: Gallery) -> range:
        return range(-(-self.reach(gallery) // gallery.manifest.segment_rows))


@dataclass(frozen=True)
class Outcome:
    """`hits.gallery` holds enrolment numbers. Among a gallery's own records so does `hits.probe`,
    and it is the earlier of the two."""

    hits: Hits
    work: Counter[str]

    @classmethod
    def merge(cls, parts: Iterable["Outcome"], batch: Batch, goal: Goal) -> "Outcome":
        """In an order that does not depend on how the work was divided."""
        outcomes = list(parts)
        hits = Hits.join([outcome.hits for outcome in outcomes])
        _limit(len(hits))
        if batch.probes is None:
            hits = hits.swapped().by_pair().swapped()
        else:
            hits = hits.ranked(goal.scoring, goal.top)
        return cls(hits, sum((outcome.work for outcome in outcomes), Counter()))


def _limit(hits: int) -> None:
    if hits > MAX_BATCH_HITS:
        raise InputError(
            f"One batch of probes has over {MAX_BATCH_HITS:,} matches. The threshold is far too "
            "loose, or tens of thousands of records are copies: lower --threshold, or remove them."
        )


def _earlier_as_probe(hits: Hits, query: Query, segment: Segment, first: int) -> Hits:
    """The later record did the searching, but the earlier one is the probe by definition. The
    scores are the same; only a tie between s and -s can change the shift."""
    hits = hits[hits.gallery + segment.first < hits.probe + first].swapped()
    turned = hits[hits.shift > 0]
    order = np.argsort(turned.probe, kind="stable")
    pairs = np.array([turned.probe[order], turned.gallery[order]])
    bars = np.full(len(segment), NO_BAR)
    again = query.backend.score_pairs(
        segment.templates(pairs[0]), query.probes, pairs, query.goal.scoring, bars
    )
    return Hits.join([hits[hits.shift <= 0], again]).moved(segment.first, first)


def search_tile(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    batch: Batch,
    segments: range,
    advance: Callable[[int], None] = lambda pairs: None,
) -> Outcome:
    own = batch.probes is None
    probes = (
        gallery.templates(np.arange(batch.start, batch.stop))
        if batch.probes is None
        else batch.probes
    )
    query = Query(
        gallery, backend, goal, probes, goal.bars(len(probes)), batch.start if own else None
    )
    prepared, top = method.prepare(query), goal.top
    found: list[Hits] = []
    for segment in map(gallery.segment, segments):
        rows = min(len(segment), batch.reach(gallery) - segment.first)
        hits = method.search(query, prepared, segment, rows)
        if top and not method.exact:
            # An index that offers fewer than K candidates has not answered the question.
            offered = np.bincount(hits.probe, minlength=len(probes))
            live = int(np.count_nonzero(segment.valid_bits))
            short = np.flatnonzero((offered < min(top, live)) & (probes.valid_bits > 0))
            if len(short):
                hits = Hits.join([hits, query.scan(segment.templates(), rows, short)]).distinct()
        found.append(
            _earlier_as_probe(hits, query, segment, batch.start)
            if own
            else hits.moved(0, segment.first)
        )
        if top:
            found = [Hits.join(found).ranked(goal.scoring, top)]
            if method.exact:
                query.bars = raised_bars(query.bars, found[0], goal.scoring, top)
        _limit(sum(map(len, found)))
        query.work["pairs"] += len(probes) * rows
        advance(len(probes) * rows)
    return Outcome(Hits.join(found).moved(0 if own else batch.start, 0), query.work)


class Runner(Protocol):
    description: str

    def run(
        self, plan: Plan, batches: Iterable[Batch], advance: Callable[[int], None]
    ) -> Iterator[tuple[Batch, Outcome]]:
        """Each batch's outcome, in order. `advance` is told of pairs as they are done."""


@dataclass
class LocalRunner:
    description: str

    def run(
        self, plan: Plan, batches: Iterable[Batch], advance: Callable[[int], None]
    ) -> Iterator[tuple[Batch, Outcome]]:
        gallery, goal = plan.gallery, plan.goal
        for batch in batches:
            tile = search_tile(
                gallery, plan.backend, goal, plan.method, batch, batch.segments(gallery), advance
            )
            yield batch, Outcome.merge([tile], batch, goal)
