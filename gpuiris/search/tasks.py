"""A search as tiles: batches of probes against runs of segments."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import InputError
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Templates, chunks
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, ProbeBatch, raised_min_keys
from gpuiris.search.setup import Setup

BATCH_PROBES = 2048
BATCH_BYTES = 1 << 23
TASK_SEGMENTS = 16
MAX_BATCH_HITS = 30_000_000


def batch_size(gallery: Gallery, top: int | None = None) -> int:
    """A power of two, so that batches of a gallery's own records never cross a segment."""
    fitting = min(BATCH_BYTES // (2 * gallery.geometry.code_bytes), (1 << 20) // (top or 1))
    return min(BATCH_PROBES, gallery.manifest.segment_rows, 1 << max(fitting, 1).bit_length() - 1)


@dataclass(frozen=True)
class ProbeRange:
    """Probes `start` to `stop`. Without `probes` they are the gallery's own records of those
    numbers, and each meets only the records enrolled before it. A part of a batch keeps the whole
    one's `end`, and so finds just what the whole would for its probes."""

    start: int
    stop: int
    probes: Templates | None = None
    end: int | None = None

    def parts(self, size: int) -> list["ProbeRange"]:
        return [
            ProbeRange(
                self.start + chunk.start,
                self.start + chunk.stop,
                None if self.probes is None else self.probes[chunk],
                self.stop,
            )
            for chunk in chunks(self.stop - self.start, size)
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
    def merge(cls, parts: Iterable["Outcome"], batch: ProbeRange, goal: Goal) -> "Outcome":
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


def _earlier_as_probe(hits: Hits, probe_batch: ProbeBatch, segment: Segment, first: int) -> Hits:
    """The later record did the searching, but the earlier one is the probe by definition. The
    scores are the same; only a tie between s and -s can change the shift."""
    hits = hits[hits.gallery + segment.first < hits.probe + first].swapped()
    turned = hits[hits.shift > 0]
    order = np.argsort(turned.probe, kind="stable")
    pairs = np.array([turned.probe[order], turned.gallery[order]])
    min_keys = np.full(len(segment), NO_MIN_KEY)
    again = probe_batch.backend.score_pairs(
        segment.templates(pairs[0]), probe_batch.probes, pairs, probe_batch.goal.scoring, min_keys
    )
    return Hits.join([hits[hits.shift <= 0], again]).offset(segment.first, first)


def search_segments(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    batch: ProbeRange,
    segments: range,
    advance: Callable[[int], None] = lambda pairs: None,
) -> Outcome:
    own = batch.probes is None
    probes = (
        gallery.templates(np.arange(batch.start, batch.stop))
        if batch.probes is None
        else batch.probes
    )
    probe_batch = ProbeBatch(
        gallery, backend, goal, probes, goal.min_keys(len(probes)), batch.start if own else None
    )
    prepared, top = method.prepare(probe_batch), goal.top
    found: list[Hits] = []
    for segment in map(gallery.segment, segments):
        rows = min(len(segment), batch.reach(gallery) - segment.first)
        hits = method.search(probe_batch, prepared, segment, rows)
        if top and not method.exact:
            # An index that offers fewer than K candidates has not answered the question.
            offered = np.bincount(hits.probe, minlength=len(probes))
            live = int(np.count_nonzero(segment.valid_bits))
            short = np.flatnonzero((offered < min(top, live)) & (probes.valid_bits > 0))
            if len(short):
                hits = Hits.join(
                    [hits, probe_batch.scan(segment.templates(), rows, short)]
                ).distinct()
        found.append(
            _earlier_as_probe(hits, probe_batch, segment, batch.start)
            if own
            else hits.offset(0, segment.first)
        )
        if top:
            found = [Hits.join(found).ranked(goal.scoring, top)]
            if method.exact:
                probe_batch.min_keys = raised_min_keys(
                    probe_batch.min_keys, found[0], goal.scoring, top
                )
        _limit(sum(map(len, found)))
        probe_batch.work["pairs"] += len(probes) * rows
        advance(len(probes) * rows)
    return Outcome(Hits.join(found).offset(0 if own else batch.start, 0), probe_batch.work)


class Runner(Protocol):
    description: str

    def run(
        self, setup: Setup, batches: Iterable[ProbeRange], advance: Callable[[int], None]
    ) -> Iterator[tuple[ProbeRange, Outcome]]:
        """Each batch's outcome, in order. `advance` is told of pairs as they are done."""


@dataclass
class LocalRunner:
    description: str

    def run(
        self, setup: Setup, batches: Iterable[ProbeRange], advance: Callable[[int], None]
    ) -> Iterator[tuple[ProbeRange, Outcome]]:
        gallery, goal = setup.gallery, setup.goal
        for batch in batches:
            tile = search_segments(
                gallery, setup.backend, goal, setup.method, batch, batch.segments(gallery), advance
            )
            yield batch, Outcome.merge([tile], batch, goal)
