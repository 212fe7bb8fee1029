"""The unit of work: a range of probes against a range of segments."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.limits import check_hit_count
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, ProbeBatch, raised_min_keys

BATCH_PROBES = 2048
BATCH_BYTES = 1 << 23


def batch_size(gallery: Gallery, top: int | None = None) -> int:
    """A power of two, so that batches of a gallery's own records never cross a segment."""
    fitting = min(BATCH_BYTES // (2 * gallery.geometry.code_bytes), (1 << 20) // (top or 1))
    return min(BATCH_PROBES, gallery.manifest.segment_rows, 1 << max(fitting, 1).bit_length() - 1)


@dataclass(frozen=True)
class ProbeRange:
    """The probes numbered from `start` up to `stop`.

    Without `probes`, they are the gallery's own records of those enrolment numbers, and each
    meets only the records enrolled before it. A part of a range remembers where the whole range
    stops, in `whole_stop`, so that it finds just what the whole would find for its probes.
    The records in `set_aside` do not search, though later records are searched against them.
    """

    start: int
    stop: int
    probes: Templates | None = None
    whole_stop: int | None = None
    set_aside: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.stop - self.start

    def parts(self, size: int) -> list["ProbeRange"]:
        return [
            ProbeRange(
                self.start + chunk.start,
                self.start + chunk.stop,
                None if self.probes is None else self.probes[chunk],
                self.stop,
                self.set_aside,
            )
            for chunk in chunks(len(self), size)
        ]

    def templates(self, gallery: Gallery) -> Templates:
        """The probes, with an empty mask for each that is set aside."""
        if self.probes is not None:
            return self.probes
        numbers = np.arange(self.start, self.stop)
        templates = gallery.templates(numbers)
        templates.masks[np.isin(numbers, self.set_aside)] = 0
        return templates

    def gallery_stop(self, gallery: Gallery) -> int:
        """The probes are searched against the enrolment numbers below this one."""
        return (self.whole_stop or self.stop) if self.probes is None else gallery.end

    def pairs(self, gallery: Gallery) -> int:
        return len(self) * self.gallery_stop(gallery)

    def segments(self, gallery: Gallery) -> range:
        return range(-(-self.gallery_stop(gallery) // gallery.manifest.segment_rows))


def ranges_of_probes(
    gallery: Gallery, probes: Templates, top: int | None = None, start: int = 0
) -> list[ProbeRange]:
    """Probes that are not in the gallery, from `start` on, cut into batches."""
    return [
        ProbeRange(chunk.start, chunk.stop, probes[chunk])
        for chunk in chunks(len(probes), batch_size(gallery, top), start)
    ]


def ranges_of_records(
    gallery: Gallery, start: int = 0, set_aside: Array | None = None
) -> list[ProbeRange]:
    """The gallery's own records from `start` on, cut at the multiples of the batch size.

    `set_aside` lists, in order, the enrolment numbers that are not to search.
    """
    size = batch_size(gallery)
    edges = sorted({start, *range(-(-start // size) * size, gallery.end, size), gallery.end})
    aside = np.empty(0, np.int64) if set_aside is None else set_aside
    shares = np.split(aside, np.searchsorted(aside, edges))[1:-1]
    return [
        ProbeRange(first, stop, set_aside=tuple(share.tolist()))
        for (first, stop), share in zip(pairwise(edges), shares, strict=True)
    ]


@dataclass(frozen=True)
class Outcome:
    """What a search found, the `work` that it counted, and each probe's bit comparisons.

    `hits.gallery` holds enrolment numbers. Among a gallery's own records so does `hits.probe`,
    and it is the earlier of the two. `spent_bits` is not kept when outcomes are merged.
    """

    hits: Hits
    work: Counter[str]
    spent_bits: Array | None = None

    @classmethod
    def merge(cls, parts: Iterable["Outcome"], batch: ProbeRange, goal: Goal) -> "Outcome":
        """Join a batch's parts, in an order that does not depend on how the work was divided."""
        outcomes = list(parts)
        hits = Hits.join([outcome.hits for outcome in outcomes])
        check_hit_count(len(hits))
        if batch.probes is None:
            hits = hits.by_later_record()
        else:
            hits = hits.ranked(goal.scoring, goal.top)
        return cls(hits, sum((outcome.work for outcome in outcomes), Counter()))


def _earlier_as_probe(hits: Hits, batch: ProbeBatch, segment: Segment, first: int) -> Hits:
    """Restate a segment's hits among the gallery's own records, in enrolment numbers.

    The later record did the searching, but the tables define the earlier one as the probe. The
    scores are the same either way. Only a tie between the shifts s and -s comes out differently,
    so the pairs with a positive shift are scored again.
    """
    hits = hits[hits.gallery + segment.first < hits.probe + first].swapped()
    positive = hits[hits.shift > 0]
    order = np.argsort(positive.probe, kind="stable")
    pairs = np.array([positive.probe[order], positive.gallery[order]])
    min_keys = np.full(len(segment), NO_MIN_KEY)
    rescored = batch.backend.score_pairs(
        segment.templates(pairs[0]), batch.probes, pairs, batch.goal.scoring, min_keys
    )
    return Hits.join([hits[hits.shift <= 0], rescored]).offset(segment.first, first)


def _filled_to_top(hits: Hits, batch: ProbeBatch, segment: Segment, rows: int, top: int) -> Hits:
    """Search exactly with the probes for which an index offered fewer than `top` candidates."""
    offered = np.bincount(hits.probe, minlength=len(batch.probes))
    live = int(np.count_nonzero(segment.valid_bits))
    short = np.flatnonzero((offered < min(top, live)) & (batch.probes.valid_bits > 0))
    if not len(short):
        return hits
    return Hits.join([hits, batch.scan(segment.templates(), rows, short)]).distinct()


def search_segments(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    probe_range: ProbeRange,
    segments: range,
    advance: Callable[[int], None] = lambda pairs: None,
) -> Outcome:
    """Search `segments` for a range of probes. `advance` is told of pairs as they are done."""
    start, top = probe_range.start, goal.top
    probes, within_gallery = probe_range.templates(gallery), probe_range.probes is None
    min_keys = goal.min_keys(len(probes))
    batch = ProbeBatch(gallery, backend, goal, probes, min_keys, start if within_gallery else None)
    prepared = method.prepare(batch)
    found: list[Hits] = []
    for segment in map(gallery.segment, segments):
        rows = min(len(segment), probe_range.gallery_stop(gallery) - segment.first)
        hits = method.search(batch, prepared, segment, rows)
        if top and not method.exact:
            hits = _filled_to_top(hits, batch, segment, rows, top)
        if within_gallery:
            found.append(_earlier_as_probe(hits, batch, segment, start))
        else:
            found.append(hits.offset(0, segment.first))
        if top:
            found = [Hits.join(found).ranked(goal.scoring, top)]
            if method.exact:
                batch.min_keys = raised_min_keys(batch.min_keys, found[0], goal.scoring, top)
        check_hit_count(sum(map(len, found)))
        batch.work["pairs"] += len(probes) * rows
        advance(len(probes) * rows)
    hits = Hits.join(found).offset(0 if within_gallery else start, 0)
    return Outcome(hits, batch.work, batch.spent_bits)
